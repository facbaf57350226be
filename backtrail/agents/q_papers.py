"""The Q-agents' hyperparameters as their papers give them: `preset="paper"`."""

from collections.abc import Iterator, Mapping
from typing import Any

from backtrail.settings.resolution import (
    PUBLISHED,
    Table,
    Task,
    name_of,
)

# Mnih et al. 2015, in the units of its released code: intervals count steps. Its ε of 0.01 is for a loss that is
# summed over the 32 samples, and ours is their mean.
NATURE = PUBLISHED | {
    "explorer": "LinearDecayEpsilonGreedy(1.0, 0.1, 1_000_000)",
    "lr": 2.5e-4,
    "replay_capacity": 1_000_000,
    "replay_start_size": 50_000,
    "target_update_interval": 10_000,
    "optimization.algorithm": "rmsprop",
    "optimization.epsilon": 0.01 / 32**2,
    "optimization.max_grad_norm": None,
}
# van Hasselt et al. 2016, the tuned version.
TUNED_DOUBLE = NATURE | {"explorer": "LinearDecayEpsilonGreedy(1.0, 0.01, 1_000_000)", "target_update_interval": 30_000}
# Bellemare et al. 2017, and Dabney et al. 2018 for both kinds of quantiles.
C51 = NATURE | {
    "explorer": "LinearDecayEpsilonGreedy(1.0, 0.01, 1_000_000)",
    "optimization.algorithm": "adam",
    "optimization.epsilon": 0.01 / 32,
}
QR_DQN = C51 | {"head": "Quantile(200)", "lr": 5e-5}
IQN = C51 | {"head": "ImplicitQuantile(64, hidden_size=512)", "lr": 5e-5}
# Hessel et al. 2018. Its 80,000 and 32,000 frames are 20,000 and 8,000 steps.
RAINBOW = NATURE | {
    "lr": 6.25e-5,
    "n_step": 3,
    "replay_start_size": 20_000,
    "target_update_interval": 8000,
    "optimization.algorithm": "adam",
    "optimization.epsilon": 1.5e-4,
}
# Kapturowski et al. 2019. Its 256 actors ran beside the learner. Here one update follows every 5,120 steps, which
# replays each step about once.
R2D2_TARGET_UPDATES = 2500
R2D2 = NATURE | {
    "core": "lstm",
    "value_rescaling": True,
    "priorities.initial": "acting",
    "explorer": "PerEnvEpsilonGreedy(0.4, 7.0)",
    "gamma": 0.997,
    "lr": 1e-4,
    "double": True,
    "dueling": True,
    "prioritized": True,
    "n_step": 5,
    "loss": "squared",
    "clip_rewards": False,
    "life_loss_terminal": False,
    "minibatch_size": 64,
    "sequence_length": 80,
    "burn_in": 40,
    "update_interval": 5120,
    "optimization.algorithm": "adam",
    "optimization.epsilon": 1e-3,
    "priorities.alpha": 0.9,
    "priorities.beta": 0.6,
    "recurrence.period": 40,
    "recurrence.skip": False,
}  # fmt: skip

PAPERS: dict[str, Any] = {
    "dqn": NATURE,
    "double-dqn": TUNED_DOUBLE,
    "c51": C51,
    "qr-dqn": QR_DQN,
    "iqn": IQN,
    "rainbow": RAINBOW,
}
_PAPER_OF_HEAD = {"Categorical": "c51", "Quantile": "qr-dqn", "ImplicitQuantile": "iqn"}
# The published support is for Atari's clipped rewards. Elsewhere it follows the returns.
_ATARI_SUPPORT = {"c51": "Categorical(51, -10, 10)", "rainbow": "Categorical(51, -10, 10, priority='kl')"}


def paper_tables(agent: Table, task: Task, asked: Mapping[str, Any], recurrent: bool) -> Iterator[Table]:
    paper = _PAPER_OF_HEAD.get(name_of(asked.get("head")), "double-dqn" if asked.get("double") is True else "dqn")
    paper = "rainbow" if agent.name == "rainbow" else paper
    values, name = (R2D2, "r2d2") if recurrent else (PAPERS[paper], paper)
    yield Table(f"paper {name}", {**values, "model": "nature" if task.family == "screen" else "small"})
    yield agent
    head = _ATARI_SUPPORT.get(paper) if task.is_atari and not recurrent else None
    if head := head or PAPERS[paper].get("head"):
        yield Table(f"paper {paper}", {"head": head})

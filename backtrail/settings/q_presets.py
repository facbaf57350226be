"""The presets of the Q-agents. Each is a flat table, and the preset's name, the spaces and `recurrent` choose one."""

from collections.abc import Iterator, Mapping
from typing import Any

from backtrail.base.errors import UsageError
from backtrail.schedules import Exponential, Linear, Schedule
from backtrail.settings.q import TRAJECTORY_SETTINGS, QSettings
from backtrail.settings.resolution import (
    ATARI_RULES,
    GIVEN,
    PUBLISHED,
    Resolved,
    Table,
    Task,
    hindsight_tables,
    is_prioritized,
    name_of,
    own_model_tables,
    resolve,
)

# An Atari action is worth little more than the next best, so advantage learning widens that gap until it stands out
# from the network's error. Long returns over a short horizon are learned first, as in BBF (Schwarzer et al. 2023).
SCREEN: dict[str, Any] = {
    "model": "pooled84",
    "explorer": "EpsilonZGreedy(1.0, 0.01, 10_000)",
    "augment": ["SharedShift(2)"],
    "gamma": Linear(0.96, 0.99, steps=50_000),
    "n_step": Exponential(10, 4, steps=50_000),
    "lr": 2e-3,
    "dueling": True,
    "prioritized": True,
    "advantage_learning": 0.9,
    "loss": "squared",
    "minibatch_size": 128,
    "update_interval": 16,
    "target_update_interval": 192,
    "replay_start_size": 2000,
    "priorities.normalize": "mean",
    "optimization.algorithm": "soap",
    "optimization.weight_decay": 0.1,
    "optimization.final_lr_ratio": 0.2,
    "optimization.lr_decay_steps": None,
}
_ATARI_REPLAY = {"replay_capacity": 500_000}
ATARI = SCREEN | _ATARI_REPLAY
LIGHT = {
    "explorer": "LinearDecayEpsilonGreedy(1.0, 0.01, 20_000)",
    "lr": 1.5e-3,
    "dueling": True,
    "prioritized": True,
    "n_step": 8,
    "loss": "squared",
    "minibatch_size": 64,
    "update_interval": 16,
    "target_update_interval": 1600,
    "replay_start_size": 2000,
    "priorities.normalize": "mean",
    "optimization.final_lr_ratio": 0.2,
    "optimization.lr_decay_steps": 200_000,
}
GRID = {
    "explorer": "LinearDecayEpsilonGreedy(1.0, 0.02, 100_000)",
    "lr": 5e-4,
    "dueling": True,
    "n_step": 3,
    "minibatch_size": 64,
    "update_interval": 16,
    "target_update_interval": 2000,
    "replay_start_size": 5000,
}
# For vectors and categories. Random actions that are held find rewards, such as Acrobot's, that single ones never do.
# Without advantage learning, a lander that has touched down cannot tell resting from firing an engine.
VECTOR: dict[str, Any] = {
    "explorer": "EpsilonZGreedy(1.0, 0.03, 8000)",
    "lr": 2e-3,
    "dueling": True,
    "advantage_learning": 0.9,
    "n_step": 4,
    "minibatch_size": 128,
    "update_interval": 2,
    "target_update_interval": 80,
    "optimization.final_lr_ratio": 0.1,
    "optimization.lr_decay_steps": 20_000,
}

_R2D2 = {"value_rescaling": True, "priorities.initial": "acting", "minibatch_size": 16}
# Short windows and a narrow core pay for more updates, since each of their steps goes through the network.
_WINDOWS = _R2D2 | {
    "sequence_length": 8,
    "burn_in": 4,
    "hidden_size": 128,
    "recurrence.hidden_layer": True,
    "update_interval": 32,
    "target_update_interval": 384,
    "optimization.final_lr_ratio": 0.1,
}
RECURRENT_LIGHT = LIGHT | _WINDOWS | {
    "explorer": "LinearDecayEpsilonGreedy(1.0, 0.01, 10_000)",
    "target_update_interval": 768,
    "optimization.algorithm": "soap",
    "optimization.weight_decay": 0.1,
    "optimization.lr_decay_steps": None,
}  # fmt: skip
RECURRENT_GRID = GRID | _R2D2 | {"update_interval": 64}
RECURRENT_VECTOR = _R2D2 | {
    "explorer": "LinearDecayEpsilonGreedy(1.0, 0.05, 15_000)",
    "lr": 1e-3,
    "dueling": True,
    "n_step": 3,
    "sequence_length": 20,
    "burn_in": 4,
    "update_interval": 16,
    "target_update_interval": 400,
    "optimization.final_lr_ratio": 0.05,
    "optimization.lr_decay_steps": 80_000,
}
# A long horizon's noise drowns the small differences in value that a memory has to be learned from.
RECURRENT_TABLE = RECURRENT_VECTOR | {
    "gamma": 0.95,
    "lr": 3e-3,
    "n_step": 1,
    "hidden_size": 64,
    "optimization.epsilon": 1e-7,
    "optimization.final_lr_ratio": 0.2,
    "optimization.lr_decay_steps": 100_000,
}
_LONG = {"replay_capacity": 1_000_000, "optimization.lr_decay_steps": None}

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
    "planning.method": "trajectories",
    "planning.values": "fresh",
    "planning.key_size": None,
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
R2D2 = NATURE | _R2D2 | {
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

# By preset and kind of observation: the feed-forward agents' table, and the recurrent ones'.
PRESETS: dict[tuple[str, str], tuple[dict[str, Any], dict[str, Any]]] = {
    ("quick", "atari"): (ATARI, ATARI | _WINDOWS),
    ("quick", "screen"): (SCREEN, SCREEN | _WINDOWS),
    ("quick", "grid"): (GRID, RECURRENT_GRID),
    ("quick", "vector"): (VECTOR, RECURRENT_VECTOR),
    ("quick", "table"): (VECTOR, RECURRENT_TABLE),
    ("light", "atari"): (LIGHT, RECURRENT_LIGHT | _ATARI_REPLAY),
    ("light", "screen"): (LIGHT, RECURRENT_LIGHT),
    ("long", "atari"): (ATARI | _LONG, ATARI | _WINDOWS | _LONG),
    ("long", "screen"): (SCREEN | _LONG, SCREEN | _WINDOWS | _LONG),
}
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
METHODS = {"GraphPlanner": "graph", "TrajectoryPlanner": "trajectories"}


def resolve_q(agent: Table, preset: str, task: Task, given: Mapping[str, Any]) -> Resolved:
    """`agent` has the defaults of the named agent."""
    asked = {**agent.values, **given}
    recurrent = task.model_has_state or asked.get("recurrent") is True
    tables = [ATARI_RULES] if task.is_atari else []
    if preset == "paper":
        tables += _paper_tables(agent, task, asked, recurrent)
    else:
        kind = "atari" if task.is_atari else task.family
        if (preset, kind) not in PRESETS:
            raise UsageError(f"preset={preset!r} is for screens, such as Atari's. Use 'quick' or 'paper'.")
        tables += Table(f"{preset} {'recurrent ' * recurrent}{kind}", PRESETS[preset, kind][recurrent]), agent
        tables += hindsight_tables(task, given)
    if task.own_model == "network" and (refused := [name for name in ("dueling", "noisy") if given.get(name)]):
        raise UsageError(f"{refused[0]}=True cannot change your own whole network. Pass model=bt.nn.Torso(module).")
    tables += own_model_tables(task, asked)
    found = resolve(
        QSettings,
        tables,
        given,
        lambda found: _with_model(found, task),
        _with_parts,
        lambda found: _with_short_returns(found, task),
        _with_planner,
        lambda found: _with_recurrence(found, preset),
    )
    _require_agreement(found)
    return found


def _paper_tables(agent: Table, task: Task, asked: Mapping[str, Any], recurrent: bool) -> Iterator[Table]:
    paper = _PAPER_OF_HEAD.get(name_of(asked.get("head")), "double-dqn" if asked.get("double") is True else "dqn")
    paper = "rainbow" if agent.name == "rainbow" else paper
    values, name = (R2D2, "r2d2") if recurrent else (PAPERS[paper], paper)
    yield Table(f"paper {name}", {**values, "model": "nature" if task.family == "screen" else "small"})
    yield agent
    head = _ATARI_SUPPORT.get(paper) if task.is_atari and not recurrent else None
    if head := head or PAPERS[paper].get("head"):
        yield Table(f"paper {paper}", {"head": head})


def _with_model(found: Resolved, task: Task) -> Iterator[Table]:
    if task.own_model == "network":  # its outputs are to be the action values themselves
        plain = {"dueling": False, "noisy": False, "value_rescaling": False, "advantage_learning": 0.0}
        yield Table("with your own whole network", plain)
    if task.own_model:  # which gets the environment's own dtype
        yield Table("with your own model", {"augment": []} if found.choices.get("augment") else {})
    if found.settings.hidden_size and found.choices.get("model") in ("nature", "impala"):
        yield Table("with a published network", {"hidden_size": None})
    if task.model_episode_steps:
        whole = {"sequence_length": task.model_episode_steps, "burn_in": 0, "recurrence.period": None}
        yield Table("with a model of whole episodes", whole)
    if found.settings.noisy and (task.own_model != "network" or task.model_has_noise):
        yield Table("with noisy layers", {"explorer": "Greedy()"})


def _with_parts(found: Resolved) -> Iterator[Table]:
    head, target, sampler = (found.choices.get(kind) for kind in ("head", "target", "sampler"))
    if not _is_scalar(head):
        own_loss = {"loss": "huber", "priorities.initial": "max", "advantage_learning": 0.0}
        yield Table("with a distributional head", own_loss)
    if not getattr(head, "takes_any_units", True):
        yield Table("with a head in reward units", {"normalize_returns": False})
    if name_of(target) not in ("none", "NStep"):
        yield Table("with another target", {"advantage_learning": 0.0})
    if name_of(target) == "QLambda" and isinstance(n_step := found.settings.n_step, Schedule):
        yield Table("with QLambda", {"n_step": round(n_step.end)})  # each of its steps takes a pass of the network
    if name_of(sampler) not in ("none", "MissingPart"):
        yield Table("with this sampler", {"prioritized": is_prioritized(sampler)})


def _with_short_returns(found: Resolved, task: Task) -> Iterator[Table]:
    """Where rewards are sparse, shorter returns cannot overturn the gaps that advantage learning has widened early."""
    n_step = found.settings.n_step
    n_step = min(n_step.start, n_step.end) if isinstance(n_step, Schedule) else n_step
    if not task.is_atari and (callable(n_step) or n_step < VECTOR["n_step"]):
        yield Table("with a shorter n_step", {"advantage_learning": 0.0})


def _with_planner(found: Resolved) -> Iterator[Table]:
    settings, planner = found.settings, name_of(found.choices.get("planner"))
    method, given = settings.planning.method, [name for name, origin in found.origins.items() if origin == GIVEN]
    its_own = [name for name in given if name.removeprefix("planning.") in TRAJECTORY_SETTINGS]
    if "planning.method" not in given and (planner in METHODS or its_own):
        method = METHODS.get(planner, "trajectories")
        yield Table(f"with {planner if planner in METHODS else its_own[0]}", {"planning.method": method})
    if planner != "none":
        yield Table("with a planner", {"memory_weight": 0.4 if method == "trajectories" else 1.0})
    plans_on_graph = method == "graph" and (planner != "none" or settings.memory_weight)
    if plans_on_graph and name_of(found.choices.get("target")) not in ("none", "NStep"):
        yield Table("with another target", {"planning.teach": 0.0})


def _with_recurrence(found: Resolved, preset: str) -> Iterator[Table]:
    settings = found.settings
    if settings.period > settings.sequence_length:
        yield Table("with a short sequence_length", {"recurrence.period": None})
    if preset == "paper" and settings.recurrent:
        steps = max(round(R2D2_TARGET_UPDATES * settings.update_interval), 1)
        yield Table(f"paper r2d2: {R2D2_TARGET_UPDATES:,} updates", {"target_update_interval": steps})


def _require_agreement(found: Resolved) -> None:
    """Between the settings and the parts."""
    settings, head, sampler = found.settings, found.choices.get("head"), found.choices.get("sampler")
    name, planner = name_of(head or "Scalar"), name_of(found.choices.get("planner"))
    if name_of(sampler) not in ("none", "MissingPart") and settings.prioritized != is_prioritized(sampler):
        given = settings.prioritized
        raise UsageError(f"prioritized={given} and your sampler disagree. Pass prioritized={not given}.")
    if METHODS.get(planner, settings.planning.method) != settings.planning.method:
        raise UsageError(f"planning.method={settings.planning.method!r} and {planner} disagree. Leave one out.")
    if _is_scalar(head) and settings.cvar < 1:
        raise UsageError(f"cvar needs a distribution of returns, and {name} learns only their mean. Give another head.")
    if not _is_scalar(head) and settings.loss != "huber":
        raise UsageError(f"loss={settings.loss!r} is for the scalar head, and {name} has its own loss. Leave it out.")
    if not _is_scalar(head) and settings.notes_acting_values:
        raise UsageError(
            f"priorities.initial='acting' gives TD errors, which are on another scale than {name}'s priorities. "
            "Use 'max'."
        )


def _is_scalar(head: object) -> bool:
    return getattr(head, "is_scalar", name_of(head) in ("none", "Scalar"))

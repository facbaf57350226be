"""Settings and presets of QMIX and MADDPG."""

from dataclasses import dataclass
from typing import Any, Literal

from backtrail.explorers import LinearDecayEpsilonGreedy
from backtrail.settings.common import ReplaySettings
from backtrail.settings.fields import setting


@dataclass(frozen=True, kw_only=True)
class TeamSettings(ReplaySettings):
    use_state: bool = setting(True, "Teams: learn with the environment's state(), where it has one.")
    share_weights: bool = setting(False, "Teams: one network, told which agent it is, in place of one each.")


@dataclass(frozen=True, kw_only=True)
class QmixSettings(TeamSettings):
    mixer: Literal["qmix", "vdn", "independent"] = setting("qmix", "How the agents' values make the team's.")
    mixer_size: int = setting(32, "Width of the monotonic mixer.", low=1)
    double: bool = setting(True, "Double Q: the online network picks the bootstrap action.")
    neighbours: str | None = setting(None, 'Whose observations each agent also reads: all, or {"a": ["b", "c"]}.')


@dataclass(frozen=True, kw_only=True)
class MaddpgSettings(TeamSettings):
    recurrent_actor: bool = setting(False, "MADDPG: give the actors a recurrent core. recurrent sets both.")
    recurrent_critic: bool = setting(False, "MADDPG: give the critics a recurrent core.")
    critic_lr_ratio: float = setting(1.0, "MADDPG: the critics' and models' learning rate, as a multiple of lr.", low=0)
    shared_reward: bool = setting(False, "MADDPG: every agent learns from the sum of all rewards, not its own.")
    temperature: float = setting(1.0, "MADDPG: of the Gumbel-softmax.", above=0)
    logit_penalty: float = setting(1e-3, "MADDPG: weight of the actors' squared outputs in their loss.", low=0)
    model_others: bool = setting(False, "MADDPG: learn models of the other agents, and use them in targets.")
    model_keys: str | None = setting(None, "MADDPG: the keys of Dict actions to model, with commas. None: all.")
    model_entropy: float = setting(1e-3, "MADDPG: weight of the models' entropy bonus.", low=0)


Layer = dict[str, Any]


def qmix_preset(preset: str, recurrent: bool) -> list[Layer]:
    shared = dict(share_weights=True, hidden_size=64, loss="squared", burn_in=0)
    if preset == "paper":  # Rashid et al. 2018, with its episodes counted as 60 steps
        paper = dict(
            explorer=LinearDecayEpsilonGreedy(1.0, 0.05, 50_000),
            core="gru",
            sequence_length=60,
            replay_capacity=300_000,
            replay_start_size=2000,
            update_interval=60,
            target_update_interval=12_000,
            optimization=dict(algorithm="rmsprop", epsilon=1e-10),
        )
        return [shared, paper]
    quick = dict(
        explorer=LinearDecayEpsilonGreedy(1.0, 0.05, 50_000),
        gamma=0.8,
        replay_capacity=200_000,
        lr=2e-3,
        sequence_length=8,
        minibatch_size=32 if recurrent else 256,
        update_interval=32,
        target_update_interval=640,
        replay_start_size=500,
        optimization=dict(final_lr_ratio=0.05, lr_decay_steps=200_000),
    )
    return [shared, quick]


def maddpg_preset(preset: str, recurrent: bool) -> list[Layer]:
    shared = dict(gamma=0.95, hidden_size=64, loss="squared", sequence_length=16, burn_in=0)
    if preset == "paper":  # Lowe et al. 2017
        paper = dict(
            lr=1e-2,
            minibatch_size=64 if recurrent else 1024,
            replay_capacity=1_000_000,
            replay_start_size=25_600,
            update_interval=100,
            target_update_interval=100,
            soft_update_tau=0.01,
            optimization=dict(epsilon=1e-8, max_grad_norm=0.5),
        )
        return [shared, paper]
    quick = dict(
        lr=1e-3,
        critic_lr_ratio=3.0,
        minibatch_size=32 if recurrent else 256,
        update_interval=32,
        target_update_interval=32,
        soft_update_tau=0.03,
        replay_start_size=1000,
        optimization=dict(final_lr_ratio=0.2, lr_decay_steps=200_000),
    )
    return [shared, quick]

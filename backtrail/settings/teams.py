"""The settings of QMIX and MADDPG."""

from dataclasses import dataclass
from typing import Literal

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

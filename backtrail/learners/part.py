"""What every part of a learner has in common."""

import dataclasses

import numpy as np
import torch
from gymnasium import spaces

from backtrail.base.state import Stateful
from backtrail.nn.network import Network
from backtrail.schedules import Clock
from backtrail.settings.common import ReplaySettings


@dataclasses.dataclass(frozen=True)
class Context:
    """What a part's `setup` is told of the agent.

    `settings` are the agent's, and `observation_space` and `action_space` its spaces. `network` is the online
    network, whose embedding has `embedding_size` numbers, on `device`. `rng` is the part's own random stream: it
    follows from the run's seed, and is checkpointed. `clock.value(schedule)` is a schedule's present value.
    """

    settings: ReplaySettings
    observation_space: spaces.Space
    action_space: spaces.Space
    network: Network
    embedding_size: int
    device: torch.device
    rng: np.random.Generator
    clock: Clock


class Part(Stateful):
    """A base for your own parts. A function or a `torch.nn.Module` will do too.

    The attributes that `state_fields` names are checkpointed. Or write `state_dict` and `load_state_dict`.
    """

    context: Context

    def setup(self, context: Context) -> None:
        """Called once with a `context`, when the network has been made. Modules made here follow the run's seed."""
        self.context = context

"""What acts: a network's recurrent state for each environment, a random stream and an explorer."""

from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from backtrail.base.observations import Arrays
from backtrail.base.state import Stateful
from backtrail.explorers import Explorer
from backtrail.nn.device import upload
from backtrail.nn.network import Network
from backtrail.planning.planner import Planner


class Actor(Stateful):
    """Training has one actor, and each evaluation a fresh one, so that neither can disturb the other."""

    state_fields: ClassVar[tuple[str, ...]] = ("state", "last_action", "last_reward", "rng", "explorer", "planner")
    no_action = -1

    def __init__(
        self, network: Network, device: torch.device, lanes: int, rng: np.random.Generator, explorer: Explorer
    ) -> None:
        self.network, self.device, self.lanes, self.rng, self.explorer = network, device, lanes, rng, explorer
        self.planner: Planner | None = None
        self.state = torch.zeros(lanes, network.state_size, device=device)
        self.last_action = np.full(lanes, self.no_action)
        self.last_reward = np.zeros(lanes, np.float32)
        self.action: np.ndarray | None = None  # chosen, and not yet observed
        self.decision: tuple[Any, Any, Any] | None = None  # for videos: the output, it after planning, and the mask
        self._next_state = self.state

    def look(self, obs: Arrays, lanes: Any = slice(None)) -> tuple[Any, Any, Tensor]:
        """The output, embedding and next state for an observation of each of `lanes`. Nothing advances.

        The first two are arrays or tensors, as the network happens to give them.
        """
        network, device = self.network, self.device
        if not network.state_size:
            return *network.infer(obs, device), self.state
        network.set_training(False)
        with torch.no_grad():
            previous = upload(self.last_action[None, lanes], device), upload(self.last_reward[None, lanes], device)
            output, embedding, state = network(
                tuple([upload(x, device)[None] for x in obs]), self.state[lanes], previous
            )
        return output[0], embedding[0], state

    def consider(self, obs: Arrays) -> tuple[Any, Any]:
        """`look` for all environments, keeping the next state until `advance`."""
        output, embedding, self._next_state = self.look(obs)
        return output, embedding

    def advance(self, reward: np.ndarray) -> None:
        """The chosen action was taken, and paid this."""
        if self.network.state_size and self.action is not None:
            self.state, self.last_reward = self._next_state, reward.astype(np.float32)
            if self.action.shape == self.last_action.shape:  # a Gaussian policy does not read its last action
                self.last_action = self.action.copy()
        self.action = None

    def reset(self, ended: np.ndarray) -> None:
        if ended.any():
            self.explorer.reset(ended)
            if self.network.state_size:
                self.state = self.state.masked_fill(upload(ended, self.device)[:, None], 0)
                self.last_action[ended], self.last_reward[ended] = self.no_action, 0

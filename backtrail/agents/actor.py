"""What acts: a network's recurrent state for each environment, a random stream and an explorer."""

from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor

from backtrail.base.observations import Arrays
from backtrail.base.state import Stateful
from backtrail.explorers import Explorer
from backtrail.explorers.discrete import best_legal
from backtrail.nn.device import to_host, upload
from backtrail.nn.network import AnyArray, Network


class Decision(NamedTuple):
    """How one `batch_act` chose.

    `action` is what it returned. `network_values` [B, A] are the network's action values, or a policy's logits, and
    `values` are those that the explorer was given. `planned_values` are the planner's, or None. `mask` marks the legal
    actions, or is None. `output` is the network's own.
    """

    action: Any
    network_values: np.ndarray
    values: np.ndarray
    mask: np.ndarray | None
    planned_values: np.ndarray | None = None
    output: AnyArray | None = None

    @property
    def changed(self) -> np.ndarray:
        """[B]: where the best legal action by `values` is not the network's."""
        return best_legal(self.values, self.mask) != best_legal(self.network_values, self.mask)


class Actor(Stateful):
    """Training has one actor, and each evaluation a fresh one, so that neither can disturb the other.

    `policy` is "training", "stochastic" or "greedy".
    """

    state_fields: ClassVar[tuple[str, ...]] = ("state", "last_action", "last_reward", "rng", "explorer")
    no_action = -1

    def __init__(
        self,
        network: Network,
        device: torch.device,
        lanes: int,
        rng: np.random.Generator,
        explorer: Explorer,
        policy: str,
    ) -> None:
        self.network, self.device, self.lanes, self.rng = network, device, lanes, rng
        self.explorer, self.policy = explorer, policy
        self.state = torch.zeros(lanes, network.state_size, device=device)
        self.last_action = np.full(lanes, self.no_action)
        self.last_reward = np.zeros(lanes, np.float32)
        self.action: np.ndarray | None = None  # chosen, and not yet observed
        self._next_state = self.state

    def act(self, obs: Arrays, mask: np.ndarray | None, t: int) -> Decision:
        """Choose for all environments. The recurrent state moves on in `advance`."""
        with self.network.noise.drawn_from(None if self.policy == "greedy" else self.rng):
            output, embedding, self._next_state = self.look(obs)
        decision = self._decide(obs, output, embedding, mask, t)
        self.action = decision.action
        return decision

    def look(self, obs: Arrays, lanes: np.ndarray | slice = slice(None)) -> tuple[AnyArray, AnyArray, Tensor]:
        """The output, embedding and next state for an observation of each of `lanes`. Nothing advances."""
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

    def _decide(self, obs: Arrays, output: AnyArray, embedding: AnyArray, mask: np.ndarray | None, t: int) -> Decision:
        values = to_host(output)
        return Decision(self.explorer.select_actions(t, values, self.rng, mask), values, values, mask, None, output)

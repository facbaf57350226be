"""What acts: a network's recurrent state for each environment, a random stream and an explorer."""

from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from backtrail.base.actions import ActionLayout
from backtrail.base.observations import Arrays
from backtrail.base.state import Stateful, StateOf
from backtrail.compat.pfrl import PfrlExplorer
from backtrail.explorers.base import Decision, Explorer
from backtrail.explorers.discrete import Boltzmann
from backtrail.loops.autoreset import Autoreset
from backtrail.loops.choosing import choose
from backtrail.nn.device import upload
from backtrail.nn.network import AnyArray, Network


class Actor(Stateful):
    """Training has one actor, and each evaluation a fresh one, so that neither can disturb the other.

    `policy` is "training", "stochastic" or "greedy".
    """

    state_fields: ClassVar[dict[str, str]] = {
        **{name: name for name in ("state", "last_action", "last_reward", "rng")},
        "explorer": "_explorer_state",
    }
    decision: Decision  # the last
    no_action = -1
    in_parts: ActionLayout | None = None  # the actions, if they have a choice and something more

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
        self.policy = policy
        self.use(explorer)
        self.state = torch.zeros(lanes, network.state_size, device=device)
        self.last_action = np.full(lanes, self.no_action)
        self.last_reward = np.zeros(lanes, np.float32)
        self.action: np.ndarray | None = None  # chosen, and not yet observed
        self._next_state = self.state
        self.autoreset: Autoreset | None = None  # made by the agent, which sees what the user's loop hands over

    def use(self, explorer: Explorer) -> None:
        self.explorer, self._explorer_state = (
            explorer,
            StateOf(explorer.explorer if isinstance(explorer, PfrlExplorer) else explorer),
        )

    def act(self, obs: Arrays, mask: np.ndarray | None, t: int) -> Decision:
        """Choose for all environments. The recurrent state moves on in `advance`."""
        with self.network.noise.drawn_from(None if self.policy == "greedy" else self.rng):
            output, embedding, self._next_state = self.look(obs)
        decision = self._decide(obs, output, embedding, mask, t)
        action = self._explored(t, decision) if decision.action is None else decision.action
        self.decision = self._led(Decision(action, *decision[1:]))
        self.action = self.decision.action
        return self.decision

    def look(self, obs: Arrays, lanes: np.ndarray | slice = slice(None)) -> tuple[AnyArray, AnyArray, Tensor]:
        """The output, embedding and next state for an observation of each of `lanes`. Nothing advances."""
        if isinstance(lanes, slice):
            traced = self.network.traced if self.policy == "training" else self.network.traced_aside
            return self.network.look(obs, self.state, (self.last_action, self.last_reward), traced)
        previous = self.last_action[lanes], self.last_reward[lanes]
        return self.network.look(obs, self.state[upload(lanes, self.device)], previous, traced=None)

    def follow(self, other: Any) -> None:
        """Stand where another actor does, to look on from there."""
        self.state, self.last_action, self.last_reward = other.state, other.last_action, other.last_reward

    def advance(self, reward: np.ndarray) -> None:
        """The chosen action was taken, and paid this."""
        if self.network.state_size and self.action is not None:
            self.state, self.last_reward = self._next_state, reward.astype(np.float32)
            if self.action.shape == self.last_action.shape:  # a Gaussian policy does not read its last action
                self.last_action = self.action.copy()
        self.action = None

    def reset(self, ended: np.ndarray) -> None:
        if ended.any():
            each = len(self.in_parts.choices) if self.in_parts and not self.explorer.continuous else 1
            self.explorer.reset(ended.repeat(each))
            if self.network.state_size:
                self.state = self.state.masked_fill(upload(ended, self.device)[:, None], 0)
                self.last_action[ended], self.last_reward[ended] = self.no_action, 0

    def _decide(self, obs: Arrays, output: AnyArray, embedding: AnyArray, mask: np.ndarray | None, t: int) -> Decision:
        """Its `action` may be None, for the explorer to choose."""
        raise NotImplementedError

    def _explored(self, t: int, decision: Decision) -> np.ndarray:
        """An explorer serves the choices or the numbers, as its kind is. The policy itself draws the other kind."""
        if (actions := self.in_parts) is None:
            return self.explorer.decide(t, decision, self.rng)
        chooser = Boltzmann() if self.explorer.continuous else self.explorer
        picked = choose(actions, chooser, t, decision.values, decision.mask, self.rng)
        return actions.flat(picked, self._numbers(t, decision, actions.numbers) if len(actions.numbers) else 0)

    def _numbers(self, t: int, decision: Decision, places: np.ndarray | slice) -> np.ndarray:
        """The continuous actions, which have these `places` in the flat vector."""
        raise NotImplementedError

    def _led(self, decision: Decision) -> Decision:
        """A planner may overrule the explorer."""
        return decision

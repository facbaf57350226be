"""A single agent's observations and actions, between the environment's form and the network's."""

from typing import Any

import numpy as np

from backtrail.base.actions import ActionLayout
from backtrail.base.errors import UsageError
from backtrail.base.observations import ObservationLayout
from backtrail.explorers.base import Decision
from backtrail.nn.device import to_host
from backtrail.replay.replay import Seen


class Codec:
    """The network's actions are indices or flat vectors, as `actions` says. `continuous` is None for mixed ones."""

    def __init__(self, layout: ObservationLayout, actions: ActionLayout) -> None:
        self.layout, self.actions, self.action_space = layout, actions, actions.space
        self.size = actions.size
        self.continuous = None if actions.choices and len(actions.numbers) else not actions.choices

    def seen(self, batch_obs: object, mask: object, t: int) -> Seen:
        obs = self.layout.encode(batch_obs, t)
        masks = [x for x in (mask, self.layout.mask_in(batch_obs)) if x is not None]
        if not masks:
            return Seen(obs, None)
        if self.continuous:
            raise UsageError(f"An action mask needs Discrete actions, not {self.action_space}. Leave it out.")
        return Seen(obs, self.actions.allowed_by(masks, len(obs[0])))

    def nested(self, obs: tuple[Any, ...]) -> Any:
        """Stored observations as the user's parts get them."""
        return self.layout.nest([to_host(x) for x in obs])

    def shown(self, decision: Decision) -> Decision:
        """With the environment's actions, and a mask that the caller may change."""
        mask = None if decision.mask is None else decision.mask.copy()
        return decision._replace(action=self.to_env(decision.action), mask=mask)

    def to_env(self, action: np.ndarray) -> Any:
        return self.actions.to_env(action)

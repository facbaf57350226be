"""What an explorer is."""

from typing import ClassVar

import numpy as np

from backtrail.base.state import Stateful


class Explorer(Stateful):
    """Subclass this and write `select_actions`. Each actor works on its own copy."""

    continuous: ClassVar[bool] = False

    def select_actions(
        self, t: int, values: np.ndarray, rng: np.random.Generator, mask: np.ndarray | None = None
    ) -> np.ndarray:
        """Actions [B] from action `values` [B, A], or noisy actions [B, D] from continuous ones [B, D].

        `t` is the agent's step count, and `mask` [B, A] is true for legal actions. Draw from `rng` only.
        """
        raise NotImplementedError

    def reset(self, ended: np.ndarray) -> None:
        """Forget what belongs to the episodes that ended. `ended` is a boolean for each environment."""

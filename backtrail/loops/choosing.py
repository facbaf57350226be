"""Letting an explorer, which knows of one choice for each environment, make several."""

import numpy as np

from backtrail.base.actions import ActionLayout
from backtrail.base.errors import UsageError
from backtrail.explorers.base import Decision, Explorer


def choose(
    actions: ActionLayout,
    explorer: Explorer,
    t: int,
    values: np.ndarray,
    mask: np.ndarray | None,
    rng: np.random.Generator,
) -> np.ndarray:
    """Each choice's index [B, G], by flat `values`. The `explorer` takes each for another environment's."""
    by_choice = values[:, actions.places]
    legal = np.broadcast_to(actions.exists, by_choice.shape)
    if mask is not None:
        legal = legal & mask[:, actions.places]
        if not (is_open := legal.any(-1)).all():
            lane, choice = np.argwhere(~is_open)[0]
            raise UsageError(
                f"The action mask of environment {lane} is all false for one part "
                f"({actions.names()[actions.places[choice, 0]]} and its other values), so no action is legal. "
                "End the episode there, or allow a value that does nothing."
            )
    rows = by_choice.reshape(-1, by_choice.shape[-1])
    decision = Decision(None, rows, rows, legal.reshape(rows.shape), None, rows)
    return explorer.decide(t, decision, rng).reshape(len(values), -1)

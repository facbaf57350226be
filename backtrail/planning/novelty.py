"""The explorer that follows novelty, and so walks to the edge of what is known."""

import numpy as np

from backtrail.explorers.base import Decision
from backtrail.explorers.legal import best_legal

NOTHING_NEW = 1e-12  # novelty below this is an echo of what has been tried since, or lies over 1,000 steps away


def follow_novelty(decision: Decision, novelty: np.ndarray) -> Decision:
    """The `decision` with the legal actions of most `novelty` [B, A].

    Its own action stands where that is among them, or where nothing is left to try. Other ties go by value.
    """
    novelty = novelty if decision.mask is None else np.where(decision.mask, novelty, -1)
    highest = novelty.max(1, keepdims=True)
    explores = highest[:, 0] > NOTHING_NEW
    wanted = novelty == highest
    stands = wanted[np.arange(len(wanted)), decision.action] | ~explores
    action = np.where(stands, decision.action, best_legal(decision.values, wanted))
    return decision._replace(action=action, explores=explores)

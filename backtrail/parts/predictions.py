"""The built-in auxiliary losses, for Q-agents.

One TD error says little about a screen. These ask more of the same embedding, and need no further pass of the torso.
Each is multiplied by the batch's TD loss, so its `weight` means the same whatever the size of the returns.
"""

from dataclasses import dataclass

import numpy as np
from gymnasium import spaces
from torch import Tensor, nn
from torch.nn import functional

from backtrail.base.checks import require_number
from backtrail.base.errors import UsageError
from backtrail.learners.part import Context, Part
from backtrail.learners.values import Values
from backtrail.replay.batch import Batch
from backtrail.replay.store import Steps

STRETCHES, HORIZON = (0, 1, 2, 4, 8, 16), 32  # the steps ahead at which each stretch begins, and where the last ends
HIDDEN_SIZE = 128


@dataclass
class _Prediction(Part):
    weight: float

    def __post_init__(self) -> None:
        require_number(self, "weight", above=True)

    def setup(self, context: Context) -> None:
        super().setup(context)
        name = type(self).__name__
        if context.valuation is None or not isinstance(context.action_space, spaces.Discrete):
            raise UsageError(f"{name} is for DQN and its family, with a Discrete action space. Leave it out.")
        if context.network.layer is None:
            raise UsageError(f"{name} needs the embedding, which your whole network hides. Pass bt.nn.Torso(module).")


@dataclass
class RewardPrediction(_Prediction):
    """After UNREAL's (Jaderberg et al. 2017): predicts when a reward will come, and when a penalty or the end.

    It asks that of six stretches of the next 32 steps, each twice as long as the last. A lost life counts as an end
    where `life_loss_terminal` is on. The cross-entropy is multiplied by `weight` and by the TD loss.
    """

    weight: float = 4.0

    def setup(self, context: Context) -> None:
        super().setup(context)
        self.predictor = nn.Linear(context.embedding_size, 2 * len(STRETCHES))

    def __call__(self, batch: Batch, values: Values) -> Tensor:
        logits = self.predictor(values.online.embedding)
        losses = functional.binary_cross_entropy_with_logits(logits, batch.read(_events), reduction="none")
        return self.weight * values.td_loss * batch.mean(losses.mean(-1))


@dataclass
class SelfPrediction(_Prediction):
    """After SPR (Schwarzer et al. 2021): predicts the target network's embedding `n_step` steps on, from the actions.

    It goes there in one jump, since the target has that embedding anyway. The loss is the cosine distance to what sets
    it apart from the batch's mean, multiplied by `weight` and by the TD loss.
    """

    weight: float = 1.0

    def setup(self, context: Context) -> None:
        super().setup(context)
        size, self.n_actions = context.embedding_size, int(context.action_space.n)  # type: ignore[attr-defined]
        self.of_state, self.of_actions = nn.Linear(size, HIDDEN_SIZE), nn.Linear(2 * self.n_actions, HIDDEN_SIZE)
        self.predictor = nn.Linear(HIDDEN_SIZE, size)

    def __call__(self, batch: Batch, values: Values) -> Tensor:
        _, discount, rows = batch.n_step_returns()
        later = values.target_at(rows).embedding
        hidden = self.of_state(values.online.embedding) + self.of_actions(batch.read(self._actions))
        alike = functional.cosine_similarity(self.predictor(hidden.relu()), later - later.mean((0, 1)), -1)
        return self.weight * values.td_loss * batch.mean((1 - alike) * (discount > 0))

    def _actions(self, batch: Batch) -> np.ndarray:
        """[T, B, 2A]: the first action, and twice each one's share of the `n_step` steps."""
        steps = _ahead(batch, batch.n_step)
        taken = (steps.action[..., None] == np.arange(self.n_actions)) & steps.valid[..., None]
        both = np.concatenate([taken[0], 2 * taken.mean(0)], -1, dtype=np.float32)
        return both.reshape(batch.length, batch.size, -1)


def _ahead(batch: Batch, length: int) -> Steps:
    """What followed each trained step, [length, T × B]. Nothing after a terminal step is valid."""
    steps = batch.store.read_trajectory(batch.slots(slice(batch.length)).ravel(), length)
    return steps._replace(valid=steps.valid & (steps.terminal.cumsum(0) == steps.terminal))


def _events(batch: Batch) -> np.ndarray:
    """[T, B, 2 × stretches]"""
    steps = _ahead(batch, HORIZON)
    kinds = steps.reward > 0, steps.terminal | (steps.reward < 0)
    found = np.concatenate([np.logical_or.reduceat(x & steps.valid, STRETCHES) for x in kinds], dtype=np.float32)
    return np.ascontiguousarray(found.T).reshape(batch.length, batch.size, -1)

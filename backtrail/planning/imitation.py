"""The loss by which the network learns to take a plan's actions."""

import dataclasses
from collections.abc import Callable

import numpy as np
from torch import Tensor

from backtrail.learners.values import Values
from backtrail.ops.planning import margin_loss
from backtrail.replay.batch import Batch


@dataclasses.dataclass(eq=False)
class Imitation:
    """An auxiliary loss, times `weight`, that lifts a teacher's actions above all others (Hester et al. 2018).

    `teacher(batch)` gives a float32 array [T, B, A] for the trained steps. It is 0, but for the teacher's best actions,
    where it is the step's weight. The `margin` is in units of the rewards' usual size. A plan's values of two actions
    often differ by less than a network's error, so the network could not learn the plan from those.
    """

    teacher: Callable[[Batch], np.ndarray]
    weight: float = 1.0
    margin: float = 0.05
    is_paused: bool = dataclasses.field(default=False, init=False)  # saves the time, while the teacher knows nothing

    def __call__(self, batch: Batch, values: Values) -> Tensor:
        online = values.online
        if self.is_paused:
            return online.output.new_zeros(())
        q = online.q / online.valuation.units.scale_for(online.q)
        lesson = batch.read(self.teacher)
        return self.weight * batch.mean(lesson.amax(-1) * margin_loss(q, lesson > 0, self.margin, online.legal))

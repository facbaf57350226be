"""What a loss gives, and what an update does."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from backtrail.nn.device import CPU, download, to_host


class Loss(NamedTuple):
    """`total` is what is minimised, and `statistics` are logged. The rest is [T, B, ...], where a learner has it.

    `td_error`, `priority` and `embedding` go into the `UpdateResult`. `output` is the network's, and `target` is what
    that was compared with. `state` is what the learner carries on: the recurrent state after the last step, or SAC's
    batch statistics.
    """

    total: Tensor
    statistics: dict[str, Tensor]
    td_error: Any = None
    priority: Any = None
    embedding: Any = None
    output: Any = None
    target: Any = None
    state: Any = None

    def backward(self) -> None:
        """A loss of ∞ makes the gradient NaN, which the step drops on every rank."""
        (self.total * (1 + 0 * self.total.detach())).backward()


@dataclasses.dataclass
class UpdateResult:
    """What the update at step `t` found on its `batch`.

    `loss` is the whole loss, and `grad_norm` its gradient's norm before clipping. `statistics` has the numbers that
    are logged, each auxiliary loss among them. `td_error` and `priority` are NumPy arrays [T, B], and `embedding`
    [T, B, E]. The on-policy agents have none of those three. `fetch` ends by calling `then`.
    """

    t: int
    batch: Any
    loss: Any
    grad_norm: Any
    statistics: dict[str, Any]
    td_error: Any = None
    priority: Any = None
    embedding: Any = None
    then: Callable[[], object] | None = None

    def send(self) -> None:
        """Start it on its way to the host, so that `fetch` need not wait for later updates too."""
        found = self.loss, self.grad_norm, self.td_error, self.priority, self.embedding
        self._arrived = download([*found, *self.statistics.values()], getattr(self.loss, "device", CPU))

    def fetch(self) -> None:
        """Bring it all to the host. On a GPU, this is what waits for the update."""
        if arrived := vars(self).pop("_arrived", None):
            self.loss, self.grad_norm, self.td_error, self.priority, self.embedding, *logged = arrived()
            self.statistics = dict(zip(self.statistics, logged))
        self.loss, self.grad_norm = float(self.loss), float(self.grad_norm)
        self.statistics = {name: float(value) for name, value in self.statistics.items()}
        self.td_error, self.priority = to_host(self.td_error), to_host(self.priority)
        self.embedding = to_host(self.embedding)
        if self.then:
            self.then()

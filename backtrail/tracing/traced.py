"""A function of tensors that is recorded once, and replayed for as long as that is the same as calling it."""

import sys
import warnings
from collections.abc import Callable, Hashable
from typing import Any, Generic, TypeVar

import numpy as np
import torch
from torch import Tensor

from backtrail.base.state import Stateful
from backtrail.tracing.backends import Backend
from backtrail.tracing.recording import Recording, arrays_in, block_of, mapped

S = TypeVar("S")
R = TypeVar("R")
MOST_TRACES = 16
# A recording takes as long as some 30 eager calls, so tracing ends for good if it must be done again too often.
FREE_CHANGES, CALLS_A_CHANGE = 8, 200


class Trace:
    def __init__(self, recording: Recording, backend: Backend) -> None:
        self.reach, self.facts, self.modes = recording.reach, recording.facts, _modes()
        self.result = mapped(Tensor.detach, recording.result)
        self.replay = backend(recording.calls, arrays_in(self.result))
        used = {block for call in recording.calls for block in call.reads} | set(map(block_of, arrays_in(self.result)))
        self.inputs = [
            (read, [x.numpy() if x.is_cpu else x for x in tensors])
            for read, tensors, is_pure in recording.inputs
            if not (is_pure and used.isdisjoint(map(block_of, tensors)))
        ]

    def load(self, source: object) -> bool:
        """Take this call's inputs. False if the function would now do something else."""
        if not (self.modes == _modes() and self.reach.holds()):
            return False
        for name, value in self.facts.items():
            if getattr(source, name) != value:
                return False
        for read, kept in self.inputs:
            found = read(source)
            arrays = [found] if isinstance(found, np.ndarray) else arrays_in(found)
            if len(arrays) != len(kept):
                return False
            for old, new in zip(kept, arrays):
                if old.shape != new.shape:
                    return False
                if isinstance(old, np.ndarray):
                    old[...] = new
                else:
                    new = torch.as_tensor(new)
                    old.copy_(new.pin_memory() if new.is_cpu else new, non_blocking=True)
        return True


class Traced(Stateful, Generic[S, R]):
    """Called, it gives `function(source)`, whose tensors hold only until the next call.

    The function must get its data through `read`. The `key` stands for its shapes: each has a trace of its own.
    A `backend` may round differently from PyTorch, so it runs from the first call, and a resumed run stays exact.
    `replays` counts the calls that it has made, and `fault` says why the last that it did not make ran eagerly.
    """

    state_fields = ("calls", "changes", "has_given_up", "next_try", "wait")

    def __init__(self, function: Callable[[S], R], backend: Backend | None) -> None:
        self.function, self.backend = function, backend
        self.fault: str | None = None
        self.calls = self.changes = self.replays = 0
        self.has_given_up = False
        self.next_try, self.wait = 0, 1  # a call rounds differently while it is recorded, so these are saved too
        self._traces: dict[Hashable, Trace] = {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_traces": {}}  # a copy makes its own

    def __call__(self, source: S, key: Hashable) -> R:
        if self.backend is None or self.has_given_up or _is_debugged():
            return self.function(source)
        self.calls += 1
        trace = self._traces.pop(key, None)
        if trace is not None and not trace.load(source):
            trace, self.changes = None, self.changes + 1
            if self.changes > FREE_CHANGES + self.calls / CALLS_A_CHANGE:
                self.has_given_up, self.fault = True, "something that it reads keeps changing"
                return self.function(source)
        if trace is None:
            if self.calls < self.next_try:
                return self.function(source)
            recording = Recording(self.function, source)
            if (trace := self._trace_of(recording, self.backend)) is None:
                self.wait *= 4
                self.next_try = self.calls + self.wait
                return recording.result
        self._traces[key] = trace
        if len(self._traces) > MOST_TRACES:
            del self._traces[next(iter(self._traces))]
        self.replays += 1
        trace.replay()
        return trace.result

    def _trace_of(self, recording: Recording, backend: Backend) -> Trace | None:
        self.fault = recording.fault
        if self.fault:
            return None
        try:
            with torch.inference_mode(False), torch.no_grad():
                return Trace(recording, backend)
        except (RuntimeError, AssertionError) as error:  # a compiler is missing, say. The eager call has just worked.
            reason = str(error).strip().partition("\n")[0]
            self.has_given_up, self.fault = True, f"preparing its replay raised {type(error).__name__}: {reason}"
            warnings.warn(f"The agent goes on more slowly, because {self.fault}", stacklevel=2)
            return None


def _is_debugged() -> bool:
    """A debugger must see the Python run."""
    return sys.gettrace() is not None or torch.is_anomaly_enabled()


def _modes() -> tuple[bool, ...]:
    return torch.is_autocast_enabled("cpu"), torch.is_autocast_enabled("cuda")

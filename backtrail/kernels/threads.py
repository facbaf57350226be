"""Running a job on PyTorch's own threads.

They spin for milliseconds after each operation, so the threads of a second pool would wait for their cores.
"""

import ctypes
from collections.abc import Callable, Sequence
from typing import TypeVar

import torch

Part = TypeVar("Part")
Result = TypeVar("Result")

_Job = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
# What `#pragma omp parallel` compiles to, in the OpenMP library that PyTorch is linked with. Windows has none.
_parallel = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)


def thread_count() -> int:
    return 1 if _parallel is None else torch.get_num_threads()


def map_in_threads(job: Callable[[Part], Result], parts: Sequence[Part]) -> list[Result]:
    """`job` for each part, in order. It should spend its time without the GIL, and must not call PyTorch."""
    if _parallel is None or len(parts) == 1:
        return [job(part) for part in parts]
    waiting, results, errors = enumerate(parts), {}, []

    def work(_: object) -> None:
        try:
            for index, part in waiting:
                results[index] = job(part)
        except BaseException as error:  # it cannot pass through C, so it is raised again below
            errors.append(error)

    # The whole team is asked for, since OpenMP would end the threads left out and start them again later.
    _parallel(_Job(work), None, thread_count(), 0)
    if errors:
        raise errors[0]
    return [results[index] for index in range(len(parts))]

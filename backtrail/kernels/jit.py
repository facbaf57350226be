"""Compiling loops with numba. It takes a while to import, so modules that use it are imported when first needed."""

from collections.abc import Callable
from typing import ParamSpec, TypeVar

import numba

P = ParamSpec("P")
R = TypeVar("R")


def jit(function: Callable[P, R]) -> Callable[P, R]:
    """`function` compiled on its first call, and cached on disk for later processes."""
    try:
        return numba.njit(function, cache=True, nogil=True)
    except RuntimeError:  # neither the package's folder nor the user's cache can be written to
        return numba.njit(function, nogil=True)

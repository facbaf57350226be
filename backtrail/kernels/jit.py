"""Compiling loops with numba. It takes a while to import, so modules that use it are imported when first needed."""

import contextlib
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import numba
from numba.core.caching import FunctionCache

P = ParamSpec("P")
R = TypeVar("R")


class _OptionalCache(FunctionCache):
    """numba's own cache raises when its folder is full or a file is damaged. Here that only costs a compilation."""

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        try:
            return super().load_overload(sig, target_context)
        except Exception:  # unpickling a damaged file can raise anything
            with contextlib.suppress(OSError):
                self.flush()
            return None

    def save_overload(self, sig: Any, data: Any) -> None:
        with contextlib.suppress(Exception):
            super().save_overload(sig, data)


def jit(function: Callable[P, R]) -> Callable[P, R]:
    """`function` compiled on its first call, and cached on disk for later processes."""
    compiled: Any = numba.njit(function, nogil=True)
    with contextlib.suppress(RuntimeError):  # neither the package's folder nor the user's cache can be written to
        compiled._cache = _OptionalCache(function)
    return compiled

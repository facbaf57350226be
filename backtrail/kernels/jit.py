"""Compiling loops with numba. It takes a while to import, so modules that use it are imported when first needed."""

import contextlib
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Any, ParamSpec, TypeVar

import numba
from numba.core.caching import FunctionCache, IndexDataCacheFile

P = ParamSpec("P")
R = TypeVar("R")


class _LabelledFiles(IndexDataCacheFile):
    """Each file of machine code says what it holds, and is used only for that.

    numba writes its index first, without a lock, and reuses the names of files. So after a failed write, or two at
    once, the index can name another kernel's file.
    """

    def save(self, key: Any, data: Any) -> None:
        super().save(key, (self._label(key), data))

    def load(self, key: Any) -> Any:
        saved = super().load(key)
        return saved[1] if saved is not None and saved[0] == self._label(key) else None

    def _label(self, key: Any) -> tuple[Any, ...]:
        return self._version, self._source_stamp, key


class _OptionalCache(FunctionCache):
    """numba's own cache raises when its folder is full or a file is damaged. Here that only costs a compilation."""

    def __init__(self, function: Callable[..., Any]) -> None:
        """numba looks for edits in the function's file alone, but compiles in what it calls from the files beside."""
        super().__init__(function)
        stamp = {path.name: path.stat().st_mtime for path in Path(inspect.getfile(function)).parent.glob("[!.]*.py")}
        self._cache_file = _LabelledFiles(self.cache_path, self._impl.filename_base, stamp)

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


def jit(function: Callable[P, R], **options: Any) -> Callable[P, R]:
    """`function` compiled on its first call, and cached on disk for later processes. `options` are numba's."""
    compiled: Any = numba.njit(function, nogil=True, **options)
    with contextlib.suppress(RuntimeError):  # neither the package's folder nor the user's cache can be written to
        compiled._cache = _OptionalCache(function)
    return compiled


def vectorised(function: Callable[P, R]) -> Callable[P, R]:
    """`jit`, free to divide by 0, so that loops run on vectors.

    Where arrays lie close together such a loop runs on single numbers, so it must round alike both ways.
    """
    return jit(function, error_model="numpy", fastmath=False)


def summing(function: Callable[P, R]) -> Callable[P, R]:
    """`jit`, free to reorder a sum so that it runs on vectors. The loop must write nothing, or it may not always."""
    return jit(function, error_model="numpy", fastmath={"reassoc", "contract", "nsz"})

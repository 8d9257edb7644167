"""Compile kernels with numba, with a cache that is invalidated when any of their dependencies changes."""

import inspect
import zlib
from collections.abc import Callable, Set
from functools import cache
from pathlib import Path
from typing import TypeVar

import numba
from numba.extending import register_jitable

Function = TypeVar("Function", bound=Callable[..., object])

# These flags let loops vectorize, but preserve the semantics of NaN and infinity.
_FAST_MATH_FLAGS = frozenset({"arcp", "contract", "nsz", "reassoc"})
_ORDER_PRESERVING_FLAGS = {"contract"}
_STATS_DIRECTORY = Path(__file__).parents[1] / "_stats"

# The decorator for functions that kernels call. Reassociation would undo the range reductions of `exp` and `log`.
inline = register_jitable(
    forceinline=True, fastmath=_ORDER_PRESERVING_FLAGS, error_model="numpy", no_cfunc_wrapper=True
)


@cache
def _hash_sources(directory: Path) -> int:
    """Return a checksum of the Python files in `directory` and in `_stats`."""
    paths = sorted([*directory.glob("*.py"), *_STATS_DIRECTORY.glob("*.py")])
    return zlib.crc32(b"".join(path.read_bytes() for path in paths))


def kernel(function: Function, fastmath: Set[str] = _FAST_MATH_FLAGS) -> Function:
    """Compile `function` on its first call, release the GIL while it runs, and cache it on disk if possible.

    The caller should allocate the results: each array constructor in a kernel adds about 0.15 s of compilation.
    """
    # numba invalidates its cache only when the kernel's own file changes, although it also compiles in constants and
    # functions from sibling modules and from `_stats`. It derives the name of the cache file from `__qualname__`.
    checksum = _hash_sources(Path(inspect.getfile(function)).parent)
    function.__qualname__ += f"_{checksum:x}"
    options = {"nogil": True, "fastmath": set(fastmath), "error_model": "numpy", "no_cfunc_wrapper": True}
    try:
        return numba.njit(cache=True, **options)(function)
    except RuntimeError:  # The installation is read-only, and no cache directory is writable.
        return numba.njit(**options)(function)


def ordered_kernel(function: Function) -> Function:
    """Compile `function` as `kernel` does, but without reassociating sums.

    Use it for sums that affect random draws, which must be reproducible for a given seed.
    """
    return kernel(function, _ORDER_PRESERVING_FLAGS)

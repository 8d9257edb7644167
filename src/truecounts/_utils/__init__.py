"""Utilities that do not depend on AnnData: validation, seeds, threads, numba, memory checks and logging."""

from .blas import get_thread_count, limit_blas_threads
from .docstrings import fill_docstring
from .jit import inline, kernel, ordered_kernel
from .log import logger, track_progress
from .memory import import_dask_array, require_memory
from .seeds import Seed, derive_rng, describe_rng, make_rng, resolve_seed
from .threads import chunk_imap, get_block_row_count, make_slices, thread_imap, thread_map
from .validation import check_choice, check_integer, reject_unused_options

__all__ = [
    "Seed",
    "check_choice",
    "check_integer",
    "chunk_imap",
    "derive_rng",
    "describe_rng",
    "fill_docstring",
    "get_block_row_count",
    "get_thread_count",
    "import_dask_array",
    "inline",
    "kernel",
    "limit_blas_threads",
    "logger",
    "make_rng",
    "make_slices",
    "ordered_kernel",
    "reject_unused_options",
    "require_memory",
    "resolve_seed",
    "thread_imap",
    "thread_map",
    "track_progress",
]

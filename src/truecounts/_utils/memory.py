"""Support for results that may not fit in memory: an early check, and the optional import of dask."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

import psutil


class _CgroupNames(NamedTuple):
    """The names under which one version of cgroups reports memory."""

    limit_file: str
    usage_file: str
    reclaimable_key: str  # The line of `memory.stat` with the page cache that the kernel can evict.


_PROCESS_CGROUPS_FILE = Path("/proc/self/cgroup")
_CGROUP_ROOT = Path("/sys/fs/cgroup")
_NAMES_BY_CONTROLLER = {
    "": _CgroupNames("memory.max", "memory.current", "inactive_file"),  # cgroups v2
    "memory": _CgroupNames("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),  # cgroups v1
}


def _read_available_bytes(directory: Path, names: _CgroupNames) -> int:
    """Return the bytes that the cgroup in `directory` can still allocate."""
    limit = int((directory / names.limit_file).read_text())
    usage = int((directory / names.usage_file).read_text())
    statistics = dict(line.split() for line in (directory / "memory.stat").read_text().splitlines())
    return limit - usage + int(statistics.get(names.reclaimable_key, 0))


def _iter_cgroup_available_bytes() -> Iterator[int]:
    """Yield the available bytes of this process's cgroup and of each ancestor with a limit, as from Docker or SLURM."""
    if not _PROCESS_CGROUPS_FILE.exists():
        return
    for line in _PROCESS_CGROUPS_FILE.read_text().splitlines():
        _, controller, cgroup = line.split(":", 2)
        if controller not in _NAMES_BY_CONTROLLER:
            continue
        for ancestor in [Path(cgroup), *Path(cgroup).parents]:
            directory = _CGROUP_ROOT / controller / ancestor.relative_to("/")
            with suppress(OSError, ValueError):  # The cgroup is not mounted here, or its limit is "max".
                yield _read_available_bytes(directory, _NAMES_BY_CONTROLLER[controller])


def require_memory(n_bytes: float, subject: str, advice: str) -> None:
    """Raise `MemoryError` before a computation starts if its memory is not available.

    Parameters
    ----------
    n_bytes
        The estimated peak allocation.
    subject
        What needs the memory, as the subject of the message, such as "The new layer".
    advice
        A sentence that names the parameters to change.
    """
    available_bytes = min([psutil.virtual_memory().available, *_iter_cgroup_available_bytes()])
    if n_bytes > available_bytes:
        raise MemoryError(
            f"{subject} needs about {n_bytes / 1e9:,.1f} GB, but {available_bytes / 1e9:,.1f} GB are free. {advice}"
        )


def import_dask_array() -> ModuleType:
    """Return the module `dask.array`, or raise an `ImportError` that gives the install command."""
    try:
        import dask.array
    except ImportError as error:
        raise ImportError("Lazy results need dask. Install it with: pip install 'dask[array]'") from error
    return dask.array

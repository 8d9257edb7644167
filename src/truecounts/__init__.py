"""Simulate, cluster and impute single-cell RNA-seq counts, and see whether imputing helped."""

from importlib import import_module
from importlib.metadata import version
from types import ModuleType
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from . import get, metrics, pl, pp, sim, tl

__all__ = ["get", "metrics", "pl", "pp", "sim", "tl"]
__version__ = version("truecounts")


def __getattr__(name: str) -> ModuleType:
    # Importing on first access keeps numba, scikit-learn and matplotlib out of `import truecounts`.
    if name in __all__:
        return import_module(f".{name}", __name__)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]

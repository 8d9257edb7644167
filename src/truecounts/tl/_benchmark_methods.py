"""Adapters from the `methods` of `tl.benchmark` to the imputers that its pipeline calls."""

import logging
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse

from truecounts import pp
from truecounts._evaluation import BASELINE, Imputer
from truecounts._io import find_record_keys, to_dataframe
from truecounts._utils import logger

UserMethod = Callable[[np.ndarray], object]
Method = str | UserMethod
Methods = Method | Iterable[Method] | Mapping[str, Method]


class _BuiltinMethod(NamedTuple):
    function_name: str  # In `truecounts.pp`.
    options: Mapping[str, object]


_BUILTIN_METHODS = {
    "pblr": _BuiltinMethod("impute_pblr", {}),
    "denoise": _BuiltinMethod("denoise", {}),
    "admm": _BuiltinMethod("impute_pblr", {"method": "admm"}),
}
_DEFAULT_METHODS = ("pblr", "denoise")
# The stored parameters that a refit reuses.
_REFIT_OPTIONS = (
    "method",
    "groupby",
    "covariates",
    "min_value",
    "boundary",
    "normalize_depth",
    "delta",
    "tol",
    "max_iter",
)


def read_methods(methods: Methods | None, adata: AnnData, seed: int) -> dict[str, Imputer]:
    """Return an imputer for each of `methods` except the baseline, by name.

    Parameters
    ----------
    methods
        As in `tl.benchmark`.
    adata
        Provides the stored results to refit, and their `obs` columns.
    seed
        The `rng` of the built-in methods.
    """
    stored_methods = _read_stored_methods(adata)
    builtin_methods = _BUILTIN_METHODS | stored_methods
    if methods is None:
        methods = [key for key in stored_methods if key != "denoised"] or _DEFAULT_METHODS
    obs = to_dataframe(adata.obs)

    imputers: dict[str, Imputer] = {}
    for name, method in _list_named_methods(methods):
        if not (callable(method) or (isinstance(method, str) and method in [BASELINE, *builtin_methods])):
            raise ValueError(
                f"`methods` takes {list(builtin_methods)} and functions from counts to counts, not {method!r}."
            )
        if method == BASELINE:
            continue
        if name == BASELINE or name in imputers:
            raise ValueError(
                f"`methods` has two methods named {name!r} (the baseline is {BASELINE!r}). "
                "Pass a dict from unique names to methods."
            )
        if isinstance(method, str):
            imputers[name] = partial(_run_builtin_method, builtin_methods[method], obs, seed)
        else:
            imputers[name] = partial(_run_user_method, method)
    return imputers


def _list_named_methods(methods: Methods) -> list[tuple[str, Method]]:
    if isinstance(methods, Mapping):
        return [(str(name), method) for name, method in methods.items()]
    if isinstance(methods, str) or not isinstance(methods, Iterable):
        return [(_get_method_name(methods), methods)]
    return [(_get_method_name(method), method) for method in methods]


def _get_method_name(method: object) -> str:
    if isinstance(method, str):
        return method
    if isinstance(method, partial):
        return _get_method_name(method.func)
    return getattr(method, "__name__", type(method).__name__).strip("<>")


def _read_stored_methods(adata: AnnData) -> dict[str, _BuiltinMethod]:
    """Return the function and options that produced each imputation result in `adata`, by its key."""
    methods = {}
    for key in find_record_keys(adata, "imputation"):
        params = adata.uns[key].get("params", {})
        if params.get("method") == "ingest":
            continue  # Its model was fitted on another object, so it cannot be refitted.
        function_name = "impute_pblr" if "method" in params else "denoise"
        methods[key] = _BuiltinMethod(function_name, _read_refit_options(params))
    if "denoised" in methods:  # The default `key_added` of `pp.denoise`.
        methods["denoise"] = methods["denoised"]
    return methods


def _read_refit_options(params: Mapping[str, Any]) -> dict[str, object]:
    options = {
        name: value.item() if isinstance(value, np.generic) else value
        for name, value in params.items()
        if name in _REFIT_OPTIONS
    }
    if options.get("boundary") == "none":
        options["boundary"] = None
    return options


def _run_builtin_method(
    method: _BuiltinMethod, obs: pd.DataFrame, seed: int, training: sparse.csr_array, cells: np.ndarray
) -> object:
    adata = AnnData(training, obs=obs.iloc[cells].reset_index(drop=True).rename(index=str))
    with _suppress_info_logs():
        getattr(pp, method.function_name)(adata, input_scale="counts", key_added="result", rng=seed, **method.options)
    return adata.layers["result"]


def _run_user_method(method: UserMethod, training: sparse.csr_array, cells: np.ndarray) -> object:
    result = method(training.toarray())  # The array is new, so the method may modify it.
    return result.X if isinstance(result, AnnData) else result


@contextmanager
def _suppress_info_logs() -> Iterator[None]:
    """Drop this thread's INFO records, which would describe temporary objects."""
    thread_id = threading.get_ident()

    def should_log(record: logging.LogRecord) -> bool:
        return record.thread != thread_id or record.levelno > logging.INFO

    logger.addFilter(should_log)
    try:
        yield
    finally:
        logger.removeFilter(should_log)

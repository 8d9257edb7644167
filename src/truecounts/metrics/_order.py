"""Metrics for the agreement between a pseudotime and known times."""

import numpy as np
import pandas as pd
from anndata import AnnData

from truecounts._evaluation.measures import compute_kendall_tau, compute_ordering_score
from truecounts._io.annotations import read_column


def _read_ordinal_column(adata: AnnData, key: str, parameter: str) -> np.ndarray:
    """Return a numeric or ordered categorical column of `obs` as finite floats."""
    column = read_column(adata, "obs", key, parameter)
    if isinstance(column.dtype, pd.CategoricalDtype):
        if column.cat.ordered:
            return column.cat.codes.to_numpy(float)
        column = column.astype(column.cat.categories.dtype)
    # Sorting strings would put "10h" before "2h".
    if not pd.api.types.is_numeric_dtype(column):
        raise ValueError(
            f"`{parameter}={key!r}`: obs[{key!r}] has no order, because its dtype is {column.dtype}. "
            "Convert it to numbers, or with `pd.Categorical(..., categories, ordered=True)`."
        )
    values = column.to_numpy(float)
    if not np.isfinite(values).all():
        raise ValueError(
            f"`{parameter}={key!r}`: obs[{key!r}] has infinite values, as for cells that are disconnected from the "
            "root. Drop those cells, or connect the graph with more neighbors."
        )
    return values


def _read_times(adata: AnnData, pseudotime: str, truth: str) -> tuple[np.ndarray, np.ndarray]:
    predicted = _read_ordinal_column(adata, pseudotime, "pseudotime")
    expected = _read_ordinal_column(adata, truth, "truth")
    if len(np.unique(expected)) < 2:
        raise ValueError(
            f"`truth={truth!r}`: obs[{truth!r}] must contain at least two different times. Pass another column."
        )
    return predicted, expected


def pos(adata: AnnData, *, pseudotime: str = "dpt_pseudotime", truth: str = "pseudotime") -> float:
    """Compute the pseudotemporal ordering score of TSCAN (Ji and Ji 2016).

    Among the pairs of cells whose known times differ, it is the concordant fraction minus the discordant fraction.

    Parameters
    ----------
    adata
        The annotated data matrix.
    pseudotime, truth
        Two numeric or ordered categorical columns of `obs`: the inferred and the known times.

    Returns
    -------
    A value from -1, for the reverse order, to 1.

    Examples
    --------
    >>> import anndata as ad, truecounts as tc
    >>> adata = ad.AnnData(obs={"dpt_pseudotime": [0.1, 0.5, 0.4, 0.9], "day": [0, 0, 2, 2]})
    >>> round(tc.metrics.pos(adata, truth="day"), 6)
    0.5
    """
    return compute_ordering_score(*_read_times(adata, pseudotime, truth))


def kendall_tau(adata: AnnData, *, pseudotime: str = "dpt_pseudotime", truth: str = "pseudotime") -> float:
    """Compute Kendall's rank correlation (tau-b) between a pseudotime and known times.

    Unlike :func:`pos`, it is below 1 if cells that are tied in known time have different pseudotimes.

    Parameters
    ----------
    adata
        The annotated data matrix.
    pseudotime, truth
        Two numeric or ordered categorical columns of `obs`: the inferred and the known times.

    Returns
    -------
    A value from -1, for the reverse order, to 1. A constant pseudotime scores 0.

    Examples
    --------
    >>> import anndata as ad, truecounts as tc
    >>> adata = ad.AnnData(obs={"dpt_pseudotime": [0.1, 0.5, 0.4], "pseudotime": [0, 1, 2]})
    >>> round(tc.metrics.kendall_tau(adata), 3)
    0.333
    """
    return compute_kendall_tau(*_read_times(adata, pseudotime, truth))

"""The sequencing depth of each cell, as the latent estimator uses it."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from truecounts._io import CountMatrix, read_column
from truecounts._io.size_factors import estimate_size_factors

_MIN_EXPRESSED_GENES = 10  # Conditioning on the total of fewer genes makes them strongly anticorrelated.


class Depth(NamedTuple):
    """Each cell's depth and, if that is a weighted total of its counts, the weight of each column of the matrix."""

    cell_depths: np.ndarray
    gene_weights: np.ndarray | None = None


def _read_depth_column(counts: CountMatrix, depth_key: str) -> np.ndarray:
    column = read_column(counts.source.adata, "obs", depth_key, "depth_key")
    depths = pd.to_numeric(column, errors="coerce").to_numpy(float, na_value=np.nan)
    n_invalid = np.count_nonzero(~(np.isfinite(depths) & (depths > 0)))
    if n_invalid:
        raise ValueError(
            f"depth_key={depth_key!r} names a column with {n_invalid:,} values that are not finite positive numbers. "
            "Pass a column such as each cell's total counts."
        )
    return depths


def read_depth(counts: CountMatrix, depth_key: str | None, cell_mask: np.ndarray) -> Depth:
    """Return `obs[depth_key]` if it was given, and otherwise the size factors that suit the cells in `cell_mask`."""
    if depth_key is not None:
        return Depth(_read_depth_column(counts, depth_key))
    n_expressed = np.count_nonzero(counts.gene_totals)
    if n_expressed < _MIN_EXPRESSED_GENES:
        raise ValueError(
            f"{counts.source.name} has {n_expressed} expressed genes, but at least {_MIN_EXPRESSED_GENES} are needed "
            "to distinguish depth from co-expression. Pass the full matrix and select genes with `mask_var`, or pass "
            "each cell's depth with `depth_key`."
        )
    size_factors = estimate_size_factors(counts, cell_mask)
    return Depth(size_factors.values, size_factors.gene_weights)

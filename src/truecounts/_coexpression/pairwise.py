"""Symmetric genes x genes matrices, which are computed tile by tile."""

from collections.abc import Callable
from itertools import combinations_with_replacement
from typing import NamedTuple

import numpy as np

from truecounts._utils import make_slices, thread_map

_TILE_GENES = 512  # Large enough for BLAS to run at full speed, and small enough to balance the load of the threads.


class Correlations(NamedTuple):
    """The result of a correlation estimator. The entries of a gene that does not vary are undefined."""

    estimates: np.ndarray  # Genes x genes.
    zscores: np.ndarray | None  # Genes x genes, or None if there is no valid test.
    is_variable: np.ndarray  # For each gene, whether it varies within any stratum.
    standard_errors: np.ndarray | None = None  # Genes x genes.
    n_effective_cells: float | None = None  # From `compute_effective_cell_count`, if the estimator accounts for depth.


def build_symmetric_matrices(
    compute_tile: Callable[[slice, slice], tuple[np.ndarray, ...]], n_genes: int, n_matrices: int
) -> np.ndarray:
    """Return a float32 array of shape `(n_matrices, n_genes, n_genes)` whose matrices are exactly symmetric.

    `compute_tile(rows, columns)` returns one tile of each matrix. It is called in parallel, and only for the tiles on
    and above the diagonal.
    """
    matrices = np.empty((n_matrices, n_genes, n_genes), np.float32)

    def fill_tile(slices: tuple[slice, slice]) -> None:
        rows, columns = slices
        for matrix, tile in zip(matrices, compute_tile(rows, columns), strict=True):
            if rows == columns:
                tile = (tile + tile.T) / 2
            matrix[rows, columns] = tile
            matrix[columns, rows] = tile.T

    thread_map(fill_tile, combinations_with_replacement(make_slices(n_genes, _TILE_GENES), 2))
    return matrices

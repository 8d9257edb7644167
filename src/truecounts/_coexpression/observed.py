"""Pearson's correlation and the cosine similarity of the values as they are stored.

Each function reads `matrix[:, columns]`. `groups` contains each cell's group, which is negative for an excluded cell.
"""

import numpy as np

from .blocks import BlockReader
from .pairwise import Correlations, build_symmetric_matrices
from .residuals import ResidualProducts, Strata, compute_residual_products, compute_stratum_moments


def compute_standardized_products(
    matrix: BlockReader, columns: np.ndarray, groups: np.ndarray, *, center: bool = True
) -> tuple[ResidualProducts, np.ndarray]:
    """Return the products of the standardized deviations from the group means, and a mask of the genes that vary.

    With `center=False`, the values themselves are scaled to a mean square of 1.
    """
    strata = Strata(groups, np.ones(len(groups)))
    moments = compute_stratum_moments(matrix, columns, strata, center=center)
    stds = np.sqrt(moments.sums_of_squares.sum(axis=0) / strata.count_cells().sum())
    is_variable = stds > 0
    weights = np.divide(1, stds, out=np.zeros_like(stds), where=is_variable)
    return compute_residual_products(matrix, columns, strata, moments, weights), is_variable


def compute_pearson(matrix: BlockReader, columns: np.ndarray, groups: np.ndarray) -> Correlations:
    """Return Pearson's correlation of the deviations from the group means."""
    products, is_variable = compute_standardized_products(matrix, columns, groups)
    n_cells = int((groups >= 0).sum())

    def compute_tile(tile_rows: slice, tile_columns: slice) -> tuple[np.ndarray, np.ndarray]:
        sums = products.sums[tile_rows, tile_columns]
        return (sums / n_cells).clip(-1, 1), products.compute_zscores(sums, tile_rows, tile_columns)

    estimates, zscores = build_symmetric_matrices(compute_tile, len(columns), n_matrices=2)
    return Correlations(estimates, zscores, is_variable)


def compute_cosine(matrix: BlockReader, columns: np.ndarray, groups: np.ndarray) -> Correlations:
    """Return the cosine similarity. It has no test, because it is not zero for independent genes."""
    products, is_variable = compute_standardized_products(matrix, columns, groups, center=False)
    n_cells = int((groups >= 0).sum())
    return Correlations((products.sums / n_cells).clip(-1, 1), None, is_variable)

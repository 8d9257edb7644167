"""The test for structure: parallel analysis (Horn, 1965). Graph clustering partitions even pure noise."""

import numpy as np
from scipy import sparse

from truecounts._stats import (
    compute_pca,
    orthonormalize_columns,
    sample_indices,
)
from truecounts._stats.pca import LowRank, PCAResult
from truecounts._utils import kernel

from .cells import Cells

_STRATUM_SIZE = 16  # Values are permuted among this many cells of similar depth, whose noise has the same variance.


def compute_noise_ratio(n_cells: int, n_genes: int) -> float:
    """Return the structure ratio that noise stays below.

    The top eigenvalue of noise varies as either dimension to the power of -2/3 (Tracy and Widom). The factors give
    about four standard deviations in simulations.
    """
    return 1 + max(0.1, 2.5 * n_cells ** (-2 / 3), 6 * n_genes ** (-2 / 3))


@kernel
def _shift_rows(
    indices: np.ndarray, indptr: np.ndarray, order: np.ndarray, edges: np.ndarray, steps: np.ndarray, rows: np.ndarray
) -> None:
    """Fill the new row of each stored value. Stratum `s` contains the rows `order[edges[s] : edges[s + 1]]`."""
    for stratum in range(len(steps)):
        start = edges[stratum]
        size = np.uint32(edges[stratum + 1] - start)
        for rank in range(size):
            row = order[start + rank]
            for index in range(np.uint32(indptr[row]), np.uint32(indptr[row + 1])):
                rows[index] = order[start + np.uint32(rank + steps[stratum, np.uint32(indices[index])]) % size]


def permute_within_strata(
    values: sparse.csr_array, size_factors: np.ndarray, rng: np.random.Generator
) -> sparse.csr_array:
    """Return `values` with each column shifted cyclically, by a random step, within each stratum of depth."""
    n_cells, n_columns = values.shape
    order = np.argsort(size_factors, kind="stable").astype(np.int32)
    edges = np.linspace(0, n_cells, max(n_cells // _STRATUM_SIZE, 1) + 1).astype(np.intp)
    steps = rng.integers(1 << 16, size=(len(edges) - 1, n_columns), dtype=np.uint16)
    rows = np.empty_like(values.indices)
    _shift_rows(values.indices, values.indptr, order, edges, steps, rows)
    permuted = sparse.coo_array((values.data, (rows, values.indices)), values.shape)
    permuted.has_canonical_format = True  # There are no duplicates, and the products need no sorted indices.
    return permuted.tocsr()


def _make_nuisance_basis(cells: Cells) -> np.ndarray:
    """Return an orthonormal basis of a polynomial in log depth, and of the contrasts among batches other than -1."""
    log_size_factors = np.log(cells.size_factors / np.median(cells.size_factors))
    polynomial = np.vander(log_size_factors, min(3, cells.n_cells // 10) + 1)
    is_corrected = cells.batches >= 0
    indicators = cells.batches[:, None] == np.unique(cells.batches[is_corrected])[1:]
    contrasts = indicators - np.outer(is_corrected, indicators.sum(axis=0) / max(is_corrected.sum(), 1))
    return orthonormalize_columns(np.hstack([polynomial, contrasts]))


def _compute_ratio(cells: Cells, rng: np.random.Generator) -> float:
    basis = _make_nuisance_basis(cells)

    def compute_residual_pca(matrix: sparse.csr_array) -> PCAResult:
        return compute_pca(matrix, 8, rng, n_iter=4, offset=LowRank(basis, (matrix.T @ basis).T))

    scores, eigenvalues, _ = compute_residual_pca(cells.values)
    null = compute_residual_pca(permute_within_strata(cells.values, cells.size_factors, rng))
    n_effective_cells = eigenvalues**2 / (np.sum(np.square(np.square(scores, dtype=float)), axis=0) + 1e-300)
    is_shared = n_effective_cells > min(4, cells.n_cells / 6)
    return float(eigenvalues[is_shared].max(initial=0) / max(null.eigenvalues[0], 1e-30))


def compute_structure_ratio(features: Cells, rng: np.random.Generator) -> float:
    """Return the top eigenvalue of `features.values`, over that of the values permuted gene by gene.

    Depth and batches are regressed out of both. A component that a few outlying cells carry does not count. A ratio
    above 2 in a sample of 500 cells is conclusive, and is returned without a look at the other cells.
    """
    if (
        features.n_cells > 1000
        and (ratio := _compute_ratio(features.take(sample_indices(features.n_cells, 500, rng)), rng)) > 2
    ):
        return ratio
    return _compute_ratio(features, rng)

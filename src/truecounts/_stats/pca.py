"""Truncated PCA, and the eigenvalue that noise reaches."""

import math
from typing import NamedTuple

import numpy as np
from scipy import optimize, sparse

from truecounts._utils import make_slices, thread_map
from truecounts._utils.types import DenseOrCSR

from .sparse import multiply_sparse_dense

_SIMD_WIDTH = 16  # Products are fastest if the number of columns fills the vector registers.
_MIN_OVERSAMPLING = 8  # Subspace dimensions beyond the requested rank, which speed up convergence.
_MIN_PARALLEL_ENTRIES = 1 << 21
_BLOCK_ROWS = 512
_EIGENVALUE_TOLERANCE = 1e-13  # Smaller eigenvalues of a Gram matrix, relative to its largest, are rounding error.


class PCAResult(NamedTuple):
    """The leading principal components of a matrix."""

    scores: np.ndarray  # Shape `(n_rows, rank)`.
    eigenvalues: np.ndarray  # The squared singular values, in decreasing order.
    loadings: np.ndarray  # Shape `(n_columns, rank)`.


class LowRank(NamedTuple):
    """The float32 matrix `left @ right`, which is never formed."""

    left: np.ndarray
    right: np.ndarray


def orthonormalize_columns(columns: np.ndarray) -> np.ndarray:
    """Return a float32 orthonormal basis of the column space, padded with zero columns if it is rank-deficient.

    It is computed from the Gram matrix, which is far faster than a QR decomposition.
    """
    columns = columns.astype(np.float64)
    eigenvalues, eigenvectors = np.linalg.eigh(columns.T @ columns)
    is_nonzero = eigenvalues > _EIGENVALUE_TOLERANCE * eigenvalues[-1]
    singular_values = np.sqrt(np.where(is_nonzero, eigenvalues, np.inf))
    return (columns @ (eigenvectors / singular_values)).astype(np.float32)


def _multiply(matrix: DenseOrCSR, dense: np.ndarray, offset: LowRank | None) -> np.ndarray:
    """Return `(matrix - offset) @ dense`, without making a sparse `matrix` dense."""
    if sparse.issparse(matrix):
        product = multiply_sparse_dense(matrix, dense)
    elif matrix.size < _MIN_PARALLEL_ENTRIES:
        product = matrix @ dense
    else:
        product = np.vstack(thread_map(lambda rows: matrix[rows] @ dense, make_slices(len(matrix), _BLOCK_ROWS)))
    return product if offset is None else product - offset.left @ (offset.right @ dense)


def compute_pca(
    matrix: DenseOrCSR, rank: int, rng: np.random.Generator, *, n_iter: int = 4, offset: LowRank | None = None
) -> PCAResult:
    """Compute the leading principal components of `matrix - offset` by randomized subspace iteration.

    Parameters
    ----------
    matrix
        Matrix of shape `(n_rows, n_columns)`. It is centered implicitly, so a sparse matrix stays sparse.
    rank
        The number of components.
    rng
        Draws the initial subspace.
    n_iter
        The number of iterations.
    offset
        A dense matrix of low rank to subtract, such as the expected value of each entry.
    """
    transposed = matrix.T if isinstance(matrix, np.ndarray) else matrix.T.tocsr()
    transposed_offset = None if offset is None else LowRank(offset.right.T, offset.left.T)

    def compute_centered_scores(basis: np.ndarray) -> np.ndarray:
        scores = _multiply(matrix, basis, offset)
        return scores - scores.mean(axis=0)

    n_columns = matrix.shape[1]
    subspace_size = min(math.ceil((rank + _MIN_OVERSAMPLING) / _SIMD_WIDTH) * _SIMD_WIDTH, n_columns)
    basis = rng.standard_normal((n_columns, subspace_size), np.float32)
    scores = compute_centered_scores(basis)
    for _ in range(n_iter):
        basis = orthonormalize_columns(_multiply(transposed, scores, transposed_offset))
        scores = compute_centered_scores(basis)

    # The Rayleigh-Ritz step rotates the subspace onto the principal axes.
    scores_float64 = scores.astype(np.float64)
    eigenvalues, eigenvectors = np.linalg.eigh(scores_float64.T @ scores_float64)
    rotation = eigenvectors[:, ::-1][:, :rank].astype(np.float32)
    return PCAResult(scores @ rotation, eigenvalues[::-1][:rank].clip(min=0), basis @ rotation)


def compute_top_eigenvalue(matrix: np.ndarray, rng: np.random.Generator) -> float:
    """Return the largest squared singular value of `matrix` after centering its columns."""
    return float(compute_pca(matrix, 1, rng, n_iter=8).eigenvalues[0])


def compute_noise_edge(variances: np.ndarray, n_rows: int) -> float:
    """Return the largest squared singular value to expect of `n_rows` rows of independent columns with `variances`.

    It is the upper edge of the Marchenko-Pastur distribution for unequal variances, which parallel analysis
    estimates by permutation (Dobriban and Owen, 2019).
    """
    max_variance = float(variances.max()) + 1e-30
    ratios = variances.astype(float) / max_variance
    result = optimize.minimize_scalar(lambda x: n_rows / x + np.sum(ratios / (1 - x * ratios)), bounds=(0, 1))
    return max_variance * float(result.fun)

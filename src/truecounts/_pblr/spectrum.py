"""The leading singular values and vectors of a matrix that changes little between iterations.

They are computed from its Gram matrix G. Given the previous iteration's vectors B, one product Y = GB yields the
Nyström approximation G = Y (B'Y)⁻¹ Y', which is exact once B spans the leading vectors. The vectors therefore
converge together with the solver, and each iteration decomposes only a matrix whose order is their number.
"""

from typing import NamedTuple

import numpy as np
from scipy import linalg

from truecounts._utils import make_slices, thread_map

_PANEL_ROWS = 512
# Additional vectors below the threshold are tracked, so that they have converged by the time that they exceed it.
_OVERSAMPLING_FRACTION = 0.12
_OVERSAMPLING_COUNT = 128
_MAX_TRACKED_FRACTION = 0.7  # For a larger fraction of the vectors, a full decomposition is faster.
_MIN_EIGENVALUE_RATIO = 1e-8  # Eigenvalues below this fraction of the largest are rounding error, and unsafe divisors.
_RIDGE_FRACTION = 1e-6  # This fraction of the trace exceeds the rounding error of a float32 Gram matrix.


class Spectrum(NamedTuple):
    """A partial singular value decomposition."""

    values: np.ndarray  # The singular values, in decreasing order.
    vectors: np.ndarray  # The right singular vectors, as rows.
    rank: int  # The number of values above the threshold.

    @classmethod
    def from_decomposition(cls, values: np.ndarray, vectors: np.ndarray, threshold: float) -> "Spectrum":
        """Return the spectrum whose `rank` counts the `values` above `threshold`."""
        return cls(values, vectors, int(np.count_nonzero(values > threshold)))


def _multiply(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Return `left @ right` in float32, computed on the thread pool."""
    product = np.empty((len(left), right.shape[1]), np.float32)

    def multiply_panel(rows: slice) -> None:
        np.matmul(left[rows], right, out=product[rows])

    thread_map(multiply_panel, make_slices(len(left), _PANEL_ROWS))
    return product


def multiply_symmetric(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Return `left @ right`, which must be symmetric, by computing its lower triangle."""
    product = np.empty((len(left), len(left)), np.float32)

    def multiply_panel(rows: slice) -> None:
        np.matmul(left[rows], right[:, : rows.stop], out=product[rows, : rows.stop])
        product[: rows.start, rows] = product[rows, : rows.start].T

    thread_map(multiply_panel, make_slices(len(left), _PANEL_ROWS)[::-1])
    return product


def _decompose_gram(gram: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return all singular values and right singular vectors. `gram` is overwritten."""
    eigenvalues, eigenvectors = linalg.eigh(gram.T, overwrite_a=True, check_finite=False, driver="evd")
    min_eigenvalue = _MIN_EIGENVALUE_RATIO * eigenvalues[-1] + np.finfo(np.float32).tiny
    return np.sqrt(eigenvalues[::-1].clip(min=min_eigenvalue)), eigenvectors.T[::-1].copy()


def _run_nystrom_step(gram: np.ndarray, previous: Spectrum, n_vectors: int) -> tuple[np.ndarray, np.ndarray]:
    """Return `n_vectors` singular values and vectors, from one Nyström step.

    The basis is the `previous` vectors, extended by the unit vectors of the columns with the largest residuals.
    """
    values = previous.values[:n_vectors]
    vectors = previous.vectors[:n_vectors]
    residual_diagonal = gram.diagonal() - np.einsum("k,kj,kj->j", values**2, vectors, vectors)
    added_columns = np.argsort(-residual_diagonal, kind="stable")[: n_vectors - len(values)]
    basis = np.concatenate([vectors, np.zeros((len(added_columns), len(gram)), np.float32)])
    basis[len(values) + np.arange(len(added_columns)), added_columns] = 1

    sketch = np.concatenate([_multiply(vectors, gram), gram[added_columns]])
    ridge = _RIDGE_FRACTION * gram.trace()
    core = multiply_symmetric(basis, sketch.T)
    core[np.diag_indices(n_vectors)] += ridge
    factor = _multiply(_invert_cholesky_factor(core), sketch)
    shrunken_values, rotation = _decompose_gram(multiply_symmetric(factor, factor.T))
    # The ridge maps each eigenvalue λ to λ² / (λ + ridge). This is the inverse, on the scale of singular values.
    values = np.sqrt(shrunken_values * (shrunken_values + np.hypot(shrunken_values, 2 * np.sqrt(ridge))) / 2)
    return values, _multiply(rotation / shrunken_values[:, None], factor)


def _invert_cholesky_factor(matrix: np.ndarray) -> np.ndarray:
    inverse, _ = linalg.lapack.strtri(linalg.cholesky(matrix, lower=True), lower=True)
    return inverse


def compute_leading_spectrum(gram: np.ndarray, threshold: float, previous: Spectrum | None) -> Spectrum:
    """Return the singular values above `threshold` and some below it, with their vectors.

    Parameters
    ----------
    gram
        The float32 Gram matrix, of shape `(n_columns, n_columns)`. It may be overwritten.
    threshold
        The singular value that defines the rank.
    previous
        The result for the previous iteration's matrix, or None in the first iteration.
    """
    spectrum = previous or Spectrum(np.empty(0, np.float32), np.empty((0, len(gram)), np.float32), rank=0)
    while True:
        n_vectors = int(spectrum.rank * (1 + _OVERSAMPLING_FRACTION)) + _OVERSAMPLING_COUNT
        if n_vectors >= _MAX_TRACKED_FRACTION * len(gram):
            return Spectrum.from_decomposition(*_decompose_gram(gram), threshold)
        spectrum = Spectrum.from_decomposition(*_run_nystrom_step(gram, spectrum, n_vectors), threshold)
        if spectrum.rank < n_vectors:
            return spectrum

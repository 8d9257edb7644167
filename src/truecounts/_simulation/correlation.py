"""Projection onto the set of correlation matrices, and the matrix square root."""

import warnings

import numpy as np

TOLERANCE = 1e-5  # Covers the error of storing a valid correlation matrix in float32.
_MAX_ITERATIONS = 100


def find_nearest_correlation(matrix: np.ndarray) -> np.ndarray:
    """Return the correlation matrix nearest in Frobenius norm, by Higham's (2002) alternating projections."""
    current = matrix.copy()
    correction = np.zeros_like(matrix)
    for _ in range(_MAX_ITERATIONS):
        shifted = current - correction
        eigenvalues, eigenvectors = np.linalg.eigh(shifted)
        semidefinite = (eigenvectors * np.maximum(eigenvalues, 0)) @ eigenvectors.T
        correction = semidefinite - shifted
        current = semidefinite.copy()
        np.fill_diagonal(current, 1)
        diagonal = np.diag(semidefinite)
        max_error = np.abs(diagonal - 1).max()
        if max_error < TOLERANCE:
            break
    else:
        # Imported here because simulation does not otherwise load scikit-learn.
        from sklearn.exceptions import ConvergenceWarning

        warnings.warn(
            f"The search for the nearest correlation matrix did not converge in {_MAX_ITERATIONS} iterations: the "
            f"diagonal error is {max_error:.2g}, above the tolerance of {TOLERANCE:g}. The result is a valid "
            "correlation matrix, but may not be the nearest.",
            ConvergenceWarning,
            stacklevel=2,
        )
    return semidefinite / np.sqrt(np.outer(diagonal, diagonal))


def compute_symmetric_root(eigenvalues: np.ndarray, eigenvectors: np.ndarray) -> np.ndarray:
    """Return the symmetric square root of a positive semi-definite matrix, from its eigendecomposition.

    Unlike the eigenvectors, this root is unique, so a seed gives the same result with any LAPACK.
    """
    return (eigenvectors * np.sqrt(np.maximum(eigenvalues, 0))) @ eigenvectors.T

"""The genes' loadings on modules: the significant eigenvectors of the z-scores, rotated to be sparse."""

import numpy as np

from truecounts._stats import orthonormalize_columns
from truecounts._stats.pca import compute_noise_edge

_MAX_MODULES = 24
_NOISE_EDGE_FACTOR = 1.02  # A significant eigenvalue exceeds the largest one of noise by this factor.
_SUBSPACE_ITERATIONS = 8
_VARIMAX_ITERATIONS = 30


def _run_subspace_iteration(zscores: np.ndarray, rank: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Approximate the `rank` algebraically largest eigenpairs of the symmetric matrix `zscores`.

    Returns
    -------
    The eigenvalues in increasing order, an orthonormal basis of shape `(n_genes, rank)`, and the eigenvectors'
    coordinates in that basis, of shape `(rank, rank)`.
    """
    n_genes = len(zscores)
    basis = np.random.default_rng(0).standard_normal((n_genes, rank), np.float32)
    shift = np.float32(np.sqrt(n_genes))  # Favors the positive end of the spectrum.
    for _ in range(_SUBSPACE_ITERATIONS):
        basis = orthonormalize_columns(zscores @ basis + shift * basis)
    eigenvalues, coordinates = np.linalg.eigh(basis.T @ (zscores @ basis))
    return eigenvalues, basis, coordinates


def _compute_varimax_rotation(loadings: np.ndarray) -> np.ndarray:
    """Return Kaiser's varimax rotation of `loadings`, after a fixed number of iterations."""
    rotation = np.eye(loadings.shape[1])
    for _ in range(_VARIMAX_ITERATIONS):
        rotated = loadings @ rotation
        gradient = loadings.T @ (rotated**3 - rotated * (rotated**2).mean(axis=0))
        left_vectors, _, right_vectors = np.linalg.svd(gradient)
        rotation = left_vectors @ right_vectors
    return rotation


def compute_effective_cell_count(cell_variances: np.ndarray, n_genes: int) -> float:
    """Return the number of equal cells whose z-scores have the same largest noise eigenvalue as these cells'.

    The residuals of deep cells have larger `cell_variances`, which widens the Marchenko-Pastur distribution. With the
    actual number of cells, the noise of the deepest ones would be detected as modules.
    """
    edge = (compute_noise_edge(cell_variances, n_genes) - cell_variances.sum()) / np.linalg.norm(cell_variances)
    offset = max(edge - 2 * np.sqrt(n_genes), n_genes / np.sqrt(len(cell_variances)))
    return float((n_genes / offset) ** 2)


def estimate_module_loadings(zscores: np.ndarray, n_cells: float) -> tuple[np.ndarray, np.ndarray]:
    """Return the loadings, genes x modules, and the error variance of each module's loadings.

    The inner product of two genes' loadings is their expected z-score. The z-scores are about √n_cells times the
    correlations, so noise has eigenvalues up to the Marchenko-Pastur edge, and rotates each eigenvector by a known
    angle (Paul 2007). `n_cells` is the result of `compute_effective_cell_count`.
    """
    n_genes = len(zscores)
    eigenvalues, basis, coordinates = _run_subspace_iteration(zscores, min(2 * _MAX_MODULES, n_genes))
    # The Marchenko-Pastur edge of the z-scores is 2 √n_genes + offset.
    offset = n_genes / np.sqrt(n_cells)
    eigenvalues -= offset
    threshold = _NOISE_EDGE_FACTOR * 2 * np.sqrt(n_genes) + (_NOISE_EDGE_FACTOR - 1) * offset + 3 * n_genes ** (-1 / 6)
    significant = np.flatnonzero(eigenvalues > threshold)[-_MAX_MODULES:]
    if not len(significant):
        return np.zeros((n_genes, 0)), np.zeros(0)
    signal_eigenvalues = (eigenvalues[significant] + np.sqrt(eigenvalues[significant] ** 2 - 4 * n_genes)) / 2
    squared_cosines = (1 - n_genes / signal_eigenvalues**2) / (1 + offset / signal_eigenvalues)
    loadings = basis @ coordinates[:, significant] * np.sqrt(signal_eigenvalues / squared_cosines)
    error_variances = signal_eigenvalues * (1 - squared_cosines) / (squared_cosines * n_genes)
    rotation = _compute_varimax_rotation(loadings)
    return loadings @ rotation, error_variances @ rotation**2

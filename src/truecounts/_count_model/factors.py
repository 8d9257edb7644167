"""Population axes and initial latent factors, from the significant principal components of the residuals."""

import numpy as np
from scipy import sparse

from truecounts._stats import compute_pca, compute_top_eigenvalue, make_indicator_matrix
from truecounts._stats.pca import compute_noise_edge
from truecounts._utils import kernel, thread_map

from .likelihood import Likelihood, Parameters, compute_derivatives, make_row_blocks

_MAX_RANK = 24  # A rank of 40 increased the held-out information by less than 0.1%.
_MAX_AXES = 24  # Further differences between populations are modeled by their offsets.
_MIN_SIGNAL_TO_NOISE = 1.08  # The ratio of a significant singular value to the largest one of noise.
# These two limit the residuals, so that no single count creates a factor.
_WEIGHT_OFFSET = np.float32(0.05)
_MAX_RESIDUAL = np.float32(8)


@kernel
def _standardize_scores(
    scores: np.ndarray,
    weights: np.ndarray,
    mean_weights: np.ndarray,
    indices: np.ndarray,
    indptr: np.ndarray,
    residuals: np.ndarray,
) -> None:
    for gene in range(len(scores)):
        # The weight of a zero vanishes where dropout explains it, so zeros use the gene's mean weight.
        for cell in range(scores.shape[1]):
            residuals[gene, cell] = mean_weights[gene]
        for entry in range(np.uint32(indptr[gene]), np.uint32(indptr[gene + 1])):
            residuals[gene, np.uint32(indices[entry])] = weights[gene, np.uint32(indices[entry])]
        for cell in range(scores.shape[1]):
            residual = scores[gene, cell] / np.sqrt(residuals[gene, cell] + _WEIGHT_OFFSET)
            residuals[gene, cell] = min(max(residual, -_MAX_RESIDUAL), _MAX_RESIDUAL)


def compute_residuals(
    counts: sparse.csc_array, cells: Parameters, genes: Parameters, likelihood: Likelihood
) -> np.ndarray:
    """Return standardized, clipped and centered score residuals, with shape `(n_genes, n_cells)`."""
    n_cells, n_genes = counts.shape
    residuals = np.empty((n_genes, n_cells), np.float32)

    def process_block(block: slice) -> None:
        scores, weights = compute_derivatives(counts, block, genes, cells, likelihood)
        indptr = counts.indptr[block.start : block.stop + 1]
        _standardize_scores(scores, weights, weights.mean(axis=1), counts.indices, indptr, residuals[block])
        residuals[block] -= residuals[block].mean(axis=1, keepdims=True)

    thread_map(process_block, make_row_blocks(n_genes, n_cells))
    return residuals


def find_population_axes(residuals: np.ndarray, populations: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return the components of the populations' mean residuals that exceed those of permuted labels.

    Uninformative labels therefore get no axis, and hundreds of labels get at most `_MAX_AXES`.

    Parameters
    ----------
    residuals
        Shape `(n_genes, n_cells)`.
    populations
        Each cell's population. Every value from 0 to the maximum occurs.
    rng
        The generator for the permutation.

    Returns
    -------
    Coordinates of shape `(n_populations, n_axes)`, with a mean square of 1 over the cells.
    """
    n_cells = len(populations)
    population_sizes = np.bincount(populations)
    n_populations = len(population_sizes)
    if not 1 < n_populations < n_cells:
        return np.zeros((n_populations, 0), np.float32)
    indicator = make_indicator_matrix(populations)
    permuted_indicator = make_indicator_matrix(rng.permutation(populations))
    indicators = sparse.hstack([indicator, permuted_indicator]).toarray()
    sums, permuted_sums = np.split((residuals @ indicators).T, 2)
    sqrt_sizes = np.sqrt(population_sizes, dtype=np.float32)[:, None]

    # The null distribution uses the residuals within populations, summed over the permuted labels.
    null_sums = (permuted_sums - (permuted_indicator.T @ indicator) @ (sums / sqrt_sizes**2)) / sqrt_sizes
    noise_eigenvalue = compute_top_eigenvalue(null_sums, rng) * n_cells / (n_cells - n_populations)

    sums /= sqrt_sizes
    eigenvalues, eigenvectors = np.linalg.eigh(sums @ sums.T)
    threshold = _MIN_SIGNAL_TO_NOISE**2 * noise_eigenvalue + 1e-4 * eigenvalues[-1] + 1e-6
    significant = np.flatnonzero(eigenvalues > threshold)[::-1][:_MAX_AXES]
    return eigenvectors[:, significant] / sqrt_sizes * np.float32(np.sqrt(n_cells))


def find_factors(residuals: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return the principal components of `residuals` that exceed those of independent genes (parallel analysis).

    `residuals` has shape `(n_genes, n_cells)`. The result has shape `(n_cells, rank)` and columns of unit variance.
    """
    scores, eigenvalues, _ = compute_pca(residuals.T, _MAX_RANK, rng, n_iter=3)
    noise_eigenvalue = compute_noise_edge(np.vecdot(residuals, residuals) / len(scores), len(scores))
    is_significant = eigenvalues > _MIN_SIGNAL_TO_NOISE**2 * noise_eigenvalue + 1e-6
    return (scores[:, is_significant] * np.sqrt(len(scores) / eigenvalues[is_significant])).astype(np.float32)

"""A single copula factor for the rare genes, which reproduces each cell's library complexity.

Real cells of equal depth differ in how many rare genes they detect, far more than independent genes would. No pair of
these genes shows a correlation, but their number of detections in a cell measures the factor that they all share.
"""

import numpy as np
from scipy import sparse, special, stats

from truecounts._simulation.copula import CopulaComponent
from truecounts._stats import select_evenly_spaced
from truecounts._stats.fast_math import float32
from truecounts._stats.negative_binomial import compute_detection_probability

from .copula_fit import MIN_CELLS, MIN_JITTER, remove_error_variance
from .marginal_fit import Marginals

_N_REPRESENTATIVE_GENES = 200  # They stand for all rare genes in a cell's expected number of detections.
_N_NEWTON_STEPS = 3
_MIN_ZSCORE = 3.0  # The evidence required for variation beyond counting noise.


def fit_complexity_factor(
    group: int, counts: sparse.csr_array, marginals: Marginals, gene_indices: np.ndarray
) -> CopulaComponent | None:
    """Fit a factor with equal loadings on `gene_indices`, or return None if those genes are independent.

    Parameters
    ----------
    group
        The index of the group.
    counts, marginals
        The group's matrix of shape `(n_cells, n_genes)`, and the fit to it.
    gene_indices
        The genes that no other component covers.
    """
    detections = counts[:, gene_indices].count_nonzero(axis=1)
    n_cells = len(detections)
    if n_cells < MIN_CELLS or detections.mean() < 1:
        return None
    by_mean = gene_indices[np.argsort(marginals.intercepts[gene_indices], kind="stable")]
    genes = select_evenly_spaced(by_mean, _N_REPRESENTATIVE_GENES)
    probabilities = compute_detection_probability(marginals.predict_means(genes), marginals.dispersions[genes])
    shifts, zscore = remove_error_variance(*_estimate_probit_shifts(detections, probabilities))
    if zscore < _MIN_ZSCORE:
        return None
    # The genes' normal variables have the variance 1 + shifts.var(), until the loadings standardize them.
    loading = shifts.std() / np.sqrt(1 + shifts.var())
    return CopulaComponent(
        group=group,
        gene_indices=gene_indices,
        loadings=np.full((1, len(gene_indices)), loading, float32),
        template_factors=stats.zscore(shifts)[:, None].astype(float32),
        noise_scales=np.ones(n_cells, float32),
        jitter=MIN_JITTER,
    )


def _estimate_probit_shifts(detections: np.ndarray, probabilities: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the shift of each cell's normal variables that gives its number of `detections`, and its error variance.

    `probabilities` has shape `(n_cells, n_representative_genes)`, and contains the unshifted detection probabilities.
    """
    probits = special.ndtri(np.clip(probabilities, 1e-7, 1 - 1e-6))
    genes_per_column = detections.sum() / probabilities.sum()
    shifts = np.zeros(len(detections), probits.dtype)
    for _ in range(_N_NEWTON_STEPS):
        shifted = probits + shifts[:, None]
        expected = genes_per_column * special.ndtr(shifted).sum(axis=1) + 0.5
        log_derivatives = genes_per_column * np.exp(-(shifted**2) / 2).sum(axis=1) / np.sqrt(2 * np.pi) / expected
        shifts += np.clip(np.log((detections + 0.5) / expected) / log_derivatives, -0.5, 0.5)
    variances = genes_per_column * (probabilities * (1 - probabilities)).sum(axis=1) + 0.5
    derivatives = genes_per_column * np.exp(-(probits**2) / 2).sum(axis=1) / np.sqrt(2 * np.pi)
    return shifts.astype(float), variances / derivatives**2

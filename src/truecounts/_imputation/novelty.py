"""The detection of cells whose type a reference lacks, from the genes that distinguish the reference's types.

The residuals of all genes would mostly measure the batch effect. Nothing here is estimated from the other types in the
query, so a type is flagged alone as it is among others.
"""

import numpy as np
from scipy import sparse

from truecounts._stats import compute_pca, log_normalize, make_csr, sum_rows
from truecounts._stats.graph import find_nearest_neighbors

_N_POOLED_CELLS = 10
_POOLED_DEPTH = 20_000  # Up to three times as many shallow cells are pooled to reach it.
_N_COMPONENTS = 20
_N_MARKERS = 30  # Of each population.
_PSEUDOCOUNT = 3
_NOISE_INFLATION = 2  # The variance of a pooled count over Poisson's.
# Across donors and chemistries, 95% of the cells of known types have a higher correlation.
_MIN_CORRELATION = 0.78
_MIN_RESIDUAL = 0.35  # The RMS log residual beyond noise. A cell near the mean population has no contrast to correlate.
# A type that one gene dominates, such as a hormone, may differ from a known type in little else. A cell is novel
# if a gene's counts beyond this multiple of their fitted value are this fraction of all counts.
_EXCESS_FOLD_CHANGE = 5
_MAX_EXCESS_FRACTION = 0.06


def select_markers(profiles: np.ndarray, depth: float) -> np.ndarray:
    """Return the columns of `profiles` (populations by genes) that best distinguish the populations at this depth."""
    log_profiles = np.log(profiles + _PSEUDOCOUNT / (_N_POOLED_CELLS * depth))
    return np.unique(np.argsort(_compute_center(log_profiles) - log_profiles, axis=1)[:, :_N_MARKERS])


def _compute_center(log_profiles: np.ndarray) -> np.ndarray:
    """Return the mean of the populations, or zeros for a single one, whose markers are then its most abundant genes."""
    return log_profiles.mean(axis=0) * (len(log_profiles) > 1)


def compute_marker_contrasts(
    observed: np.ndarray, expected: np.ndarray, depths: np.ndarray, profiles: np.ndarray
) -> np.ndarray:
    """Return the log `observed` and `expected` totals minus those of the mean population at the same `depths`.

    The result has shape `(2, n_pools, n_markers)`, and is centered over the markers.
    """
    centers = [_compute_center(np.log(profiles * depth + _PSEUDOCOUNT)) for depth in depths]
    contrasts = np.array([np.log(totals + _PSEUDOCOUNT) for totals in (observed, expected)]) - np.array(centers)
    return contrasts - contrasts.mean(axis=2, keepdims=True)


class NeighborIndex:
    """The principal components of a sample of cells, in which any cell's nearest sampled cells are found."""

    def __init__(self, counts: sparse.csr_array, rng: np.random.Generator) -> None:
        self._median_depth = np.median(sum_rows(counts)) + 1e-9
        log_expression = self._normalize(counts)
        self._loadings = compute_pca(log_expression, _N_COMPONENTS, rng).loadings
        self._scores = log_expression @ self._loadings

    def _normalize(self, counts: sparse.csr_array) -> sparse.csr_array:
        return log_normalize(counts, np.maximum(sum_rows(counts), 1e-9) / self._median_depth)

    def find_neighbors(self, counts: sparse.csr_array, k: int) -> np.ndarray:
        """Return the indices of the `k` nearest sampled cells, or of all if there are fewer."""
        return find_nearest_neighbors(self._scores, self._normalize(counts) @ self._loadings, min(k, len(self._scores)))


def detect_novel_cells(
    counts: sparse.csr_array, expected: np.ndarray, profiles: np.ndarray, markers: np.ndarray, index: NeighborIndex
) -> np.ndarray:
    """Return whether each cell, pooled with its neighbors, departs from the reference on its markers.

    Parameters
    ----------
    counts, expected
        The counts of the cells of `index`, and their fitted values under the reference's model.
    profiles
        Each population's expected fractions of the same genes.
    markers
        The result of `select_markers`.
    index
        Finds the cells to pool.
    """
    n_pooled = np.clip(_POOLED_DEPTH / (np.median(sum_rows(counts)) + 1), _N_POOLED_CELLS, 3 * _N_POOLED_CELLS)
    neighbors = index.find_neighbors(counts, int(n_pooled))
    pooling = make_csr(
        np.ones(neighbors.size, np.float32),
        neighbors.ravel(),
        np.arange(len(neighbors) + 1) * neighbors.shape[1],
        (len(neighbors), len(neighbors)),
    )
    values = counts.toarray()
    observed = pooling @ values
    depths = observed.sum(axis=1)
    # Reads are converted to the number of molecules that would be as noisy, from the variance within the pools.
    local_means = observed * (values.sum(axis=1) / (depths + 1e-30))[:, None]
    fano_factors = np.square(values - local_means).sum(axis=0) / (local_means.sum(axis=0) + 1e-30)
    amplification = max(np.median(fano_factors) / _NOISE_INFLATION, 1)
    observed /= amplification
    depths /= amplification
    expected = pooling @ expected / amplification
    excess = observed - _EXCESS_FOLD_CHANGE * (expected + _PSEUDOCOUNT)
    is_dominated = excess.max(axis=1) > _MAX_EXCESS_FRACTION * depths

    observed = observed[:, markers]
    expected = expected[:, markers]
    observed_contrasts, expected_contrasts = compute_marker_contrasts(observed, expected, depths, profiles[:, markers])

    # The correlation is corrected for its attenuation by sampling noise, whose variance is from the delta method.
    variances = np.vecdot(observed_contrasts, observed_contrasts)
    noise_variances = _NOISE_INFLATION * (expected / (expected + _PSEUDOCOUNT) ** 2).sum(axis=1)
    norms = np.sqrt(np.maximum(variances - noise_variances, 0) * np.vecdot(expected_contrasts, expected_contrasts))
    is_uncorrelated = np.vecdot(observed_contrasts, expected_contrasts) < _MIN_CORRELATION * norms
    residual_variances = np.square(observed_contrasts - expected_contrasts).sum(axis=1) - noise_variances
    return (is_uncorrelated & (residual_variances > len(markers) * _MIN_RESIDUAL**2)) | is_dominated

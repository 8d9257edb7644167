"""Conversion of skewed test statistics to z-scores, and control of the false discovery rate over pairs of genes."""

import numpy as np
from scipy import special, stats

FDR_LEVEL = 0.05

# The tail opposite to the skew is assumed to be at most this much lighter than a normal tail.
_MAX_TAIL_SHRINKAGE = 0.15
_MIN_CANDIDATE_ZSCORE = 1.9  # A smaller |z| has a p-value above `FDR_LEVEL`, even before the adjustment.


def convert_to_zscores(statistics: np.ndarray, skewness: np.ndarray, kurtosis: np.ndarray) -> np.ndarray:
    """Return the normal deviates that have the same tail probabilities as the standardized `statistics`.

    Without this correction, two rare genes that are detected in the same cell by chance would be significant.

    For a statistic t, the saddlepoint series gives (t / z)² = 1 + skewness t / 3 + (kurtosis / 12 - 5 skewness² / 36)
    t² + ... The last term is modified to grow linearly in t, so that the far tail is exponential, as in Bernstein's
    inequality. It applies from t² = 3, where kurtosis begins to make a tail heavier.

    Parameters
    ----------
    statistics
        The test statistics, with mean 0 and variance 1 under the null hypothesis.
    skewness, kurtosis
        Their skewness and excess kurtosis under the null hypothesis, in arrays of the same shape.
    """
    skewness_term = np.maximum(skewness * statistics / 3, -_MAX_TAIL_SHRINKAGE)
    kurtosis_term = np.maximum(kurtosis / 12 - 5 / 36 * skewness**2, 0) * np.maximum(statistics**2 - 3, 0)
    return statistics / np.sqrt(skewness_term + np.sqrt(1 + 2 * kurtosis_term))


def find_significant_pairs(zscores: np.ndarray) -> np.ndarray:
    """Return a genes x genes mask of the pairs that the Benjamini-Hochberg procedure accepts at `FDR_LEVEL`.

    Only the candidates, whose unadjusted p-values can pass, are sorted. They have the same ranks as among all pairs,
    so scaling the level by their fraction of all pairs gives the same result.
    """
    magnitudes = np.abs(zscores[np.triu_indices(len(zscores), 1)])
    candidates = magnitudes[magnitudes > _MIN_CANDIDATE_ZSCORE].astype(float)
    if not len(candidates):
        return np.zeros(zscores.shape, bool)
    adjusted_pvalues = stats.false_discovery_control(2 * special.ndtr(-candidates))
    is_significant = adjusted_pvalues <= FDR_LEVEL * len(candidates) / len(magnitudes)
    return np.abs(zscores) >= candidates[is_significant].min(initial=np.inf)

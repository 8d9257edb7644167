import numpy as np
from scipy import stats

from truecounts._count_model.posterior import compute_outlier_probabilities


def test_outlier_probability_matches_mixture_with_log_uniform_rate():
    counts = np.array([3, 8, 20, 400])
    means = np.array([0.01, 0.5, 2, 30])
    outlier_density = 1e-3 * np.minimum(means, 1) / counts
    expected = outlier_density / (outlier_density + stats.nbinom.pmf(counts, 2, 2 / (2 + means)))
    np.testing.assert_allclose(compute_outlier_probabilities(counts, means, 0.5), expected, rtol=1e-9)

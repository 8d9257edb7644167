import numpy as np
import pytest
from scipy import special, stats

from truecounts._estimation.normal_scores import compute_normal_scores


@pytest.mark.parametrize(("mean", "counts"), [(0.3, [0, 1, 3]), (20, [3, 20, 70]), (3000, [1000, 3000, 6000])])
def test_normal_score_is_truncated_normal_mean(mean, counts):
    dispersion = 0.4
    counts = np.array([counts], np.float32)
    distribution = stats.nbinom(1 / dispersion, 1 / (1 + mean * dispersion))
    lower = special.ndtri(distribution.cdf(counts - 1))
    upper = special.ndtri(distribution.cdf(counts))
    actual = compute_normal_scores(counts, np.full_like(counts, mean), np.full(3, dispersion, np.float32))
    assert actual == pytest.approx(stats.truncnorm.mean(lower, upper), abs=2e-3)

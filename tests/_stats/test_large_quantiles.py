import numpy as np
import pytest
from scipy import special, stats

from truecounts._stats.large_quantiles import find_large_quantiles


@pytest.mark.parametrize(("min_mean", "max_mean"), [(30, 300), (300, 5000), (5000, 1e7)])
def test_large_quantiles_match_scipy_and_few_are_left_to_slower_methods(min_mean, max_mean):
    rng = np.random.default_rng(0)
    means = np.exp(rng.uniform(np.log(min_mean), np.log(max_mean), 20_000))
    dispersions = np.exp(rng.uniform(np.log(1e-6), np.log(64), len(means)))
    scores = rng.normal(0, 1.3, len(means))
    expected = stats.nbinom.ppf(special.ndtr(scores), 1 / dispersions, 1 / (1 + means * dispersions))
    actual = np.full(len(means), -1.0)
    find_large_quantiles(means, dispersions, scores, actual)

    is_resolved = actual >= 0
    assert is_resolved[expected > 50].mean() > 0.98
    errors = np.abs(actual - expected)[is_resolved]
    assert (errors <= 2e-4 * expected[is_resolved]).all()  # Counts below 5,000 are exact.


def test_entries_outside_the_table_are_unresolved():
    counts = np.full(4, -1.0)
    find_large_quantiles(np.full(4, 1e4), np.array([0.1, 0.1, 0.1, 70]), np.array([-6, 6, np.nan, 3]), counts)
    assert counts.tolist() == [-1] * 4

import numpy as np
import pytest
from scipy import sparse, stats

from truecounts._stats import compute_midranks


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize("container", [np.asarray, sparse.csr_array, sparse.csc_array])
def test_midranks_match_scipy_up_to_the_rank_of_zero(seed, container):
    rng = np.random.default_rng(seed)
    n_rows = rng.integers(1, 60)
    counts = rng.poisson([0, 0.3, 3, 50], (n_rows, 4))
    continuous = rng.lognormal(0, 10, (n_rows, 2)) * (rng.random((n_rows, 2)) < [0.5, 1])
    values = np.hstack([counts, continuous]).astype(np.float32)
    zero_ranks = ((values == 0).sum(axis=0) + 1) / 2
    expected = stats.rankdata(values, axis=0) - zero_ranks
    np.testing.assert_array_equal(compute_midranks(container(values)).toarray(), expected)

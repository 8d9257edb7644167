import numpy as np
import pytest
from scipy import optimize, sparse, stats

from truecounts._estimation.marginal_fit import fit_marginals


@pytest.mark.parametrize(("mean", "dispersion"), [(0.5, 2), (20, 0.2), (1e5, 0.006)])
def test_dispersions_match_maximum_likelihood(mean, dispersion):
    rng = np.random.default_rng(0)
    depth = rng.lognormal(0, 0.5, 300)
    means = np.outer(depth, np.full(40, mean))
    counts = rng.poisson(means * rng.gamma(1 / dispersion, dispersion, means.shape))

    def compute_loss(log_size):
        size = np.exp(log_size)
        return -stats.nbinom.logpmf(counts, size, size / (size + means)).sum()

    expected = np.exp(-optimize.minimize_scalar(compute_loss, bounds=(-3, 8)).x)
    (marginals,) = fit_marginals([sparse.csr_array(counts, dtype=np.float32)], [np.log(depth)])
    # The tolerance is half a step of the dispersion grid.
    assert np.log(marginals.dispersions).mean() == pytest.approx(np.log(expected), abs=0.26)

import numpy as np
import pytest
from scipy import stats
from scipy.spatial.distance import pdist, squareform
from sklearn.exceptions import ConvergenceWarning

from truecounts._pblr import nmf

GROUP_INDICATORS = np.eye(3)[np.repeat([0, 1, 2], [15, 10, 5])]


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def affinity(rng):
    """Return a 30 x 30 affinity matrix of rank 3."""
    true_factors = GROUP_INDICATORS * 0.7 + 0.2 * rng.random((30, 3))
    return (true_factors @ true_factors.T).astype(np.float32)


def test_affinities_match_scipy(rng):
    values = rng.poisson(1, (12, 40)).astype(np.float32)
    ranks = stats.rankdata(values, axis=1)
    distances = [pdist(values, "correlation"), pdist(ranks, "correlation"), pdist(values, "cosine")]
    for affinity, distance in zip(nmf.iter_affinities(values), distances, strict=True):
        np.testing.assert_allclose(affinity, np.exp(-squareform(distance) / distance.max()), atol=1e-5)


def test_symmetric_nmf_reconstructs_a_low_rank_affinity(affinity, rng):
    initial_factors = rng.random((4, 3, 30), np.float32)
    factors, converged = nmf.fit_symmetric_nmf(affinity, initial_factors)
    assert converged.all()
    assert factors.min() >= 0
    np.testing.assert_allclose(factors.mT @ factors, [affinity] * 4, atol=0.02)
    # The starts in one batch are independent.
    np.testing.assert_allclose(nmf.fit_symmetric_nmf(affinity, initial_factors[2:3]).factors[0], factors[2], atol=1e-3)


def test_symmetric_nmf_warns_if_it_does_not_converge(affinity, rng, monkeypatch):
    monkeypatch.setattr(nmf, "_SYMMETRIC_MAX_ITERATIONS", 2)
    with pytest.warns(ConvergenceWarning, match="20 of 20 runs"):
        nmf.run_symmetric_nmf(affinity, 3, rng)


def test_incomplete_nmf_ignores_the_zeros(rng):
    truth = ((GROUP_INDICATORS + 0.1) @ rng.uniform(0.2, 2, (3, 60))).astype(np.float32)
    weights = (rng.random(truth.shape) > 0.25).astype(np.float32)
    cell_factors = rng.random((3, 30), np.float32)
    gene_factors = rng.random((3, 60), np.float32)
    nmf.fit_incomplete_nmf(truth * weights, weights, cell_factors, gene_factors)
    relative_errors = np.abs(cell_factors.T @ gene_factors / truth - 1)
    assert np.median(relative_errors[weights == 0]) < 0.02

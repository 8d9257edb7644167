from functools import partial

import numpy as np
import pytest
from scipy import optimize, stats
from sklearn.exceptions import ConvergenceWarning

from truecounts._pblr.boundaries import BOUNDARIES, compute_gene_bounds, fit_decay


def build_block(*genes):
    """Return 100 cells x genes, from each gene's number of zeros and the value of its other entries."""
    return np.array([[0] * n_zeros + [value] * (100 - n_zeros) for n_zeros, value in genes], np.float32).T


@pytest.mark.parametrize(
    ("n_zeros", "sophisticated", "simple"), [(90, 1, 1), (80, 1, 1), (79, 1.5, 9), (60, 1.5, 9), (40, 7, 9), (39, 9, 9)]
)
def test_piecewise_bounds_match_known_values(n_zeros, sophisticated, simple):
    # The last gene's zero fraction is outside the window of the others.
    block = build_block(*[(n_zeros, value) for value in (1, 2, 4, 5, 9)], (n_zeros + 6, 20))
    assert compute_gene_bounds(block, "sophisticated").bound.tolist() == [sophisticated] * 5 + [20]
    assert compute_gene_bounds(block, "simple").bound.tolist() == [simple] * 5 + [20]


@pytest.mark.parametrize("boundary", BOUNDARIES)
def test_isolated_undetected_and_fully_detected_genes_are_bounded_by_their_means(boundary):
    zero_fractions, means, bounds = compute_gene_bounds(build_block((0, 7), (100, 0), (3, 2)), boundary)
    assert zero_fractions.tolist() == [0, 1, 0.03]
    np.testing.assert_allclose([means, bounds], [[7, 0, 2]] * 2)


def test_exponential_bound_matches_curve_fit():
    rng = np.random.default_rng(0)
    means = rng.uniform(0.3, 1.5, 40).astype(np.float32)
    n_zeros = np.clip(rng.binomial(100, np.exp(-1.2 * means**2)), 1, 99)
    (rate,), covariance = optimize.curve_fit(lambda mean, rate: np.exp(-rate * mean**2), means, n_zeros / 100)
    lower_limit = rate - stats.t.ppf(0.95, 39) * covariance[0, 0] ** 0.5
    bounds = compute_gene_bounds(build_block(*zip(n_zeros, means, strict=True)), "exponential").bound
    np.testing.assert_allclose(bounds, np.sqrt(-np.log(n_zeros / 100) / lower_limit), rtol=1e-4)


def test_exponential_bound_is_infinite_if_the_rate_is_not_significant():
    assert np.isinf(compute_gene_bounds(build_block((10, 1), (90, 1)), "exponential").bound).all()


def test_fit_decay_warns_if_it_does_not_converge(monkeypatch):
    monkeypatch.setattr(optimize, "least_squares", partial(optimize.least_squares, max_nfev=1))
    with pytest.warns(ConvergenceWarning, match="`boundary`"):
        fit_decay(np.array([0.1, 0.5, 0.9]), np.array([2.0, 0.5, 1.0]))

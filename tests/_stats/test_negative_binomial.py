import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import special, stats

from truecounts._stats.negative_binomial import compute_detection_probability, compute_quantiles

SCORES = np.sort(np.r_[np.random.default_rng(0).normal(size=1500), np.linspace(-7.5, 7.5, 301)]).astype(np.float32)


def compute_counts(mean, dispersion, scores=SCORES):
    return compute_quantiles(np.full_like(scores, mean), np.full_like(scores, dispersion), scores).astype(float)


def make_scipy_distribution(mean, dispersion):
    return stats.nbinom(1 / dispersion, 1 / (1 + mean * dispersion)) if dispersion else stats.poisson(mean)


@pytest.mark.parametrize("dispersion", [0, 1e-4, 0.02, 1, 50])
@pytest.mark.parametrize("mean", [1e-3, 0.1, 3, 60, 700, 5000, 1e6])
def test_quantiles_bracket_their_probability_in_both_tails(mean, dispersion):
    counts = compute_counts(mean, dispersion)
    distribution = make_scipy_distribution(mean, dispersion)
    tail_probabilities = special.ndtr(-np.abs(SCORES.astype(float)))
    float32_error = np.floor(counts * 1.2e-7)
    upper_counts = counts + float32_error
    lower_counts = counts - float32_error - 1
    lower_bounds = np.where(SCORES > 0, distribution.sf(upper_counts), distribution.cdf(lower_counts))
    upper_bounds = np.where(SCORES > 0, distribution.sf(lower_counts), distribution.cdf(upper_counts))
    assert (lower_bounds <= tail_probabilities * 1.002).all()
    assert (upper_bounds >= tail_probabilities * 0.998).all()


@pytest.mark.parametrize("mean", [1e8, 1e9, 1e14])
def test_quantiles_of_large_means_match_gamma_limit(mean):
    scores = np.linspace(-5, 5, 11, dtype=np.float32)
    expected = stats.gamma.ppf(special.ndtr(scores.astype(float)), 100) * mean / 100
    assert compute_counts(mean, 0.01, scores) == pytest.approx(expected, rel=1e-4)


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.floats(-20, 13), st.floats(-12, 4))
def test_quantiles_are_integers_and_monotonic_in_score(log_mean, log_dispersion):
    counts = compute_counts(10**log_mean, 10**log_dispersion, SCORES[::20].copy())
    assert np.isfinite(counts).all()
    assert (counts == np.rint(counts)).all()
    assert (np.diff(counts, prepend=0) >= 0).all()


@pytest.mark.parametrize("dispersion", [0, 0.3])
def test_detection_probability_matches_scipy(dispersion):
    means = np.array([1e-6, 0.5, 30])
    expected = make_scipy_distribution(means, dispersion).sf(0)
    assert compute_detection_probability(means, np.full(3, dispersion)) == pytest.approx(expected, rel=1e-6)

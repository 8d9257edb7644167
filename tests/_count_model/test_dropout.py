"""Tests of the estimation of dropout parameters, by coordinate ascent and by profile likelihood."""

import numpy as np
import pytest
from scipy import integrate, optimize, sparse, special, stats

from truecounts._count_model.dropout import _DropoutObjective, sample_entries, update_dropout_parameters
from truecounts._count_model.dropout_test import _ProfileLikelihood
from truecounts._count_model.tables import DISPERSIONS, MEAN_MECHANISM, RATE_MECHANISM

DISPERSION_INDEX = 7
INTERCEPT = 1.5
SLOPE = -0.7


def simulate_dropout(means, mechanism):
    rng = np.random.default_rng(1)
    dispersion = DISPERSIONS[DISPERSION_INDEX]
    rates = means * rng.gamma(1 / dispersion, dispersion, means.shape)
    logits = INTERCEPT + SLOPE * np.log(means if mechanism == MEAN_MECHANISM else rates)
    is_dropped = rng.random(means.shape) < special.expit(logits)
    return rng.poisson(rates) * ~is_dropped


@pytest.mark.parametrize("mechanism", [RATE_MECHANISM, MEAN_MECHANISM])
def test_dropout_parameters_are_recovered(make_parameters, mechanism):
    cells, genes, means = make_parameters(400, np.linspace(-1, 4, 100), DISPERSION_INDEX)
    counts = sparse.csr_array(simulate_dropout(means, mechanism), dtype=np.float32)
    entries = sample_entries(counts, np.zeros(len(means), int), np.random.default_rng(0))
    initial = np.array([[0.0, -1, mechanism]])
    actual = update_dropout_parameters(entries, cells, genes, initial)
    np.testing.assert_allclose(actual, [[INTERCEPT, SLOPE, mechanism]], atol=0.08)

    objective = _DropoutObjective(entries, cells, genes, initial)
    coefficients = np.array([0.3, -1.2])
    numerical_gradient = optimize.approx_fprime(coefficients, lambda x: objective.compute_loss(x)[0], 1e-3)
    np.testing.assert_allclose(objective.compute_loss(coefficients)[1], numerical_gradient, atol=1e-3)


@pytest.mark.parametrize("mechanism", [RATE_MECHANISM, MEAN_MECHANISM])
def test_profile_likelihood_recovers_dropout_from_biased_means(make_parameters, mechanism):
    _, _, means = make_parameters(400, np.linspace(0, 4, 100), DISPERSION_INDEX)
    counts = simulate_dropout(means, mechanism).astype(float)
    profile = _ProfileLikelihood(counts, np.log(means) - 0.3, depends_on_mean=mechanism == MEAN_MECHANISM)
    _, coefficients = profile.maximize(np.full(100, 0.4), np.array([0.8, -0.5]))
    np.testing.assert_allclose(coefficients, [INTERCEPT, SLOPE], atol=0.1)


@pytest.mark.parametrize("count", [0, 1, 6])
def test_exact_likelihood_matches_quadrature(count):
    def compute_density(rate):
        dropout = special.expit(0.5 - np.log(rate))
        count_probability = dropout * (count == 0) + (1 - dropout) * stats.poisson.pmf(count, rate)
        return stats.gamma.pdf(rate, 2, scale=1.5) * count_probability

    profile = _ProfileLikelihood(np.array([[count]]), np.log([[3.0]]), depends_on_mean=False)
    actual = profile._compute_log_likelihoods(profile._compute_count_terms(np.log([[1], [0.5]])), np.array([0.5, -1]))[
        0, 0
    ]
    expected = np.log(integrate.quad(compute_density, 0, 90)[0])
    assert actual - special.gammaln(count + 1) == pytest.approx(expected, abs=1e-3)

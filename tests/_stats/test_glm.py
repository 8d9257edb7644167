import numpy as np
import pytest
import statsmodels.api as sm
from scipy import stats
from sklearn.exceptions import ConvergenceWarning

from truecounts._stats import glm
from truecounts._stats.glm import DesignMatrix, Regression

DISPERSION = 0.2


def make_problem(n_blocks, mean):
    """Return a regression with two columns, its offsets, and its dense design matrix."""
    rng = np.random.default_rng(0)
    blocks = np.arange(48) % n_blocks
    columns = rng.normal(size=(48, 2))
    offsets = np.log(mean) + rng.normal(0, 0.5, (48, 1)) + np.zeros(4)
    means = np.exp(offsets + columns @ rng.normal(0, 0.4, (2, 4)))
    counts = rng.poisson(means * rng.gamma(1 / DISPERSION, DISPERSION, means.shape)).astype(np.float32)
    return (
        Regression(counts, DesignMatrix(blocks, columns)),
        offsets,
        np.column_stack([np.eye(n_blocks)[blocks], columns]),
    )


def fit_statsmodels(counts, matrix, offsets, dispersion=DISPERSION):
    family = sm.families.NegativeBinomial(alpha=dispersion)
    return sm.GLM(counts.astype(float), matrix, family, offset=offsets).fit(tol=1e-10)


@pytest.mark.parametrize(("n_blocks", "mean"), [(1, 1), (3, 1e7), (16, 20)])
def test_fit_and_profile_bounds_match_statsmodels(n_blocks, mean):
    regression, offsets, matrix = make_problem(n_blocks, mean)
    dispersions = np.full(4, DISPERSION)
    fit = regression.fit(offsets, dispersions)
    for feature, counts in enumerate(regression.counts.T):
        expected = fit_statsmodels(counts, matrix, offsets[:, feature])
        information = -expected.model.hessian(expected.params, observed=True)
        assert fit.effects[feature] == pytest.approx(expected.params[-1], abs=2e-3)
        assert fit.deviances[feature] == pytest.approx(expected.deviance, abs=5e-3)
        assert fit.standard_errors[feature] == pytest.approx(np.linalg.inv(information)[-1, -1] ** 0.5, rel=0.02)
        for root in -2, 3:
            bound = regression.find_profile_bounds(fit, dispersions, np.full(4, root))[feature]
            constrained = fit_statsmodels(counts, matrix[:, :-1], offsets[:, feature] + bound * matrix[:, -1])
            assert np.sqrt(constrained.deviance - expected.deviance) == pytest.approx(abs(root), rel=0.01)
            assert np.sign(bound - fit.effects[feature]) == np.sign(root)


def test_adjusted_likelihood_matches_scipy_up_to_a_constant():
    regression, offsets, matrix = make_problem(3, 20)
    counts = regression.counts[:, 0]
    differences = []
    for dispersion in 0.001, 0.1, 3:
        result = fit_statsmodels(counts, matrix, offsets[:, 0], dispersion)
        expected = stats.nbinom.logpmf(counts, 1 / dispersion, 1 / (1 + dispersion * result.mu)).sum()
        expected -= np.linalg.slogdet(-result.model.hessian(result.params, observed=True))[1] / 2
        actual = regression.compute_adjusted_likelihoods(regression.fit(offsets, dispersion), dispersion)[0]
        differences.append(actual - expected)
    assert np.ptp(differences) < 0.006 * len(counts)


def test_unconverged_fit_warns(monkeypatch):
    monkeypatch.setattr(glm, "_MAX_ITERATIONS", 1)
    regression, offsets, _ = make_problem(3, 20)
    with pytest.warns(ConvergenceWarning, match="of 4 features did not converge in 1 iterations"):
        regression.fit(offsets + 2, DISPERSION)

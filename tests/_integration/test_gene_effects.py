import numpy as np
from sklearn.linear_model import PoissonRegressor

from truecounts._integration import estimate_log_effects, fit_additive_effects


def test_proportional_fitting_matches_poisson_regression():
    rng = np.random.default_rng(0)
    exposures = rng.uniform(1e4, 1e5, (4, 3))
    totals = rng.poisson(exposures * rng.uniform(0.5, 2, (4, 3)))
    rates, effects = fit_additive_effects(
        totals.sum(axis=1)[:, None] * 1.0, totals.sum(axis=0)[:, None] * 1.0, exposures
    )
    design = np.hstack([np.repeat(np.eye(4), 3, axis=0), np.tile(np.eye(3), (4, 1))])
    regression = PoissonRegressor(alpha=0, tol=1e-8).fit(design, (totals / exposures).ravel(), exposures.ravel())
    np.testing.assert_allclose((rates @ effects.T).ravel(), regression.predict(design), rtol=1e-3)


def test_batch_without_shared_stratum_has_no_effect():
    _, effects = fit_additive_effects(np.array([[10.0], [900.0]]), np.array([[10.0], [900.0]]), np.eye(2))
    np.testing.assert_allclose(effects, 1)


def test_absent_type_has_no_weight_and_abundant_type_does_not_dominate():
    expected = np.array([[1e6], [1e3], [1e3], [0]])
    log_effect = estimate_log_effects(expected * np.exp([[1], [0], [0], [5]]), expected)[0]
    assert 0.28 < log_effect < 0.34

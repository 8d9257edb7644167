import numpy as np
import pytest

from truecounts._count_model.newton import Derivatives, Regressors, run_newton_step

NO_VARIANCES = np.zeros(0, np.float32)


@pytest.mark.parametrize("n_observations", [80, 5000])
def test_steps_converge_to_weighted_ridge_solution_with_exact_and_sampled_hessians(n_observations):
    rng = np.random.default_rng(0)
    design = np.column_stack([np.ones(n_observations), rng.normal(1, 1, (n_observations, 4))]).astype(np.float32)
    targets = rng.normal(size=(3, n_observations)).astype(np.float32)
    weights = rng.gamma(2, size=targets.shape).astype(np.float32)
    prior_precisions = np.array([1e-3, 2, 5, 1, 9], np.float32)
    regressors = Regressors.from_design(design, NO_VARIANCES, np.ones(n_observations, np.float32), 0)
    coefficients = np.zeros((3, 5), np.float32)
    for _ in range(15):
        derivatives = Derivatives.from_entries(regressors, weights * (targets - coefficients @ design.T), weights)
        coefficients = run_newton_step(regressors, derivatives, coefficients, prior_precisions).coefficients
    for actual, target, weight in zip(coefficients, targets, weights, strict=True):
        hessian = design.T * weight @ design + np.diag(prior_precisions)
        np.testing.assert_allclose(actual, np.linalg.solve(hessian, design.T @ (weight * target)), atol=1e-4)


def test_sample_includes_rare_population_and_grows_to_all_observations():
    design = np.column_stack([np.ones(10_000), np.arange(10_000) < 20]).astype(np.float32)
    depth = np.random.default_rng(0).lognormal(0, 0.5, 10_000).astype(np.float32)
    regressors = Regressors.from_design(design, NO_VARIANCES, depth, 0)
    assert len(regressors.sample) == 512
    assert np.isin(np.arange(20), regressors.sample).all()
    assert regressors.inverse_probabilities @ depth[regressors.sample] == pytest.approx(depth.sum(), rel=0.01)
    assert len(Regressors.from_design(design, NO_VARIANCES, depth, 10).sample) == 10_000

import numpy as np
import pytest

from truecounts._estimation.sample_design import Projection


def test_projection_matches_least_squares_and_preserves_the_residual_variance():
    rng = np.random.default_rng(0)
    conditions = np.arange(12) % 2
    columns = rng.normal(size=(12, 3)) + conditions[:, None]
    weights = rng.uniform(0.5, 1, 12)
    values = rng.normal(size=(12, 20_000)) + columns @ rng.normal(size=(3, 20_000))
    design = np.column_stack([conditions == 0, conditions == 1, columns])
    roots = np.sqrt(weights)[:, None]
    expected = np.linalg.lstsq(design * roots, values * roots)[0]
    assert np.abs(Projection.fit(conditions, columns, weights).coefficient_map @ values - expected).mean() < 0.01

    projection = Projection.fit(conditions, columns, np.ones(12))
    residuals = projection.remove_columns(values - (projection.condition_map @ values)[conditions])
    assert residuals.var(axis=1) == pytest.approx(np.full(12, 5 / 6), rel=0.05)

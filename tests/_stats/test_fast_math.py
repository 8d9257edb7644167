import numba
import numpy as np
import pytest
from scipy import special, stats

from truecounts._stats import fast_math


@pytest.mark.parametrize(
    ("function", "reference", "inputs", "tolerance"),
    [
        (fast_math.exp, np.exp, np.linspace(-79, 79, 5001), {"rel": 3e-7}),
        (fast_math.log, np.log, np.geomspace(1e-30, 1e30, 5001), {"rel": 3e-7, "abs": 1e-7}),
        (fast_math.log1p_ratio, lambda x: np.log1p(x) / x, np.geomspace(1e-30, 1e20, 5001), {"rel": 5e-7}),
        (fast_math.normal_cdf, special.ndtr, np.linspace(-8, 8, 5001), {"abs": 4e-7}),
    ],
)
def test_float32_functions_match_float64_references(function, reference, inputs, tolerance):
    inputs = inputs.astype(np.float32)
    assert numba.vectorize(lambda x: function(x))(inputs) == pytest.approx(reference(inputs.astype(float)), **tolerance)


def test_draws_are_normal_and_independent():
    scores = fast_math.draw_normals(fast_math.draw_keys(np.random.default_rng(0), 2000), 2000).astype(float)
    edges = np.r_[-np.inf, np.linspace(-4.5, 4.5, 37), np.inf]
    expected = np.diff(special.ndtr(edges)) * scores.size
    assert stats.chisquare(np.histogram(scores, edges)[0], expected).pvalue > 0.001
    for values in (scores, scores**2 - 1):
        for lagged_products in (values[1:] * values[:-1], values[:, 1:] * values[:, :-1]):
            assert abs(lagged_products.mean() / values.var()) < 4 / 2000

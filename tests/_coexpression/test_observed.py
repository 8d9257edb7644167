"""Tests of the estimators of observed values, in `observed.py` and `ranks.py`, against independent implementations."""

from itertools import combinations

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from scipy import stats
from scipy.spatial.distance import pdist, squareform
from synthetic_coexpression import run_estimator, simulate_independent_counts

SCIPY_FUNCTIONS = {"pearson": stats.pearsonr, "spearman": stats.spearmanr, "kendall": stats.kendalltau}


@pytest.mark.parametrize("method", SCIPY_FUNCTIONS)
@settings(derandomize=True, deadline=None, max_examples=30)
@given(
    values=arrays(float, st.tuples(st.integers(3, 25), st.just(4)), elements=st.integers(0, 12), fill=st.just(0)),
    shift=st.sampled_from([0, 3, -2.5]),
)
def test_estimates_match_scipy(method, values, shift):
    result = run_estimator(method, values + shift)
    np.testing.assert_array_equal(result.is_variable, np.ptp(values, axis=0) > 0)
    for first, second in combinations(np.flatnonzero(result.is_variable), 2):
        expected = SCIPY_FUNCTIONS[method](values[:, first], values[:, second]).statistic
        assert result.estimates[first, second] == pytest.approx(expected, abs=1e-5)
    assert np.isfinite(result.zscores).all()


def test_pearson_matches_numpy_across_tiles_and_batches():
    values = np.random.default_rng(0).poisson(0.5, (9000, 600)).astype(np.float32)
    result = run_estimator("pearson", values)
    np.testing.assert_allclose(result.estimates, np.corrcoef(values.T), atol=2e-5)
    np.testing.assert_array_equal(result.zscores, result.zscores.T)


def test_cosine_matches_scipy():
    values = simulate_independent_counts(50, 6).astype(float)
    expected = 1 - squareform(pdist(values.T, "cosine"))
    np.testing.assert_allclose(run_estimator("cosine", values).estimates, expected, atol=1e-6)


def test_cells_are_compared_only_within_groups():
    groups = np.repeat([0, 1, -1], [30, 20, 10])
    values = simulate_independent_counts(60, 2, log_mean=1) + 5.0 * groups[:, None] ** 2
    blocks = [values[groups == group] for group in (0, 1)]
    centered = np.vstack([block - block.mean(axis=0) for block in blocks])
    quantiles = np.vstack([stats.rankdata(block, axis=0) / (len(block) + 1) for block in blocks])
    concordances = np.zeros((2, 2))
    for block in blocks:
        signs = np.sign(block[:, None] - block).reshape(-1, 2)
        concordances += signs.T @ signs / len(block)
    expected_by_method = {
        "pearson": np.corrcoef(centered.T)[0, 1],
        "spearman": np.corrcoef(quantiles.T)[0, 1],
        "kendall": concordances[0, 1] / np.sqrt(concordances.diagonal().prod()),
    }
    for method, expected in expected_by_method.items():
        assert run_estimator(method, values, groups).estimates[0, 1] == pytest.approx(expected, abs=1e-5)


def test_kendall_pvalue_matches_scipy_without_skew():
    rng = np.random.default_rng(0)
    values = np.column_stack([rng.permutation(np.arange(600) % n_distinct) for n_distinct in (3, 10)]).astype(float)
    pvalue = 2 * stats.norm.sf(abs(run_estimator("kendall", values).zscores[0, 1]))
    assert pvalue == pytest.approx(stats.kendalltau(*values.T).pvalue, rel=1e-3)

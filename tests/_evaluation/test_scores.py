import numpy as np
import pytest
from scipy import sparse, stats

from truecounts._evaluation.scores import (
    calibrate_predictions,
    compute_fold_change_errors,
    compute_jackknife_pseudovalues,
    compute_log_errors,
    compute_log_expression,
    score_false_markers,
    score_false_pairs,
)


def test_log_errors_match_known_values():
    training = sparse.csr_array([[0, 0, 1], [0, 1, 1]])
    target = np.expm1([[1.0, 0, 1], [3, 1, 1]])
    imputed = np.expm1([[0.0, 2, 1], [0, 1, 0]])
    errors = compute_log_errors(imputed, training, target)
    assert errors.at_zeros.mean() == pytest.approx((1 + 4 + 9) / 3)
    assert errors.overall.mean() == pytest.approx((1 + 4 + 9 + 1) / 6)
    detected_errors = compute_log_errors(imputed, training, target, only_detected=True)
    assert detected_errors.at_zeros.mean() == pytest.approx((1 + 9) / 2)


def test_false_pairs_is_the_fraction_of_correlated_pairs():
    log_expression = np.random.default_rng(0).normal(size=(2000, 5))
    log_expression[:, 1] = log_expression[:, 0]
    log_expression[:, 2] = -log_expression[:, 0]
    log_expression[:, 4] = 7
    assert score_false_pairs(log_expression).mean() == pytest.approx(3 / 10)


def test_rounding_error_creates_no_false_pairs():
    size_factors = np.random.default_rng(0).lognormal(size=500).astype(np.float32)
    counts = np.outer(size_factors, np.full(10, 0.3, np.float32))
    assert score_false_pairs(compute_log_expression(counts, size_factors)).mean() == 0


def test_false_markers_match_scipy():
    rng = np.random.default_rng(0)
    groups = np.arange(300) % 3
    log_expression = np.log1p(rng.poisson(np.exp(rng.normal(0, 0.25, (3, 80)))[groups]))
    expected = np.zeros(80, bool)
    for group in range(3):
        group_values = log_expression[groups == group]
        rest_values = log_expression[groups != group]
        pvalues = stats.mannwhitneyu(group_values, rest_values, use_continuity=False).pvalue
        is_upregulated = np.expm1(group_values.mean(axis=0)) > 2**0.25 * np.expm1(rest_values.mean(axis=0))
        expected |= is_upregulated & (stats.false_discovery_control(pvalues) < 0.05)
    assert 0.1 < expected.mean() < 0.9
    np.testing.assert_array_equal(score_false_markers(log_expression, groups), expected)


def test_depth_stratification_removes_markers_caused_by_depth():
    rng = np.random.default_rng(0)
    groups = np.arange(2000) % 2
    size_factors = rng.lognormal(groups, 0.5)
    log_expression = compute_log_expression(rng.poisson(0.2 * size_factors[:, None], (2000, 100)), size_factors)
    assert score_false_markers(log_expression, groups).mean() > 0.2
    assert score_false_markers(log_expression, groups, size_factors).mean() < 0.02
    assert score_false_markers(log_expression + 0.2 * groups[:, None], groups, size_factors).mean() == 1


@pytest.mark.parametrize("retained_fraction", [0, 0.5, 1])
def test_fold_change_error_is_the_lost_fraction(retained_fraction):
    expected = np.random.default_rng(0).normal(size=(3, 100))
    errors = compute_fold_change_errors(retained_fraction * expected, expected)
    assert errors.mean() == pytest.approx(1 - retained_fraction)


def test_jackknife_pseudovalues_of_a_mean_are_the_values():
    values = np.random.default_rng(0).normal(size=20)
    np.testing.assert_allclose(np.sort(compute_jackknife_pseudovalues(np.mean, values)), np.sort(values))


def test_calibration_finds_the_expected_log_count_at_any_scale_of_the_predictions():
    rng = np.random.default_rng(0)
    means = rng.uniform(0.1, 3, 200_000)
    counts = rng.poisson(means)
    support = np.arange(30)
    expected = stats.poisson.pmf(support, means[:100, None]) @ np.log1p(support)
    for predictions in means, 0.1 * means, means**2:
        np.testing.assert_allclose(np.log1p(calibrate_predictions(predictions, counts)[:100]), expected, atol=0.05)

import numpy as np
import pytest
from scipy import stats
from sklearn.metrics import roc_auc_score

from truecounts._evaluation.downstream import compute_diffusion_pseudotime, compute_marker_percentiles


def test_mean_marker_percentile_is_the_auroc():
    groups = np.arange(60) % 2
    marker_groups = np.where(np.arange(50) < 10, 1, -1)
    log_expression = np.random.default_rng(0).normal(size=(60, 50)) + 0.3 * (groups[:, None] == marker_groups)
    t_statistics = stats.ttest_ind(log_expression[groups == 1], log_expression[groups == 0]).statistic
    expected = roc_auc_score(marker_groups == 1, t_statistics)
    assert compute_marker_percentiles(log_expression, groups, marker_groups).mean() == pytest.approx(expected)


def test_diffusion_pseudotime_orders_a_curved_trajectory():
    rng = np.random.default_rng(0)
    times = np.linspace(0, 5, 300)
    arc = np.column_stack([np.cos(times), np.sin(times)])
    log_expression = arc @ rng.normal(size=(2, 30)) + rng.normal(0, 0.1, (300, 30))
    pseudotime = compute_diffusion_pseudotime(log_expression, is_root=times < 0.05)
    assert stats.kendalltau(pseudotime, times).statistic > 0.9

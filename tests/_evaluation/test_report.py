import numpy as np
from scipy import stats

from truecounts._evaluation.report import MethodRun, build_table


def test_a_change_must_be_significant_and_exceed_the_minimum():
    baseline = np.random.default_rng(0).gamma(5, 1, 200)
    errors = {
        "none": baseline,
        "negligible": 0.999 * baseline,
        "noisy": 0.95 * baseline + np.tile([5, -5], 100),
        "significant": 0.95 * baseline,
    }
    runs = {method: MethodRun({"error_at_zeros": values}, {}, seconds=0) for method, values in errors.items()}
    table = build_table(runs, trivial_scores=[], evidence_label="truth")
    assert table["verdict"].tolist() == ["baseline", "no effect", "no effect", "helps"]
    assert "removes 5% of the error" in table["reason"].iloc[-1]
    expected_interval = stats.ttest_rel(errors["noisy"], baseline).confidence_interval()
    np.testing.assert_allclose(table.loc[2, ["change_low", "change_high"]].to_numpy(float), expected_interval)

import anndata as ad
import numpy as np
import pandas as pd
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import truecounts as tc


def build_adata(predicted, true_time):
    return ad.AnnData(obs={"dpt_pseudotime": predicted, "pseudotime": true_time})


def test_pos_and_kendall_tau_match_known_values():
    # Five pairs differ in true time: three are concordant, one is discordant, and one is tied in pseudotime.
    adata = build_adata([1, 3, 2, 3], true_time=[0, 0, 1, 2])
    assert tc.metrics.pos(adata) == pytest.approx(2 / 5)
    adata.obs["dpt_pseudotime"] = [1, 3, 2, 4]
    assert tc.metrics.pos(adata) == pytest.approx(3 / 5)
    assert tc.metrics.kendall_tau(adata) == pytest.approx(3 / np.sqrt(5 * 6))


@settings(derandomize=True, deadline=None, max_examples=50, database=None)
@given(st.lists(st.tuples(st.integers(0, 5), st.integers(0, 3)), min_size=2, max_size=20))
def test_pos_matches_a_count_of_all_pairs(values):
    predicted, true_time = np.array(values).T
    assume(np.ptp(true_time))
    true_signs = np.sign(np.subtract.outer(true_time, true_time))
    predicted_signs = np.sign(np.subtract.outer(predicted, predicted))
    expected = (true_signs * predicted_signs).sum() / np.abs(true_signs).sum()
    assert tc.metrics.pos(build_adata(predicted, true_time)) == pytest.approx(expected)


def test_true_times_must_be_numeric_or_ordered():
    stages = ["2h", "10h", "24h"]
    adata = build_adata([0, 1, 2], true_time=stages)
    adata.obs["ordered"] = pd.Categorical(stages, stages, ordered=True)
    adata.obs["numeric"] = pd.Categorical([2, 10, 24], [10, 2, 24])
    assert tc.metrics.pos(adata, truth="ordered") == tc.metrics.pos(adata, truth="numeric") == pytest.approx(1)
    with pytest.raises(ValueError, match="has no order"):
        tc.metrics.pos(adata)


@pytest.mark.parametrize(
    ("predicted", "true_time", "message"), [([0, np.inf], [0, 1], "infinite"), ([0, 1], [1, 1], "two different")]
)
def test_infinite_or_constant_times_raise(predicted, true_time, message):
    with pytest.raises(ValueError, match=message):
        tc.metrics.kendall_tau(build_adata(predicted, true_time))

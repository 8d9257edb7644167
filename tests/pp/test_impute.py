import numpy as np
import pytest
from scipy import sparse
from synthetic import compute_log_error, simulate_populations, to_dense
from threadpoolctl import threadpool_limits

import truecounts as tc


def impute_to_dense(adata, **options):
    return to_dense(tc.pp.impute_pblr(adata, copy=True, **options).layers["pblr"])


def test_dropouts_are_detected_and_filled(caplog):
    adata = simulate_populations((300, 200), 300, depth=9000, dropout=True)
    tc.pp.impute_pblr(adata)
    counts = to_dense(adata.X)
    result = to_dense(adata.layers["pblr"])
    record = adata.uns["pblr"]
    assert sparse.issparse(adata.layers["pblr"])
    np.testing.assert_array_equal(result[counts > 0], counts[counts > 0])
    assert compute_log_error(result, adata.layers["truth"]) < 0.3 * compute_log_error(counts, adata.layers["truth"])
    assert record["dropout"]
    assert record["rank"] == 0
    assert adata.obs["pblr_population"].nunique() == 2
    assert record["share_filled"] == pytest.approx((result[counts == 0] > 0).mean())
    np.testing.assert_allclose(record["model"]["curves"], [[1, -1, 0]] * 2, atol=0.25)
    assert len(caplog.messages) == 1
    assert "rank 0, with dropout" in caplog.text


def test_estimates_below_min_value_remain_zero():
    adata = simulate_populations()
    counts = to_dense(adata.X)
    np.testing.assert_array_equal(impute_to_dense(adata, groupby="label", min_value=1e9), counts)
    assert impute_to_dense(adata, groupby="label", min_value=0)[:, counts.any(axis=0)].all()


def test_empty_cells_and_undetected_genes_remain_zero():
    adata = simulate_populations(dropout=True, depth=3000)
    adata.X = to_dense(adata.X)
    adata.X[7] = 0
    adata.X[:, 5] = 0
    tc.pp.impute_pblr(adata, min_value=0)
    tc.pp.denoise(adata)
    for layer in ("pblr", "denoised"):
        assert not adata.layers[layer][7].any()
        assert not adata.layers[layer][:, 5].any()
    assert adata.obs["pblr_population"].notna().all()


def test_result_is_independent_of_thread_count():
    adata = simulate_populations((700, 600), 900)
    with threadpool_limits(1):
        expected = impute_to_dense(adata)
    with threadpool_limits(3):
        np.testing.assert_array_equal(impute_to_dense(adata), expected)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"groupby": "nothing"}, r"no column 'nothing'.*label"),
        ({"groupby": "incomplete"}, "1 missing values"),
        ({"groupby": "score"}, "continuous values, not labels"),
        ({"covariates": ["incomplete"]}, "covariates"),
        ({"layer": "nothing"}, r"no layer 'nothing'.*truth"),
        ({"layer": "truth", "key_added": "truth"}, "overwrite"),
        ({"use_raw": True}, "not set"),
        ({"mask_var": ["gene1"]}, "isin"),
        ({"min_value": -1}, "min_value"),
        ({"input_scale": "log"}, "input_scale"),
    ],
)
def test_invalid_options_raise_without_modifying_adata(options, message):
    adata = simulate_populations()
    adata.obs = adata.obs.assign(incomplete=[None] + ["a"] * 149, score=np.linspace(0, 1, 150))
    with pytest.raises((ValueError, KeyError), match=message):
        tc.pp.impute_pblr(adata, **options)
    assert "pblr" not in adata.layers
    assert not adata.uns

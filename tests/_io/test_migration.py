"""Read the files that release 0.1.0 wrote: a small simulation, analyzed with every function that stores a result."""

import gzip
import io
from pathlib import Path

import anndata as ad
import h5py
import matplotlib.pyplot as plt
import numpy as np
import pytest
from synthetic import to_dense

import truecounts as tc

DATA_DIRECTORY = Path(__file__).with_name("format1")


def read_format1_adata(name="analyzed"):
    content = gzip.decompress((DATA_DIRECTORY / f"{name}.h5ad.gz").read_bytes())
    with h5py.File(io.BytesIO(content)) as file:
        return ad.io.read_elem(file)


@pytest.mark.parametrize("key", ["pblr", "denoised", "admm"])
def test_imputed_layers_are_read_and_scored(key):
    adata = read_format1_adata()
    genes = ["gene7", "gene2"]
    imputed = tc.get.imputed(adata, genes, key=key)
    np.testing.assert_array_equal(imputed.X, to_dense(adata[:, genes].layers[key]))
    np.testing.assert_array_equal(imputed.layers["observed"], to_dense(adata[:, genes].X))
    scale_factors = np.expm1(to_dense(adata.X)).sum(axis=1) / to_dense(tc.sim.redraw(adata).X).sum(axis=1)
    counts = np.expm1(to_dense(adata.layers[key])) / scale_factors[:, None]
    expected = (np.log10((counts + 1) / (to_dense(adata.layers["true_counts"]) + 1)) ** 2).sum()
    assert tc.metrics.squared_error(adata, layer=key) == pytest.approx(expected, rel=1e-3)


def test_tables_ground_truth_and_plots_are_available():
    adata = read_format1_adata()
    assert len(tc.get.coexpression(adata)) == 45
    assert len(tc.get.true_markers(adata)) == 16
    np.testing.assert_allclose(tc.get.true_means(adata).sum(axis=1), adata.obs["library_size"], rtol=1e-4)
    assert (tc.get.true_dropout(adata, layer="observed") > tc.get.true_dropout(adata) - 1e-6).all(axis=None)
    np.testing.assert_array_equal(
        to_dense(tc.sim.redraw(adata).layers["true_counts"]), to_dense(adata.layers["true_counts"])
    )
    plt.switch_backend("agg")
    for plot in tc.pl.consensus, tc.pl.cluster_evidence, tc.pl.zeros, tc.pl.coexpression:
        assert plot(adata, return_fig=True).axes
    assert tc.pl.cluster_evidence(adata, key="nmf", show=False)[0].get_ylabel() == "Cophenetic correlation"
    plt.close("all")


def test_readers_that_need_format2_ask_to_run_again():
    adata = read_format1_adata()
    with pytest.raises(ValueError, match="again"):
        tc.pl.zeros(adata, key="admm")
    adata.layers["pblr"] = adata.layers["pblr"].log1p()
    with pytest.raises(ValueError, match="again"):
        tc.metrics.squared_error(adata, layer="pblr")
    del adata.layers["pblr"]
    with pytest.raises(ValueError, match="again"):
        tc.get.imputed(adata, "gene2")


def test_new_call_replaces_format1_fields():
    adata = read_format1_adata()
    tc.pp.impute_pblr(adata, groupby="group")
    assert "pblr_population" not in adata.obs
    assert adata.uns["pblr"]["format_version"] == 2


def test_saved_twin_and_estimate_reproduce_their_samples():
    expected = read_format1_adata("twin_sample")
    twin = tc.sim.Twin.load(DATA_DIRECTORY / "twin.npz").with_fold_change("gene3", 4, group="group2")
    for actual in twin.sample(20, rng=0), tc.sim.redraw(expected):
        np.testing.assert_array_equal(to_dense(actual.X), to_dense(expected.X))
    simulated = tc.sim.groups(48, params=tc.sim.Estimate.load(DATA_DIRECTORY / "estimate.npz"), rng=0)
    np.testing.assert_array_equal(to_dense(simulated.X), to_dense(read_format1_adata().layers["estimated"]))

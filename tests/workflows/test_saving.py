"""Saving lazy results, and reading them after they were changed."""

import re
from pathlib import Path

import anndata as ad
import numpy as np
import pytest
import scanpy as sc
from synthetic import simulate_populations, to_dense

import truecounts as tc

pytestmark = pytest.mark.filterwarnings("ignore:.*[Zz]arr")

MANUAL_PATH = Path(__file__).parents[2] / "docs" / "large_data.md"


def test_example_in_the_manual_adds_its_results_to_the_source_store(tmp_path, monkeypatch):
    original = simulate_populations((200, 150))
    original.var_names = ["CD3E", "NKG7", *original.var_names[2:]]
    original.obsm["X_umap"] = np.zeros((original.n_obs, 2))
    original.uns["note"] = "unchanged"
    original.raw = original
    monkeypatch.chdir(tmp_path)
    original.write_zarr("atlas.zarr")

    variables = {}
    exec(re.search(r"```python\n(.*?)```", MANUAL_PATH.read_text(), re.DOTALL)[1], variables)

    saved = ad.read_zarr("atlas.zarr")
    for actual in saved.X, saved.raw.X:
        np.testing.assert_array_equal(to_dense(actual), to_dense(original.X))
    assert set(original.layers) < set(saved.layers)
    assert "X_umap" in saved.obsm
    assert saved.uns["note"] == "unchanged"
    tc.pp.impute_pblr(original, groupby="label")
    assert saved.layers["pblr"].sum() == pytest.approx(original.layers["pblr"].sum(), rel=1e-2)
    np.testing.assert_allclose(tc.get.imputed(saved, ["CD3E", "NKG7"]).X, variables["few"].X, rtol=1e-3)
    tc.tl.cut_clusters(saved, n_clusters=2)


@pytest.mark.filterwarnings("ignore:The argument layer is deprecated")
def test_transformed_lazy_layer_is_reported_as_transformed():
    adata = tc.sim.groups(n_cells=100, n_genes=100, rng=0)
    tc.pp.denoise(adata, groupby="group", lazy=True)
    sc.pp.log1p(adata, layer="denoised")
    with pytest.raises(ValueError, match=r"layers\['denoised'\] has been transformed"):
        tc.metrics.squared_error(adata, layer="denoised")


def test_result_that_was_saved_without_its_arrays_names_the_missing_field():
    adata = tc.sim.groups(n_cells=100, n_genes=100, rng=0)
    tc.pp.denoise(adata, groupby="group", lazy=True)
    del adata.obsm["denoised_model"]
    with pytest.raises(ValueError, match=r"has no obsm\['denoised_model'\]"):
        tc.get.imputed(adata, "gene0", key="denoised")

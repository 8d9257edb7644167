"""Backed files, lazy results and dask clusters."""

import anndata as ad
import numpy as np
import pytest
import zarr
from dask.distributed import Client, LocalCluster
from synthetic import limit_clustering_sample, simulate_populations, to_dense

import truecounts as tc
from truecounts._count_model import model as count_model

pytestmark = pytest.mark.filterwarnings("ignore:.*[Zz]arr")


@pytest.fixture(autouse=True)
def _reduce_sample_size(monkeypatch):
    """Fit on few cells, so that most cells are projected, as in an atlas."""
    limit_clustering_sample(monkeypatch, 300)
    monkeypatch.setattr(count_model, "SAMPLE_CELLS", 300)


def run_analysis(adata):
    tc.tl.consensus_cluster(adata)
    tc.pp.impute_pblr(adata, groupby="consensus")
    tc.pp.denoise(adata, groupby="consensus")
    tc.tl.coexpression(adata, groupby="consensus")
    return [
        adata.obs["consensus"].cat.codes.to_numpy(),
        *(to_dense(values) for values in (adata.layers["pblr"], adata.layers["denoised"], adata.varp["coexpression"])),
        tc.get.imputed(adata, adata.var_names[:3]).X,
        to_dense(tc.sim.like(adata, groupby="consensus", n_cells=50, rng=0).X),
    ]


def test_dask_cluster_of_two_processes_matches_in_memory_result(tmp_path):
    options = {"n_cells": 900, "n_genes": 400, "rng": 0}
    expected_results = run_analysis(tc.sim.groups(**options))
    with (
        LocalCluster(n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None) as cluster,
        Client(cluster),
    ):
        tc.sim.groups(lazy=True, **options).write_zarr(tmp_path / "cells.zarr")
        adata = ad.read_zarr(tmp_path / "cells.zarr")
        adata.X = ad.experimental.read_elem_lazy(zarr.open_group(tmp_path / "cells.zarr")["X"], chunks=(250, -1))
        for actual, expected in zip(run_analysis(adata), expected_results, strict=True):
            np.testing.assert_allclose(actual, expected, rtol=2e-3, atol=1e-4)


@pytest.mark.parametrize(("write_method", "read"), [("write_zarr", ad.read_zarr), ("write_h5ad", ad.read_h5ad)])
@pytest.mark.parametrize("impute", [tc.pp.impute_pblr, tc.pp.denoise])
def test_lazy_layer_is_written_to_disk(tmp_path, impute, write_method, read):
    adata = simulate_populations((300, 200))
    impute(adata, key_added="eager")
    impute(adata, key_added="lazy", lazy=True)
    assert hasattr(adata.layers["lazy"], "dask")
    adata.X.data[:] = 0  # Later changes to the input must not affect the lazy layer.
    getattr(adata, write_method)(tmp_path / "cells")
    np.testing.assert_allclose(
        to_dense(read(tmp_path / "cells").layers["lazy"]), to_dense(adata.layers["eager"]), rtol=1e-5
    )


def test_lazy_layer_of_backed_file_is_written_to_another_file(tmp_path):
    adata = simulate_populations((300, 200))
    adata.write_h5ad(tmp_path / "in.h5ad")
    tc.pp.impute_pblr(adata)
    backed = ad.read_h5ad(tmp_path / "in.h5ad", backed="r")
    tc.pp.impute_pblr(backed, lazy=True)
    backed.write_h5ad(tmp_path / "out.h5ad")
    backed.file.close()
    np.testing.assert_allclose(
        to_dense(ad.read_h5ad(tmp_path / "out.h5ad").layers["pblr"]), to_dense(adata.layers["pblr"]), rtol=1e-5
    )


def test_object_from_read_lazy_matches_in_memory_result(tmp_path):
    adata = simulate_populations((300, 200))
    adata.write_zarr(tmp_path / "cells.zarr")
    lazy = ad.experimental.read_lazy(tmp_path / "cells.zarr")
    tc.pp.impute_pblr(adata, groupby="label")
    tc.pp.impute_pblr(lazy, groupby="label")
    expected = tc.get.imputed(adata, ["gene3", "gene1"])
    actual = tc.get.imputed(lazy, ["gene3", "gene1"])
    np.testing.assert_allclose(actual.X, expected.X, rtol=1e-3)
    assert list(actual.obs["label"]) == list(adata.obs["label"])

"""Tests of the input handling that `sim.fit` and `sim.estimate` share."""

import anndata as ad
import dask.array
import numpy as np
import pytest
from scipy import sparse
from synthetic import simulate_populations, to_dense

import truecounts as tc


def generate_edge_cases():
    rng = np.random.default_rng(0)
    counts = rng.negative_binomial(2, 0.4, (40, 60))
    yield "no zeros", counts + 5
    yield "equal library sizes", rng.multinomial(200, np.full(60, 1 / 60), 40)
    yield "one gene", counts[:, :1] + 1
    yield "two genes", counts[:, :2] + 1
    yield "one cell", counts[:1]
    yield "three cells", counts[:3]
    yield "identical cells", np.tile(counts[0], (40, 1))
    yield "empty cells and genes", np.pad(counts, ((0, 5), (3, 200)))
    yield "one count per cell", np.eye(40, dtype=int)
    yield "one deep cell", counts * np.r_[1, 1000, np.ones(38, int)][:, None]
    yield "one dominant gene", counts * np.r_[100_000, np.ones(59, int)]


@pytest.mark.parametrize("groupby", [None, "label"])
@pytest.mark.parametrize("counts", [pytest.param(counts, id=name) for name, counts in generate_edge_cases()])
def test_both_fits_handle_edge_cases(counts, groupby):
    adata = ad.AnnData(sparse.csr_matrix(counts, dtype=np.float32))
    adata.obs["label"] = np.r_[2, np.arange(len(counts) - 1) % 2]  # Group 2 has one cell.
    estimate = tc.sim.estimate(adata, groupby=groupby)
    twin = tc.sim.fit(adata, groupby=groupby)
    for simulated in (tc.sim.groups(300, params=estimate, rng=0), twin.sample(300, rng=0)):
        assert np.isfinite(simulated.X.data).all()
        depth_ratio = np.median(to_dense(simulated.X).sum(axis=1)) / np.median(counts.sum(axis=1))
        assert 1 / 3 < depth_ratio < 3


@pytest.mark.parametrize("fit", [tc.sim.estimate, tc.sim.fit])
def test_continuous_values_require_explicit_input_scale(fit):
    counts = to_dense(simulate_populations((100,), depth=2000).X)
    rpkm = ad.AnnData(counts * np.random.default_rng(0).uniform(0.5, 2, counts.shape[1]))
    with pytest.raises(ValueError, match="UMI or read counts are needed"):
        fit(rpkm)
    assert "100 cells" in repr(fit(rpkm, input_scale="counts"))


def test_subsampled_twin_does_not_depend_on_container(tmp_path, monkeypatch):
    monkeypatch.setattr("truecounts._estimation.reference_data._MAX_CELLS_PER_GROUP", 150)
    in_memory = simulate_populations((500, 400))
    in_memory.write_h5ad(tmp_path / "reference.h5ad")
    backed = ad.read_h5ad(tmp_path / "reference.h5ad", backed="r")
    chunked = ad.AnnData(dask.array.from_array(in_memory.X, chunks=(250, -1), asarray=False), obs=in_memory.obs)
    expected, *others = (tc.sim.like(adata, groupby="label", rng=0) for adata in (in_memory, backed, chunked))
    backed.file.close()
    assert expected.obs["group"].value_counts().to_dict() == {"type0": 500, "type1": 400}
    assert all((adata.X != expected.X).nnz == 0 for adata in others)

import warnings

import anndata as ad
import numpy as np
import pandas as pd
import pytest

import truecounts as tc

PAIR_CORRELATION = pd.DataFrame([[1, 0.5], [0.5, 1]], ["gene3", "gene1"], ["gene3", "gene1"])
SIMULATIONS = {
    "single": lambda: tc.sim.single(40, 60, coexpression=False),
    "groups": lambda: tc.sim.groups(
        n_genes=60,
        sizes={"CD4/CD8": 25, "β $cell$": 15},
        coexpression={"CD4/CD8": PAIR_CORRELATION},
        noise=tc.sim.Dropout({"CD4/CD8": 0, "β $cell$": 1}, zero_share=0.5),
        conditions=[tc.sim.Condition("a/b", 10)],
        batches=2,
        rng=2**80,
    ),
    "tree": lambda: tc.sim.tree(40, var_names=[f"ген/{index}" for index in range(60)], rng=np.random.default_rng(0)),
    "trajectory": lambda: tc.sim.trajectory(40, 60, rng=0, lazy=True),
    "twin": lambda: tc.sim.like(tc.sim.groups(200, 60, rng=0), groupby="group", n_cells=40, noise=tc.sim.Dropout()),
}


def write_and_read(adata, path):
    if path.suffix == ".h5ad":
        adata.write_h5ad(path)
        return ad.read_h5ad(path)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*(zarr|Zarr).*")  # anndata warns that its default format will change.
        adata.write_zarr(path)
        return ad.read_zarr(path)


@pytest.mark.parametrize(
    ("mode", "file_name"), [*((mode, "a.h5ad") for mode in SIMULATIONS), ("groups", "a.zarr"), ("single", "a.zarr")]
)
def test_truth_is_preserved_by_subsetting_and_saving(mode, file_name, tmp_path):
    adata = SIMULATIONS[mode]()
    cells = np.arange(39, 0, -3)
    genes = np.r_[59:4:-2, 3, 1]
    tc.sim.observe(adata, noise=tc.sim.Sequencing(), rng=0)
    subset = write_and_read(adata[cells, genes].copy(), tmp_path / file_name)

    for get_truth in (tc.get.true_means, tc.get.true_dropout):
        expected = get_truth(adata).iloc[cells, genes]
        assert get_truth(subset).to_numpy() == pytest.approx(expected.to_numpy(), rel=1e-5)
    group = adata.uns["simulation"]["groups"][0]
    expected = tc.get.true_coexpression(adata, group=group).iloc[genes, genes]
    assert tc.get.true_coexpression(subset, group=group).to_numpy() == pytest.approx(expected.to_numpy(), abs=1e-6)
    for source in ["group", "condition"] if mode == "groups" else ["group"]:
        markers = tc.get.true_markers(adata, of=source)
        expected = markers[markers["gene"].isin(subset.var_names)]
        actual = tc.get.true_markers(subset, of=source)
        assert sorted(actual.to_numpy().tolist()) == sorted(expected.to_numpy().tolist())
    assert (tc.sim.redraw(subset)[cells, genes].X != subset.X).nnz == 0
    assert (tc.sim.redraw(subset, rng=1)[cells, genes].X != subset.X).nnz > 0


def test_pooled_coexpression_is_weighted_by_group_size():
    adata = SIMULATIONS["groups"]()
    pairs = tc.get.true_coexpression(adata, tidy=True)
    assert pairs.to_numpy().tolist() == [["gene1", "gene3", pytest.approx(0.5 * 25 / 40)]]
    assert tc.get.true_coexpression(adata[adata.obs["group"] == "CD4/CD8"]).loc["gene1", "gene3"] == pytest.approx(0.5)


def test_group_means_are_averages_of_cell_means():
    adata = tc.sim.trajectory(50, 30, rng=0)
    expected = tc.get.true_means(adata).groupby(adata.obs["branch"], observed=True).mean()
    assert tc.get.true_means(adata, groupby="branch").to_numpy() == pytest.approx(expected.to_numpy(), rel=1e-5)


def test_errors_name_missing_input():
    adata = tc.sim.single(5, 5, noise=None, rng=0)
    with pytest.raises(ValueError, match="no truth"):
        tc.get.true_markers(ad.AnnData(adata.X))
    with pytest.raises(KeyError, match="CD4"):
        tc.get.true_means(adata, ["CD4"])
    with pytest.raises(ValueError, match="not observed with `Dropout`"):
        tc.get.true_dropout(adata)
    with pytest.raises(ValueError, match="conditions"):
        tc.get.true_markers(adata, of="condition")
    adata.uns["simulation"]["format_version"] = 3
    with pytest.raises(ValueError, match="format 3"):
        tc.get.true_means(adata)

import numpy as np
import pytest
from scipy import stats

import truecounts as tc


def test_modified_twin_has_requested_fold_change_proportions_and_depth(reference, twin):
    genes = reference.var.query("is_de").nlargest(5, "base_mean").index
    modified = twin.without_differences(genes).with_fold_change(genes[0], 1.5, group="B")
    adata = modified.sample(8000, proportions={"B": 0.75, "T/NK": 0.25}, depth=5000, rng=0)
    is_b = (adata.obs["group"] == "B").to_numpy()
    assert is_b.sum() == 0.75 * adata.n_obs
    assert np.median(np.ravel(adata.X.sum(axis=1))) == pytest.approx(5000, rel=0.03)

    normalized = adata[:, genes].X.toarray() / np.exp(adata.obsm["true_design"][:, [0]].toarray())
    fold_changes = normalized[is_b].mean(axis=0) / normalized[~is_b].mean(axis=0)
    assert fold_changes == pytest.approx([1.5, 1, 1, 1, 1], rel=0.06)
    assert adata.var.loc[genes, "is_de"].tolist() == [True, False, False, False, False]
    assert tc.get.true_markers(adata).set_index("gene").loc[genes[0], "fold_change"] == pytest.approx(1.5)
    assert twin.sample(10, rng=0).var.loc[genes, "is_de"].all()  # The original twin is unchanged.
    with pytest.raises(ValueError, match="names the group 'NK'"):
        twin.with_fold_change(genes, 2, group="NK")


def test_genes_are_independent_without_coexpression(reference, twin):
    adata = twin.without_coexpression().sample(sizes=[0, 3000], rng=0)
    assert tc.get.true_coexpression(adata, tidy=True).empty
    ratios = (adata.X.toarray() / tc.get.true_means(adata)).loc[:, reference.var["base_mean"] > 2]
    assert np.abs(np.triu(stats.spearmanr(ratios).statistic, 1)).max() < 0.1


@pytest.fixture(scope="module")
def unequal_depth_twin(get_pilot):
    adata = get_pilot().copy()
    adata.X[adata.obs["cell_type"] == 1] *= 2
    return tc.sim.fit(adata, groupby="cell_type")


def test_every_injected_change_is_a_true_marker(unequal_depth_twin):
    twin = unequal_depth_twin.without_differences()
    twin = twin.with_fold_change(["1", "2"], [2, 0.5], group="0").with_fold_change("1", 3, group="1")
    markers = tc.get.true_markers(twin.sample(50, rng=0))
    assert markers[["group", "gene"]].to_numpy().tolist() == [["0", "1"], ["0", "2"], ["1", "1"]]
    np.testing.assert_allclose(markers["fold_change"], [2, 0.5, 3], rtol=1e-5)


def test_without_differences_equalizes_depths_unless_kept(unequal_depth_twin):
    def compute_depth_ratio(keep_depths):
        obs = unequal_depth_twin.without_differences(keep_depths=keep_depths).sample(rng=0).obs
        depths = obs.groupby("group", observed=True)["library_size"].mean()
        return depths.max() / depths.min()

    assert compute_depth_ratio(keep_depths=False) < 1.05
    assert compute_depth_ratio(keep_depths=True) >= 1.05


def test_saved_twin_gives_same_counts(twin, tmp_path):
    twin.save(tmp_path / "twin")
    assert (tc.sim.Twin.load(tmp_path / "twin").sample(50, rng=0).X != twin.sample(50, rng=0).X).nnz == 0


def test_load_rejects_other_files_and_later_formats(tmp_path):
    (tmp_path / "text").write_text("not a twin")
    with pytest.raises(ValueError, match="not a saved Twin"):
        tc.sim.Twin.load(tmp_path / "text")
    np.savez(tmp_path / "later.npz", format_version=3)
    with pytest.raises(ValueError, match="format 3"):
        tc.sim.Twin.load(tmp_path / "later.npz")

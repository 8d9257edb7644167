from functools import cache

import anndata as ad
import matplotlib.pyplot as plt
import numpy as np
import pytest
import scanpy as sc
from anndata import AnnData
from scipy.spatial.distance import cdist
from sklearn.metrics import adjusted_rand_score
from synthetic import limit_clustering_sample, simulate_populations, to_dense

import truecounts as tc


@cache
def get_clustered_adata():
    return tc.tl.consensus_cluster(simulate_populations((200, 150, 100, 50), 500), copy=True)


def test_levels_are_nested_and_match_n_clusters():
    adata = get_clustered_adata().copy()
    del adata.X
    for n_clusters in range(1, adata.uns["consensus"]["n_leaves"] + 1):
        tc.tl.cut_clusters(adata, n_clusters=n_clusters)
        assert adata.obs[f"consensus_{n_clusters}"].nunique() == n_clusters
        coarser = adata.obs[f"consensus_{max(n_clusters - 1, 1)}"]
        assert (coarser.groupby(adata.obs[f"consensus_{n_clusters}"], observed=True).nunique() == 1).all()
    requested = tc.tl.consensus_cluster(get_clustered_adata(), n_clusters=3, copy=True)
    assert requested.obs["consensus"].equals(adata.obs["consensus_3"])
    assert (adata.obs["consensus_2_confidence"] >= adata.obs["consensus_4_confidence"] - 1e-6).all()


def test_the_table_names_the_true_splits_and_their_markers(tmp_path):
    get_clustered_adata().copy().write_h5ad(tmp_path / "cells.h5ad")
    adata = ad.read_h5ad(tmp_path / "cells.h5ad")
    adata.var_names = "new" + adata.var_names
    table = tc.get.cluster_tree(get_clustered_adata())
    assert table["distinct"].tolist() == table["in_level"].tolist() == [True] * 3 + [False] * (len(table) - 3)
    tc.tl.cut_clusters(adata, distinct=True)
    assert adjusted_rand_score(adata.obs["consensus_distinct"], adata.obs["label"]) == 1
    row = tc.get.cluster_tree(adata).iloc[2]
    sides = [adata[adata.obs["consensus"] == name] for name in row[["left", "right"]]]
    assert [side.n_obs for side in sides] == row[["n_left", "n_right"]].tolist()
    for own, other, genes in zip(sides, sides[::-1], row["markers"].split(" | "), strict=True):
        assert (
            own[:, genes.split(", ")].layers["rates"].mean(0) > 3 * other[:, genes.split(", ")].layers["rates"].mean(0)
        ).all()
    assert tc.get.cluster_tree(adata[:100]).iloc[0][["n_left", "n_right"]].sum() == 100
    labels = [label.get_text() for label in tc.pl.cluster_tree(adata, n_clusters=4, show=False).get_yticklabels()]
    assert sorted(labels) == ["0 (200 cells)", "1 (150 cells)", "2 (100 cells)", "3 (50 cells)"]
    plt.close("all")


def test_accuracy_on_scanpys_pbmcs():
    adata = sc.datasets.pbmc68k_reduced()
    tc.tl.consensus_cluster(adata, use_raw=True)
    assert adjusted_rand_score(adata.obs["bulk_labels"], adata.obs["consensus"]) > 0.44
    assert adata.obs.groupby("bulk_labels", observed=True)["consensus"].agg(lambda c: c.mode()[0]).nunique() >= 5


def simulate_batches(n_batches):
    adata = simulate_populations((500, 400, 300), 500, depth=1000)
    rng = np.random.default_rng(1)
    batches = np.where(adata.obs["label"] == "type2", 0, rng.integers(n_batches, size=1200))
    batches[0] = n_batches  # A batch of one cell.
    effects = np.exp(rng.normal(0, 0.7, (2, 500)))[batches % 2]
    adata.X = rng.poisson(adata.layers["rates"] * effects).astype(np.float32)
    adata.obs["batch"] = batches
    return adata


@pytest.mark.parametrize("n_sample", [60_000, 1000])
@pytest.mark.parametrize("n_batches", [2, 20])
def test_batches_split_no_type_and_a_type_of_one_batch_survives(monkeypatch, n_batches, n_sample):
    limit_clustering_sample(monkeypatch, n_sample)
    adata = simulate_batches(n_batches)
    assert tc.tl.consensus_cluster(adata, copy=True).obs["consensus"].nunique() == 5
    tc.tl.consensus_cluster(adata, batch_key="batch")
    assert adjusted_rand_score(adata.obs["label"], adata.obs["consensus"]) > 0.98
    shared = adata[adata.obs["label"] != "type2"]
    nearest = cdist(*[shared.obsm["X_consensus"]] * 2).argsort()[:, 1]
    is_odd = shared.obs["batch"].to_numpy() % 2
    assert (is_odd[nearest] != is_odd).mean() > 0.15


def test_restrict_to_clusters_only_selected_cells():
    adata = get_clustered_adata().copy()
    adata.obs["coarse"] = np.where(adata.obs["label"].isin(["type2", "type3"]), "small", adata.obs["label"])
    tc.tl.consensus_cluster(adata, restrict_to=("coarse", ["small"]))
    assert adata.obs["consensus_R"].value_counts(sort=False).to_dict() == {
        "small,0": 100,
        "small,1": 50,
        "type0": 200,
        "type1": 150,
    }
    tc.tl.cut_clusters(adata, n_clusters=1, key="consensus_R", key_added="back")
    assert adjusted_rand_score(adata.obs["back"], adata.obs["coarse"]) == 1
    assert tc.get.cluster_tree(adata, key="consensus_R").loc[0, ["n_left", "n_right"]].sum() == 150
    for plot in (tc.pl.cluster_tree, tc.pl.cluster_evidence, tc.pl.consensus):
        plot(adata, key="consensus_R", show=False)
    plt.close("all")


def test_empty_barcodes_and_duplicates_do_not_shape_the_tree(caplog):
    counts = to_dense(get_clustered_adata().X)
    empty = np.random.default_rng(0).poisson(counts.mean(axis=0) / 150, (2000, 500))
    adata = AnnData(np.vstack([counts, counts[::2], counts, empty]).astype(np.float32))
    tc.tl.consensus_cluster(adata)
    labels = adata.obs["consensus"].cat.codes.to_numpy()
    assert (
        adjusted_rand_score(
            labels[:1250], np.concatenate([get_clustered_adata().obs["label"][::step] for step in (1, 2, 1)])
        )
        == 1
    )
    assert (labels.min(), labels.max()) == (0, 3)
    assert "2,000 cells, such as ['1250'" in caplog.text


def test_given_clusters_merge_until_they_are_distinct():
    adata = get_clustered_adata().copy()
    depth = to_dense(adata.X).sum(axis=1)
    adata.obs["given"] = adata.obs["label"].astype(str) + np.where(depth > np.median(depth), "deep", "shallow")
    tc.tl.test_clusters(adata, "given")
    assert list(adata.obs["given_tested"].cat.categories) == [f"type{k}deep+type{k}shallow" for k in range(4)]
    assert tc.get.cluster_tree(adata, key="given_tested")["distinct"].tolist() == [True] * 3 + [False] * 4
    assert len(tc.pl.cluster_tree(adata, key="given_tested", show=False).get_yticklabels()) == 8
    plt.close("all")
    adata.obs["one"] = "all"
    tc.tl.test_clusters(adata, "one")
    assert tc.get.cluster_tree(adata, key="one_tested").empty


def test_invalid_requests_raise():
    adata = get_clustered_adata().copy()
    for options, message in (
        ({}, "either"),
        ({"n_clusters": 2, "distinct": True}, "either"),
        ({"n_clusters": 99}, "leaves"),
    ):
        with pytest.raises(ValueError, match=message):
            tc.tl.cut_clusters(adata, **options)
    with pytest.raises(ValueError, match="has the labels"):
        tc.tl.consensus_cluster(adata, restrict_to=("label", ["T"]))
    tc.tl.consensus_cluster(adata, method="snn")
    with pytest.raises(ValueError, match="no tree"):
        tc.get.cluster_tree(adata)

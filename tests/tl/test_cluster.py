import numpy as np
import pytest
from anndata import AnnData
from sklearn.metrics import adjusted_rand_score
from synthetic import limit_clustering_sample, log_normalize_copy, simulate_populations

import truecounts as tc


def compute_ari(adata):
    return adjusted_rand_score(adata.obs["label"], adata.obs["consensus"])


def test_finds_the_populations_and_orders_them_by_size():
    adata = simulate_populations((40, 90, 60, 20), 500)
    adata.uns["consensus_colors"] = ["red"]
    tc.tl.consensus_cluster(adata)
    assert compute_ari(adata) == 1
    assert adata.obs["consensus"].value_counts(sort=False).to_dict() == {"0": 90, "1": 60, "2": 40, "3": 20}
    assert adata.obs["consensus_confidence"].between(0.95, 1).all()
    assert "consensus_colors" not in adata.uns


@pytest.mark.parametrize(("n_cells", "seed"), [(n, seed) for n in (12, 40, 150, 800) for seed in range(3)])
def test_noise_is_one_cluster(n_cells, seed):
    adata = simulate_populations((n_cells,), 400, seed=seed)
    tc.tl.consensus_cluster(adata)
    assert adata.obs["consensus"].nunique() == 1
    assert not tc.get.cluster_tree(adata)["distinct"].any()


@pytest.mark.parametrize("n_clusters", [1, 2, 3, 7, 60, 150])
def test_n_clusters_is_exact(n_clusters):
    adata = tc.tl.consensus_cluster(simulate_populations(), n_clusters=n_clusters, copy=True)
    assert adata.obs["consensus"].nunique() == n_clusters
    coarse, fine = ("consensus", "label") if n_clusters <= 3 else ("label", "consensus")
    assert (adata.obs.groupby(fine, observed=True)[coarse].nunique() == 1).mean() > 0.95


def test_noise_in_small_panel_is_one_cluster():
    for seed in range(12):
        adata = simulate_populations((300,), 60, seed=seed)
        tc.tl.consensus_cluster(adata)
        assert adata.obs["consensus"].nunique() == 1


def test_a_type_of_one_percent_is_found():
    adata = simulate_populations((600, 390, 10), 600, effect=2)
    tc.tl.consensus_cluster(adata)
    assert compute_ari(adata) == 1


def test_normalized_input_gives_the_same_labels():
    first = simulate_populations(effect=0.8)
    second = log_normalize_copy(first)
    for adata in (first, second):
        tc.tl.consensus_cluster(adata)
    assert (first.obs["consensus"] == second.obs["consensus"]).all()


@pytest.mark.parametrize("use_rep", [None, "X_given"])
def test_cells_beyond_the_sample_are_assigned(monkeypatch, use_rep):
    limit_clustering_sample(monkeypatch, 300)
    adata = simulate_populations((300, 200, 100), 400)
    codes = adata.obs["label"].cat.codes.to_numpy()
    adata.obsm["X_given"] = np.random.default_rng(0).normal(size=(600, 10)) + 9 * np.eye(10)[codes]
    tc.tl.consensus_cluster(adata, use_rep=use_rep)
    assert compute_ari(adata) == 1
    assert adata.obs["consensus_confidence"].mean() > 0.99


@pytest.mark.parametrize("n_columns", [1, 2, 30])
def test_a_structureless_embedding_is_one_cluster(n_columns):
    adata = simulate_populations((500,))
    adata.obsm["X_given"] = np.random.default_rng(0).normal(size=(500, n_columns))
    tc.tl.consensus_cluster(adata, use_rep="X_given")
    assert adata.obs["consensus"].nunique() == 1


def test_only_masked_genes_are_used():
    adata = simulate_populations(n_genes=600)
    other = simulate_populations((75, 75), 300, seed=1)
    adata.X = np.hstack([adata.X[:, :300].toarray(), other.X.toarray()])
    tc.tl.consensus_cluster(adata, mask_var=np.arange(600) < 300)
    assert compute_ari(adata) == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"n_clusters": 151}, "Ask for fewer"),
        ({"n_clusters": 0}, "at least 1"),
        ({"n_clusters": 2.5}, "an integer"),
        ({"method": "kmeans"}, "must be one of"),
        ({"use_rep": "X_pca"}, "no 'X_pca'"),
        ({"key_added": "a/b"}, "slash"),
    ],
)
def test_invalid_options_raise_without_modifying_adata(options, message):
    adata = simulate_populations()
    with pytest.raises((ValueError, KeyError), match=message):
        tc.tl.consensus_cluster(adata, **options)
    assert list(adata.obs) == ["label"]
    assert not adata.uns


@pytest.mark.parametrize("n_rare", [0, 40])
def test_rare_type_is_found_through_small_graph_without_false_clusters(monkeypatch, n_rare):
    limit_clustering_sample(monkeypatch, 6000)
    adata = simulate_populations((5000, 3000, n_rare), 400, effect=2)
    tc.tl.consensus_cluster(adata)
    assert adata.obs["consensus"].nunique() == 2 + (n_rare > 0)
    assert compute_ari(adata) > 0.999


def test_dropout_of_dominant_gene_does_not_override_types():
    adata = simulate_populations((900, 600), 300)
    is_dropped = np.random.default_rng(0).random(1500) < 0.025
    dominant = np.random.default_rng(1).poisson(np.ravel(adata.X.sum(axis=1)) / 5) * ~is_dropped
    adata.X = np.column_stack([adata.X[:, 1:].toarray(), dominant])
    tc.tl.consensus_cluster(adata, n_clusters=2)
    assert compute_ari(adata) == 1


def test_depth_does_not_split_a_type():
    adata = simulate_populations((600, 600), 500, depth=2000)
    fractions = np.where(np.arange(1200) % 2, 0.1, 1)[:, None]
    adata.X = np.random.default_rng(0).binomial(adata.layers["truth"].astype(int), fractions).astype(np.float32)
    tc.tl.consensus_cluster(adata)
    tc.tl.cut_clusters(adata, distinct=True)
    assert compute_ari(adata) > 0.98
    assert adata.obs["consensus_distinct"].nunique() == 2


def test_noise_of_five_counts_per_cell_is_one_cluster():
    adata = simulate_populations((3000,), 300, depth=5)
    tc.tl.consensus_cluster(adata)
    assert adata.obs["consensus"].nunique() == 1


def test_recursion_finds_more_subtypes_than_root_has_components():
    rng = np.random.default_rng(0)
    labels = np.arange(3600) % 72
    log_profiles = np.repeat(2.0 * (rng.random((8, 1500)) < 0.1), 9, axis=0)
    log_profiles[np.arange(72)[:, None], rng.permutation(1500)[: 72 * 15].reshape(72, 15)] += 2
    adata = AnnData(rng.poisson(0.7 * np.exp(log_profiles)[labels]).astype(np.float32))
    tc.tl.consensus_cluster(adata)
    tc.tl.cut_clusters(adata, distinct=True)
    assert adjusted_rand_score(labels, adata.obs["consensus_distinct"]) > 0.95


def test_confidence_estimates_accuracy():
    adata = simulate_populations((1400, 1000, 600), 500, effect=0.5)
    tc.tl.consensus_cluster(adata, n_clusters=3)
    labels = adata.obs["label"].astype(str)
    is_correct = labels == labels.groupby(adata.obs["consensus"], observed=True).transform(lambda c: c.mode()[0])
    confidence = adata.obs["consensus_confidence"]
    assert 0.5 < (1 - confidence.mean()) / (1 - is_correct.mean()) < 2
    assert is_correct[confidence < 0.9].mean() < 0.9 < 0.98 < is_correct[confidence >= 0.9].mean()

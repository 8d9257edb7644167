import anndata as ad
import numpy as np
import pandas as pd
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from scipy import special, stats
from threadpoolctl import threadpool_limits

import truecounts as tc
from truecounts.sim import Branch, Condition, Dropout, Module, Params, Sequencing

SIMULATORS = [tc.sim.single, tc.sim.groups, tc.sim.tree, tc.sim.trajectory]
HIGH_DEPTH = Params(library_loc=10, library_scale=0, mean_shape=20, outlier_prob=0)
INVALID_TREES = ["((a,b);", "(a,a);", "(a:x,b);", "(a:-1,b);", "", ")a,b(;", "(a,);", 3]


def assert_sparse_equal(actual, expected):
    assert actual.shape == expected.shape
    assert (actual != expected).nnz == 0


def compute_rank_correlations(counts):
    """Return the Pearson correlations of the genes' normal scores."""
    ranks = stats.rankdata(counts.toarray(), axis=0)
    return np.corrcoef(special.ndtri(ranks / (len(ranks) + 1)).T)


@pytest.mark.parametrize("simulate", SIMULATORS)
def test_counts_have_true_means_and_bcv_variance(simulate):
    params = Params(bcv_df=np.inf, bcv_common=0.3)
    adata = simulate(1500, 300, params=params, batches=2, conditions=[Condition()], coexpression=False, rng=0)
    means = tc.get.true_means(adata).to_numpy(float)
    assert means.sum(axis=1) == pytest.approx(adata.obs["library_size"].to_numpy(), rel=1e-5)

    residuals = adata.layers["true_counts"].toarray() - means
    variances = means + (0.3 + means**-0.5) ** 2 * means**2
    gene_zscores = residuals.sum(axis=0) / np.sqrt(variances.sum(axis=0))
    assert np.abs(gene_zscores[means.sum(axis=0) > 100]).max() < 4.5
    assert (residuals**2 / variances)[means > 0.5].mean() == pytest.approx(1, abs=0.02)


@pytest.mark.parametrize("simulate", SIMULATORS)
def test_generated_modules_match_true_correlations(simulate):
    options = {"branches": [Branch("only", steps=1)]} if simulate is tc.sim.trajectory else {}
    adata = simulate(10_000, 80, params=HIGH_DEPTH, noise=None, rng=0, **options)
    group = adata.obs["group"].cat.categories[-1] if "group" in adata.obs else None
    cells = adata if group is None else adata[adata.obs["group"] == group]
    expected = tc.get.true_coexpression(adata, group=group).to_numpy()
    assert (np.triu(expected, 1) > 0.15).sum() > 5
    assert np.abs(compute_rank_correlations(cells.X) - expected).max() < 7 / np.sqrt(cells.n_obs)


def test_labeled_correlation_matrix_applies_by_gene_name():
    names = ["gene7", "gene2", "gene4"]
    requested = pd.DataFrame([[1, 0.8, -0.4], [0.8, 1, 0], [-0.4, 0, 1]], names, names)
    adata = tc.sim.single(5000, 10, params=HIGH_DEPTH, coexpression=requested, noise=None, rng=0)
    assert compute_rank_correlations(adata[:, names].X) == pytest.approx(requested.to_numpy(), abs=0.04)
    assert tc.get.true_coexpression(adata, names).to_numpy() == pytest.approx(requested.to_numpy(), abs=1e-5)


def test_group_matrix_or_module_applies_only_to_that_group():
    options = {"n_cells": 15_000, "params": HIGH_DEPTH, "noise": None, "rng": 0}
    matrices = {"group2": np.array([[1, 0.7], [0.7, 1]]), "housekeeping": np.array([[1, -0.7], [-0.7, 1]])}
    from_matrices = tc.sim.groups(n_genes=40, coexpression=matrices, **options)
    from_module = tc.sim.groups(n_genes=4, coexpression=[Module(2, 0.7, 0.5, "group2")], **options)
    markers = from_matrices.var_names[from_matrices.var["marker_of"] == "group2"][:2]
    housekeeping = from_matrices.var.query("~is_de").nlargest(2, "base_mean").index
    for group, expected in (("group1", 0), ("group2", 0.7)):
        cells = from_matrices[from_matrices.obs["group"] == group]
        assert compute_rank_correlations(cells[:, markers].X)[0, 1] == pytest.approx(expected, abs=0.07)
        assert compute_rank_correlations(cells[:, housekeeping].X)[0, 1] == pytest.approx(-0.7, abs=0.07)
        cells = from_module[from_module.obs["group"] == group]
        assert compute_rank_correlations(cells.X)[0, 1] == pytest.approx(-expected, abs=0.07)


def test_indefinite_matrix_is_replaced_by_nearest_correlation():
    # The example of Higham (2002), section 4.
    with pytest.warns(UserWarning, match="distance is 0.528"):
        adata = tc.sim.single(5, 3, coexpression=[[1, 1, 0], [1, 1, 1], [0, 1, 1]], rng=0)
    assert tc.get.true_coexpression(adata).iloc[0].tolist() == pytest.approx([1, 0.7607, 0.1573], abs=1e-3)


@pytest.mark.parametrize("simulate", [tc.sim.groups, tc.sim.tree])
def test_sizes_marker_counts_and_fold_changes_are_exact(simulate):
    adata = simulate(n_genes=400, sizes=[7, 1, 22], params=Params(n_markers=[3, 0, 5], fold_change=4), rng=0)
    markers = tc.get.true_markers(adata)
    assert adata.obs["group"].value_counts(sort=False).tolist() == [7, 1, 22]
    assert markers["group"].value_counts(sort=False).tolist() == [3, 0, 5]
    means = tc.get.true_means(adata, groupby="group")
    normalized = means.div(means.loc[:, ~adata.var["is_de"]].sum(axis=1), axis=0)
    for group, gene in zip(markers["group"], markers["gene"], strict=True):
        assert normalized.loc[group, gene] / normalized.drop(group)[gene].mean() == pytest.approx(4, rel=1e-4)


def test_sibling_leaves_are_more_similar():
    adata = tc.sim.tree(30, 20_000, rng=0)
    leaf_a, leaf_b, leaf_c = np.log(tc.get.true_means(adata, groupby="group").to_numpy())
    assert np.var(leaf_b - leaf_c) / np.var(leaf_a - leaf_b) < 0.9


def test_branches_continue_from_end_of_parent():
    branches = [Branch("leaf", "stem", 20), Branch("other", "stem", 20, alpha=9), Branch("stem", None, 10)]
    adata = tc.sim.trajectory(6000, 200, branches=branches, rng=0)
    obs = adata.obs
    assert (obs["pseudotime"] == obs["step"] + 10 * (obs["branch"] != "stem")).all()
    assert obs.groupby("branch", observed=True)["step"].mean().tolist() == pytest.approx([10.5, 18.5, 5.5], abs=0.7)

    log_means = np.log2(tc.get.true_means(adata))
    log_means = log_means.sub(log_means.loc[:, ~adata.var["is_de"]].mean(axis=1), axis=0)[obs["branch"] != "other"]
    speeds = np.abs(np.diff(log_means.groupby(obs["pseudotime"]).mean(), axis=0))
    assert speeds[:9].max() == pytest.approx(6 / 10, abs=1e-3)
    assert speeds[9:].max() == pytest.approx(6 / 20, abs=1e-3)
    assert (speeds.max(axis=0) > 1e-3).tolist() == adata.var["is_de"].tolist()


def test_conditions_change_listed_genes_in_selected_groups():
    adata = tc.sim.groups(600, 200, conditions=[Condition("drug", 20, 3, groups="group2")], batches=3, rng=0)
    obs = adata.obs
    truth = tc.get.true_markers(adata, of="condition")
    assert np.ptp(pd.crosstab(obs["group"], [obs["condition"], obs["batch"]]).to_numpy(), axis=1).max() <= 1
    assert sorted(truth["fold_change"].round(3)) == [0.333] * 10 + [3] * 10

    strata = [obs["batch"], obs["group"], obs["condition"]]
    log_means = np.log2(tc.get.true_means(adata)).groupby(strata, observed=True).mean()
    for group in ("group1", "group2"):
        actual = log_means.loc["batch2", group, "drug"] - log_means.loc["batch2", group, "control"]
        listed = truth[truth["group"] == group].set_index("gene")["log2_fold_change"]
        expected = listed.reindex(actual.index, fill_value=0)
        assert (actual - actual.median()).to_numpy() == pytest.approx(expected.to_numpy(), abs=1e-4)
    batch_effects = log_means.loc["batch1", "group1", "drug"] - log_means.loc["batch2", "group1", "drug"]
    assert batch_effects.std() * np.log(2) == pytest.approx(0.2, rel=0.2)


@pytest.mark.parametrize("design", [{}, {"batches": 2}, {"n_samples": 4, "variation": tc.sim.Variation(composition=0)}])
def test_abundance_changes_odds_and_keeps_totals(design, tmp_path):
    sizes = {"CD4+/T": 3000, "B": 2000, "NK": 1500, "DC": 1500}
    conditions = [
        Condition("drug", 0, abundance={"CD4+/T": 4, "B": 0.5}, proportion=0.5),
        Condition("knockout", 0, abundance={"NK": 0}),
    ]
    tc.sim.groups(sizes=sizes, n_genes=10, conditions=conditions, **design, rng=0).write_h5ad(tmp_path / "cells.h5ad")
    adata = ad.read_h5ad(tmp_path / "cells.h5ad")
    counts = pd.crosstab(adata.obs["condition"], adata.obs["group"])
    assert counts.sum().to_dict() == sizes
    assert counts.sum(axis=1).tolist() == pytest.approx([2000, 4000, 2000], abs=8)
    ratios = counts / counts.loc["control"]
    odds_ratios = ratios.div(ratios["DC"], axis=0).to_numpy().ravel()
    expected = [1, 1, 1, 1, 4, 0.5, 1, 1, 1, 1, 0, 1]
    assert odds_ratios == pytest.approx(expected, rel=0.03)

    truth = tc.get.true_abundance(adata[:10])
    assert truth["fold_change"].tolist() == expected
    fractions = counts.div(counts.sum(axis=1), axis=0).to_numpy().ravel()
    assert truth["fraction"].to_numpy() == pytest.approx(fractions, abs=0.003)
    assert tc.sim.redraw(adata).obs.equals(adata.obs)


def test_invalid_abundance_is_rejected():
    with pytest.raises(TypeError, match="`abundance` must map group names"):
        Condition(abundance=[2, 1])
    with pytest.raises(ValueError, match="`abundance` must be a number of at least 0, not -1"):
        Condition(abundance={"group1": -1})
    with pytest.raises(ValueError, match="`abundance` names the group 'B'"):
        tc.sim.groups(20, 10, conditions=[Condition(n_genes=0, abundance={"B": 2})])
    with pytest.raises(ValueError, match="`abundance` of 0 for every group"):
        tc.sim.single(20, 10, conditions=[Condition(n_genes=0, abundance={"all": 0})])
    with pytest.raises(ValueError, match="stores no true abundances"):
        tc.get.true_abundance(tc.sim.groups(20, 10))


def test_samples_and_batches_follow_requested_composition():
    batches = {"a": {"T": 3, "B": 1}, "b": {"T": 1, "B": 3}}
    options = {"sizes": {"T": 800, "B": 800}, "n_genes": 50, "batches": batches, "rng": 0}
    obs = tc.sim.groups(**options).obs
    assert pd.crosstab(obs["batch"], obs["group"])["T"].tolist() == [600, 200]

    obs = tc.sim.groups(n_samples=4, paired=True, conditions=[Condition(n_genes=5)], **options).obs
    assert obs["sample"].value_counts().between(195, 205).all()
    assert (obs.groupby("sample", observed=True)[["batch", "condition", "donor"]].nunique() == 1).all(axis=None)
    assert (pd.crosstab(obs["batch"], obs["condition"]) > 350).all(axis=None)
    with pytest.raises(ValueError, match="Pass `n_samples` too"):
        tc.sim.single(paired=True)


@pytest.mark.parametrize("noise", [Dropout(), Sequencing(output="reads")])
def test_counts_do_not_depend_on_threads_or_chunks(noise, monkeypatch):
    monkeypatch.setattr("truecounts._simulation.pipeline._BLOCKS_PER_CHUNK", 2)
    options = {"n_cells": 300, "n_genes": 9000, "coexpression": 0.5 + 0.5 * np.eye(70), "noise": noise, "rng": 2**70}
    with threadpool_limits(1):
        serial = tc.sim.groups(**options)
    with threadpool_limits(3):
        threaded = tc.sim.groups(**options)
        lazy = tc.sim.groups(**options, lazy=True)
    assert lazy.X.numblocks == (3, 1)
    assert_sparse_equal(threaded.X, serial.X)
    assert_sparse_equal(lazy.X.compute(), serial.X)
    assert_sparse_equal(lazy.layers["true_counts"].compute(), serial.layers["true_counts"])
    for adata in (serial, lazy):
        tc.sim.observe(adata, noise=noise, rng=1)
    assert_sparse_equal(lazy.layers["observed"].compute(), serial.layers["observed"])


def test_lazy_simulation_writes_to_disk_from_dask_cluster(tmp_path, monkeypatch):
    distributed = pytest.importorskip("distributed")
    monkeypatch.setattr("truecounts._simulation.pipeline._BLOCKS_PER_CHUNK", 1)
    options = {"host": "127.0.0.1", "dashboard_address": None, "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0"}}
    with distributed.LocalCluster(n_workers=2, threads_per_worker=1, **options) as cluster, distributed.Client(cluster):
        tc.sim.groups(120, 9000, rng=0, lazy=True).write_h5ad(tmp_path / "lazy.h5ad")
    assert_sparse_equal(ad.read_h5ad(tmp_path / "lazy.h5ad").X, tc.sim.groups(120, 9000, rng=0).X)


def test_noise_does_not_change_true_counts():
    noisy = tc.sim.groups(100, 300, rng=0)
    noiseless = tc.sim.groups(100, 300, noise=None, rng=0)
    assert_sparse_equal(noisy.layers["true_counts"], noiseless.X)
    assert not np.shares_memory(noiseless.X.data, noiseless.layers["true_counts"].data)


def test_very_large_counts_sum_to_library_size():
    adata = tc.sim.single(20, 100, params=Params(library_loc=30, outlier_prob=0), rng=0)
    assert adata.X.toarray().sum(axis=1) == pytest.approx(adata.obs["library_size"].to_numpy(), rel=0.2)


@settings(derandomize=True, deadline=None, max_examples=60)
@example(tc.sim.groups, 12, 40, Dropout(), Params(mean_shape=0.001))
@given(
    st.sampled_from(SIMULATORS),
    st.integers(1, 12),
    st.integers(1, 40),
    st.sampled_from([None, Dropout(), Dropout(corrected=True), Sequencing(), Sequencing(output="reads")]),
    st.builds(
        Params,
        library_loc=st.floats(-8, 9),
        # With a smaller shape, all means of a few genes can be below exp(-200), which is rejected.
        mean_shape=st.floats(0.01, 50),
        de_prob=st.sampled_from([0, 0.3, 1]),
        bcv_common=st.sampled_from([0, 3]),
        bcv_trend=st.sampled_from([0, 1]),
        bcv_df=st.sampled_from([1, 60]),
    ),
)
def test_small_simulations_have_integer_counts_and_valid_truth(simulate, n_cells, n_genes, noise, params):
    adata = simulate(n_cells, n_genes, params=params, noise=noise, batches=2, rng=0)
    assert adata.shape == (n_cells, n_genes)
    for counts in (adata.X, adata.layers["true_counts"]):
        assert counts.has_canonical_format
        assert ((counts.data >= 1) & (counts.data % 1 == 0)).all()
    expected_totals = tc.get.true_means(adata).sum(axis=1).to_numpy()
    assert expected_totals == pytest.approx(adata.obs["library_size"].to_numpy(), rel=1e-4)
    assert np.linalg.eigvalsh(tc.get.true_coexpression(adata)).min() > 0


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: tc.sim.groups(proportions=(0.5, 0.6)), "proportions"),
        (lambda: tc.sim.groups(proportions=(1.5, -0.5)), "proportions"),
        (lambda: tc.sim.groups(10, sizes=[3, 4]), "sizes"),
        (lambda: tc.sim.groups(0), "n_cells"),
        (lambda: tc.sim.groups(n_genes=2.5), "n_genes"),
        (lambda: tc.sim.groups(params=Params(de_loc=[1, 2])), "de_loc"),
        (lambda: tc.sim.groups(params=Params(n_markers=1000)), "n_markers"),
        (lambda: tc.sim.groups(conditions=[Condition(groups=["nobody"])]), "conditions"),
        (lambda: tc.sim.groups(batches=[0.2, 0.2]), "batches"),
        (lambda: tc.sim.groups(rng=-1), "rng"),
        (lambda: tc.sim.groups(noise=Dropout), "noise"),
        (lambda: tc.sim.groups(noise=Dropout(zero_share=0.1)), "zero_share"),
        (lambda: tc.sim.groups(noise=Dropout(zero_share=1)), "zero_share"),
        (lambda: tc.sim.groups(noise=Sequencing(gene_lengths=[500])), "gene_lengths"),
        (lambda: tc.sim.groups(noise=Sequencing(pcr_cycles=200)), "pcr_cycles"),
        (lambda: tc.sim.groups(noise=Sequencing(), params=Params(library_loc=25)), "library_loc"),
        (lambda: tc.sim.single(params=Params(library_loc=9000)), "library_loc"),
        (lambda: tc.sim.groups(params=Params(de_loc=1000)), "de_loc"),
        (lambda: tc.sim.single(n_genes=2, coexpression=np.eye(3)), "coexpression"),
        (lambda: tc.sim.single(coexpression=np.ones((2, 3))), "coexpression"),
        (lambda: tc.sim.single(coexpression=2 * np.eye(3)), "coexpression"),
        (lambda: tc.sim.single(coexpression="yes"), "coexpression"),
        (lambda: tc.sim.single(10**12), "n_cells"),
        (lambda: tc.sim.single(10**6, 10**6, params=Params(library_loc=15), coexpression=False), "lazy=True"),
        (lambda: tc.sim.tree(proportions=(0.5, 0.5)), "proportions"),
        *[(lambda text=text: tc.sim.tree(tree=text), "tree") for text in INVALID_TREES],
        (lambda: tc.sim.trajectory(branches=[Branch("a", "b"), Branch("b", "a")]), "branches.*cycle"),
        (lambda: tc.sim.trajectory(branches=[Branch("a", "missing")]), "branches"),
        (lambda: tc.sim.trajectory(branches=[Branch("a", proportion=0.5)]), "branches"),
        (lambda: Params(mean_shape=float("nan")), "mean_shape"),
        (lambda: Params(tree_marker_factor=0.1), "tree_marker_factor"),
        (lambda: Sequencing(output="counts"), "output"),
    ],
)
def test_invalid_argument_error_names_the_parameter(call, message):
    with pytest.raises((ValueError, TypeError, MemoryError), match=message):
        call()

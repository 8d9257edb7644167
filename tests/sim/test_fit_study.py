"""Twins of whole studies: the compositions of conditions, batches, and sample-level covariates."""

import anndata as ad
import numpy as np
import pandas as pd
import pytest
from synthetic import to_dense

import truecounts as tc

N_GENES = 200
N_CHANGED = 20


def draw_counts(cell_types, log_effects, rng):
    """Return counts for three very different types, with cells x genes of further effects."""
    log_profiles = np.random.default_rng(0).normal(0.5, 1, (3, N_GENES))
    means = np.exp(log_profiles[cell_types] + log_effects)
    adata = ad.AnnData(rng.poisson(means * rng.gamma(5, 0.2, means.shape)).astype(np.float32))
    adata.obs["cell_type"] = np.array(["A", "B", "C"])[cell_types]
    return adata


def simulate_batches(effect_std, seed=0):
    """Return two batches of opposite composition and their log fold changes. Only the first, shallower one has C."""
    rng = np.random.default_rng(seed)
    cell_types = np.repeat([0, 1, 2, 0, 1], [450, 50, 200, 50, 450])
    is_second = np.arange(len(cell_types)) >= 700
    log_fold_changes = rng.normal(0, effect_std, N_GENES)
    adata = draw_counts(cell_types, is_second[:, None] * (log_fold_changes + np.log(2)), rng)
    adata.obs["run"] = np.where(is_second, "run/2", "run/1")
    return adata, log_fold_changes


def compute_contrast(adata, first_mask, second_mask):
    """Return the centered log ratio of the true means of two sets of cells."""
    means = tc.get.true_means(adata)
    log_ratios = np.log(means[first_mask].mean() / means[second_mask].mean()).to_numpy()
    return log_ratios - log_ratios.mean()


@pytest.fixture(scope="module")
def batch_twin():
    return tc.sim.fit(simulate_batches(0.5)[0], groupby="cell_type", batch_key="run")


@pytest.mark.parametrize("effect_std", [0, 0.5])
def test_batch_effects_are_recovered_without_the_differences_in_composition(effect_std):
    reference, expected = simulate_batches(effect_std)
    twin = tc.sim.fit(reference, groupby="cell_type", batch_key="run")
    adata = twin.sample(batches={"run/1": 0.5, "run/2": 0.5}, rng=0)
    is_second = adata.obs["batch"] == "run/2"
    for group in "ABC":  # C takes the effect that the other types show.
        in_group = adata.obs["group"] == group
        actual = compute_contrast(adata, in_group & is_second, in_group & ~is_second)
        assert np.std(actual - expected) < (0.14 if effect_std else 0.06)


def test_batches_keep_their_compositions_and_depths(batch_twin, tmp_path):
    reference, _ = simulate_batches(0.5)
    batch_twin.save(tmp_path / "twin")
    adata = tc.sim.Twin.load(tmp_path / "twin").sample(rng=0)
    expected_table = pd.crosstab(reference.obs["run"], reference.obs["cell_type"])
    assert pd.crosstab(adata.obs["batch"], adata.obs["group"]).to_numpy().tolist() == expected_table.to_numpy().tolist()
    expected_depths = pd.Series(reference.X.sum(axis=1)).groupby(reference.obs["run"].to_numpy()).mean()
    actual_depths = pd.Series(to_dense(adata.X).sum(axis=1)).groupby(np.asarray(adata.obs["batch"])).mean()
    assert actual_depths.to_numpy() == pytest.approx(expected_depths.to_numpy(), rel=0.04)

    adata.write_h5ad(tmp_path / "cells.h5ad")
    assert (tc.sim.redraw(ad.read_h5ad(tmp_path / "cells.h5ad")).X != adata.X).nnz == 0


def test_fitted_batches_can_be_selected_replaced_and_balanced(batch_twin):
    assert set(batch_twin.sample(60, batches={"run/2": 1}, rng=0).obs["batch"]) == {"run/2"}
    assert "batch" not in batch_twin.sample(60, batches=1, rng=0).obs
    assert batch_twin.sample(60, batches=3, rng=0).obs["batch"].nunique() == 3
    with pytest.raises(ValueError, match=r"`batches` must be one of \['run/1', 'run/2'\], not 'run3'"):
        batch_twin.sample(batches={"run/1": 0.5, "run3": 0.5})

    control = batch_twin.without_differences().sample(rng=0)
    fractions = pd.crosstab(control.obs["batch"], control.obs["group"], normalize="index").to_numpy()
    assert fractions[0] == pytest.approx(fractions[1], abs=0.01)
    in_batch = control.obs["batch"] == "run/1"
    group_masks = [in_batch & (control.obs["group"] == group) for group in "AB"]
    assert np.abs(compute_contrast(control, *group_masks)).max() < 1e-3
    assert compute_contrast(control, in_batch, ~in_batch).std() > 0.3


@pytest.mark.parametrize("sample_key", [None, "donor"])
def test_each_condition_keeps_its_proportions(sample_key):
    rng = np.random.default_rng(0)
    donors = np.arange(1200) // 150
    is_case = donors >= 4
    cell_types = np.where(is_case, np.resize([0, 1, 2, 2, 0], 1200), np.resize([0, 1], 1200))
    reference = draw_counts(cell_types, 0, rng)
    reference.obs = reference.obs.assign(donor=donors, arm=np.where(is_case, "infected", "healthy"))
    twin = tc.sim.fit(reference, groupby="cell_type", sample_key=sample_key, condition_key="arm")

    def compute_fractions(adata):
        return pd.crosstab(adata.obs["condition"], adata.obs["group"], normalize="index", dropna=False).to_numpy()

    adata = twin.sample(rng=0)
    expected = np.array([[0.5, 0.5, 0], [0.4, 0.2, 0.4]])
    assert compute_fractions(adata) == pytest.approx(expected, abs=0.01)
    truth = tc.get.true_abundance(adata)
    assert truth["fraction"].to_numpy() == pytest.approx(expected.ravel(), abs=0.002)
    assert truth["fold_change"].tolist() == pytest.approx([1, 1, 1, 0.8, 0.4, np.inf])

    expanded = tc.sim.Condition("treated", n_genes=0, abundance={"B": 3})
    adata = twin.sample(conditions=["infected", expanded], rng=0)
    assert compute_fractions(adata) == pytest.approx(np.array([[0.4, 0.2, 0.4], [2 / 7, 3 / 7, 2 / 7]]), abs=0.01)
    assert np.ptp(compute_fractions(twin.without_differences().sample(rng=0)), axis=0).max() < 0.06
    assert twin.sample(sizes=[20, 20, 20], conditions=["healthy"], rng=0).n_obs == 60


def simulate_study(seed=0):
    """Return 24 donors of 60 cells. The arm, the age, the sex and the site each change 20 genes, in that order.

    The age and the site are both associated with the arm.
    """
    rng = np.random.default_rng(seed)
    is_case = np.arange(24) >= 12
    ages = 50 + 10 * is_case + rng.normal(0, 8, 24)
    is_male = np.arange(24) % 2 == 1
    at_north = np.where(is_case, np.arange(24) % 12 < 9, np.arange(24) % 12 < 3)
    factors = np.column_stack([is_case, (ages - 55) / 20, is_male, at_north])
    log_effects = rng.normal(0, 0.15, (24, N_GENES))
    log_effects[:, : 4 * N_CHANGED] += np.repeat(factors, N_CHANGED, axis=1) * np.resize([1, -1], 4 * N_CHANGED)
    donors = np.repeat(np.arange(24), 60)
    adata = draw_counts(np.arange(len(donors)) % 2, log_effects[donors], rng)
    adata.obs = adata.obs.assign(
        donor=donors,
        arm=np.where(is_case, "treated", "control")[donors],
        age=ages[donors],
        sex=np.where(is_male, "m", "f")[donors],
        site=np.where(at_north, "north", "south")[donors],
    )
    return adata


def test_covariates_and_batches_are_separated_from_conditions_and_donors(tmp_path):
    reference = simulate_study()
    keys = {"groupby": "cell_type", "sample_key": "donor", "condition_key": "arm", "batch_key": "site"}
    tc.sim.fit(reference, **keys, covariates=["age", "sex"]).save(tmp_path / "twin")
    twin = tc.sim.Twin.load(tmp_path / "twin")
    adata = twin.sample(rng=0)

    def select_genes(table):
        return set(table.loc[table["log2_fold_change"].abs() > 0.7, "gene"].astype(int))

    assert len(select_genes(tc.get.true_markers(adata, of="condition")) ^ set(range(20))) <= 3
    trends = tc.get.true_markers(adata, of="trend").query("fold_change > 2")
    assert len(select_genes(trends.query("trend == 'age'")) ^ set(range(20, 40))) <= 4
    assert len(select_genes(trends.query("trend == 'sex'")) ^ set(range(40, 60))) <= 3
    site_effects = np.abs(np.diff(twin.model.batch_model.effects, axis=0)).mean(axis=(0, 1))
    assert site_effects[60:80].mean() == pytest.approx(1, abs=0.2)
    assert site_effects[:60].mean() < 0.1
    block_stds = twin.model.donor_model.gene_stds.reshape(2, -1, N_CHANGED).mean(axis=(0, 2))
    assert block_stds == pytest.approx(np.full(10, 0.15), abs=0.08)  # Left in, an effect would give 0.5.

    samples = adata.obs[["sample", "condition", "batch", "age", "sex"]].drop_duplicates()
    assert len(samples) == 24
    assert set(samples.query("condition == 'treated'")["age"]) == set(reference.obs.query("arm == 'treated'")["age"])
    counts = to_dense(adata.X)[:, 40:60:2].sum(axis=1)
    is_male = adata.obs["sex"] == "m"
    assert np.log(counts[is_male].mean() / counts[~is_male].mean()) == pytest.approx(1, abs=0.25)
    adata.write_h5ad(tmp_path / "cells.h5ad")

    paired = twin.sample(240, n_samples=6, paired=True, conditions=[tc.sim.Condition(n_genes=0, name="drug")], rng=0)
    assert len(paired.obs[["donor", "age", "sex"]].drop_duplicates()) == 6
    assert tc.get.true_markers(twin.without_differences().sample(240, rng=0), of="trend").empty


def test_samples_may_span_batches():
    reference, expected = simulate_batches(0.5)
    reference.obs["donor"] = np.arange(reference.n_obs) % 4
    adata = tc.sim.like(reference, groupby="cell_type", sample_key="donor", batch_key="run", rng=0)
    assert (pd.crosstab(adata.obs["sample"], adata.obs["batch"]) > 0).all(axis=None)
    is_second = adata.obs["batch"] == "run/2"
    in_group = adata.obs["group"] == "A"
    assert np.std(compute_contrast(adata, in_group & is_second, in_group & ~is_second) - expected) < 0.15


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"condition_key": "arm", "batch_key": "arm"}, "`batch_key` is confounded with `condition_key`"),
        ({"sample_key": "donor", "batch_key": "donor"}, "no condition has two samples"),
        ({"sample_key": "donor", "condition_key": "arm", "covariates": "arm"}, r"obs\['arm'\] is constant, or conf"),
        ({"sample_key": "donor", "batch_key": "site", "covariates": "site"}, r"obs\['site'\] is constant, or conf"),
        ({"sample_key": "donor", "covariates": "cell_type"}, "must be constant within each sample"),
        ({"covariates": "sex"}, "must be constant within each sample"),
        ({"condition_key": "arm", "covariates": "arm"}, "constant within each condition and batch"),
        ({"batch_key": "lane"}, "lane"),
    ],
)
def test_inestimable_designs_are_rejected(options, message):
    with pytest.raises((ValueError, KeyError), match=message):
        tc.sim.fit(simulate_study(), **options)

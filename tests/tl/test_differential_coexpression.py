import numpy as np
import pandas as pd
import pytest
from synthetic_coexpression import make_module_adata, simulate_module_counts

import truecounts as tc


def compute_module_pvalues(adata, **options):
    table = tc.tl.differential_coexpression(adata, "condition", modules="module", **options)
    return table.set_index("module")["pvalue"]


def simulate_paired_donors(seed):
    """Return six donors whose first module differs in correlation, and is stronger by 0.2 in the second condition."""
    samples = [
        simulate_module_counts(1200, correlation + 0.2 * condition, 100 * seed + 10 * condition + donor)
        for condition in (0, 1)
        for donor, correlation in enumerate(np.linspace(0.05, 0.6, 6))
    ]
    return make_module_adata(samples, condition=np.arange(12) // 6, donor=np.arange(12) % 6, sample=np.arange(12))


@pytest.fixture
def three_conditions():
    samples = [simulate_module_counts(n_cells, 0, seed=n_cells) for n_cells in (200, 201, 8)]
    return make_module_adata(samples, condition=["a", "b", "c"])


def test_change_in_correlation_is_detected_but_not_in_depth_or_means(caplog):
    samples = [simulate_module_counts(3000, 0, 0), simulate_module_counts(3000, 0.7, 1, depth=0.5, mean_shift=0.4)]
    adata = make_module_adata(samples, condition=["control", "treated"])
    table = tc.tl.differential_coexpression(adata, "condition")
    is_changed = (table["gene1"].astype(int) < 12) & (table["gene2"].astype(int) < 12)
    assert (table["fdr"][is_changed] < 0.05).mean() > 0.9
    assert table["difference"][is_changed].mean() == pytest.approx(0.66, abs=0.1)
    assert (table["pvalue"][~is_changed] < 0.05).mean() == pytest.approx(0.05, abs=0.015)
    assert "taken as independent" in caplog.text
    module_pvalues = compute_module_pvalues(adata)
    assert module_pvalues["first"] < 1e-4
    assert module_pvalues["second"] > 0.01


def test_samples_are_the_replicates_and_pairing_increases_power():
    # One p-value of the unchanged module is below 0.05 in 5% of datasets, so the medians of three are compared.
    datasets = [simulate_paired_donors(seed) for seed in range(3)]
    paired = [compute_module_pvalues(adata, sample_key="donor") for adata in datasets]
    unpaired = [compute_module_pvalues(adata, sample_key="sample") for adata in datasets]
    assert np.median([pvalues["first"] for pvalues in paired]) < 0.01
    assert np.median([pvalues["second"] for pvalues in paired]) > 0.05
    assert np.median([pvalues["first"] for pvalues in unpaired]) > 0.05


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "Name two"),
        ({"conditions": ["a", "c"]}, "has 8 cells"),
        ({"conditions": ["a", "b"], "sample_key": "condition"}, "2 replicates"),
    ],
)
def test_invalid_comparison_raises(three_conditions, options, message):
    with pytest.raises(ValueError, match=message):
        tc.tl.differential_coexpression(three_conditions, "condition", **options)


def test_gene_undetected_in_one_condition_has_no_pvalues(three_conditions):
    three_conditions.X[:200, 0] = 0
    table = tc.tl.differential_coexpression(three_conditions, "condition", conditions=["b", "a"])
    assert (table["pvalue"].isna() == (table["gene1"] == "0")).all()
    assert len(table) == 200 * 199 / 2


def test_module_correlation_matches_its_closed_form_at_any_depth():
    # With low counts, the dispersions of a fold of 40 cells are below their standard errors.
    tables = []
    for seed in range(8):
        samples = [simulate_module_counts(400, 0.3, seed), simulate_module_counts(400, 0.3, seed + 100, depth=0.15)]
        adata = make_module_adata(samples, condition=["deep", "shallow"])
        tables.append(tc.tl.differential_coexpression(adata, "condition", modules="module").set_index("module"))
    table = pd.concat(tables)
    expected = np.expm1(0.36 * 0.6) / np.expm1(0.36)
    assert table.loc["second", "correlation_deep"].mean() == pytest.approx(expected, abs=0.1)
    assert table.loc["second", "correlation_shallow"].mean() == pytest.approx(expected, abs=0.1)
    assert (table["pvalue"] < 0.05).sum() <= 3


@pytest.mark.parametrize("mask_var", [None, np.arange(200) % 12 == 0], ids=["no module", "one gene of each"])
def test_missing_modules_raise(three_conditions, mask_var):
    if mask_var is None:
        three_conditions.var["module"] = pd.Categorical([None] * 200)
    with pytest.raises(ValueError, match="modules='module' has no module"):
        tc.tl.differential_coexpression(three_conditions, "condition", modules="module", mask_var=mask_var)

import anndata as ad
import dask.array as da
import numpy as np
import pandas as pd
import pytest
import scanpy as sc
from synthetic_studies import draw_sample_means, make_bulk, make_cells_from_counts, simulate_cells

import truecounts as tc


def compare_expression(adata, **options):
    return tc.tl.compare_expression(adata, "arm", **{"sample_key": "donor"} | options)


def compare_abundance(adata, **options):
    return tc.tl.compare_abundance(adata, "arm", **{"sample_key": "donor", "groupby": "cell_type"} | options)


def get_discoveries(table, column="gene"):
    return set(table.loc[table["fdr"] < 0.05, column].astype(int))


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(scope="module")
def expected_table():
    return compare_expression(simulate_cells(), groupby="cell_type")


def test_changes_are_found_in_their_own_type(expected_table):
    assert list(expected_table) == [
        *("group", "gene", "condition", "log2_fold_change", "ci_lower", "ci_upper", "mean_count", "pvalue", "fdr")
    ]
    by_type = dict(list(expected_table.groupby("group", observed=True)))
    assert len(get_discoveries(by_type["A"])) <= 1
    assert len(get_discoveries(by_type["B"]) ^ set(range(10))) <= 2
    adata = simulate_cells()
    totals = adata[adata.obs["cell_type"] == "B"].to_df().sum()
    np.testing.assert_allclose(by_type["B"]["mean_count"], totals[by_type["B"]["gene"]] / 8)


@pytest.mark.parametrize(
    ("design", "n_samples", "median_count"),
    [("unpaired", 6, 50), ("unpaired", 12, 3), ("unpaired", 60, 50), ("paired", 10, 50), ("numeric", 10, 50)],
)
def test_pvalues_and_intervals_are_calibrated(rng, design, n_samples, median_count):
    n_genes = 8000
    means = draw_sample_means(n_samples, n_genes, rng, median_count=median_count)
    values = np.arange(n_samples) // (n_samples // 2)
    obs = {}
    if design == "paired":
        obs["donor"] = np.arange(n_samples) % (n_samples // 2)
        means *= rng.lognormal(0, 0.7, means.shape)[obs["donor"]]
    elif design == "numeric":
        values = obs["arm"] = rng.uniform(1, 3, n_samples)
    effects = np.where(np.arange(n_genes) < 800, np.resize([1.5, -1.5], n_genes), 0)
    table = compare_expression(make_bulk(rng.poisson(means * 2 ** np.outer(values, effects)), **obs))

    effects = effects[table["gene"].astype(int)]
    null_pvalues = table["pvalue"][effects == 0]
    assert 0.038 < (null_pvalues < 0.05).mean() < 0.06
    assert (null_pvalues < 0.005).mean() < 0.009
    assert 0.92 < ((table["ci_lower"] < effects) & (effects < table["ci_upper"]))[effects != 0].mean() < 0.98
    assert np.median((table["log2_fold_change"] / effects)[effects != 0]) == pytest.approx(1, abs=0.06)
    assert ((table["pvalue"] < 0.05) != (table["ci_lower"] * table["ci_upper"] > 0)).mean() < 0.002


@pytest.mark.parametrize("n_samples", [6, 40])
@pytest.mark.parametrize("case", ["outlier", "one donor", "one pair", "noisy donor", "depth", "dominant gene"])
def test_artifacts_make_no_discovery(rng, n_samples, case):
    means = draw_sample_means(n_samples, 1000, rng)
    n_treated = n_samples // 2
    obs = {}
    if case == "outlier":
        means[-1, :100] *= 300
    elif case in ("one donor", "one pair"):
        means[:, :100] = 0.3
        means[-1, :100] = 1000
        if case == "one pair":
            obs["donor"] = np.arange(n_samples) % n_treated
            means[n_treated - 1, :100] = 100
    elif case == "noisy donor":
        means[-1] *= rng.lognormal(0, 1.5, 1000)
    elif case == "depth":
        means[n_treated:] /= 20
    else:
        means[n_treated:, 0] = 3 * means[n_treated:].sum(axis=1)
    discoveries = get_discoveries(compare_expression(make_bulk(rng.poisson(means), **obs)))
    assert len(discoveries - {0} if case == "dominant gene" else discoveries) <= 1


def test_many_increases_do_not_lower_the_other_genes(rng):
    means = draw_sample_means(16, 1500, rng)
    means[8:, :500] *= 3
    table = compare_expression(make_bulk(rng.poisson(means)))
    assert abs(table["log2_fold_change"][table["gene"].astype(int) >= 500].median()) < 0.06


def test_gene_that_is_absent_from_the_reference_has_a_lower_bound(rng):
    means = draw_sample_means(8, 300, rng)
    means[:, 0] = np.repeat([0, 100], 4)
    row = compare_expression(make_bulk(rng.poisson(means))).set_index("gene").loc["0"]
    assert row["fdr"] < 0.01
    assert 4 < row["ci_lower"] < row["log2_fold_change"] < row["ci_upper"] < np.inf


@pytest.mark.parametrize("dtype", [str, int])
def test_covariate_removes_its_effect(rng, dtype):
    site = np.repeat([0, 1, 0, 1], [10, 2, 2, 10]) if dtype is str else np.arange(24) * 5 % 12 + np.arange(24)
    means = draw_sample_means(24, 600, rng)
    means[:, :150] *= 3.0 ** np.outer(site / site.std(), np.resize([1, -1], 150))
    means[12:, -30:] *= 8
    adata = make_bulk(rng.poisson(means), site=site.astype(dtype))
    assert len(get_discoveries(compare_expression(adata)) & set(range(150))) > 20
    discoveries = get_discoveries(compare_expression(adata, covariates="site"))
    assert len(discoveries & set(range(150))) <= 3
    assert len(discoveries & set(range(570, 600))) >= 20


def test_each_level_is_compared_with_the_reference(rng):
    means = draw_sample_means(15, 300, rng)
    means[:5, :10] *= 8
    means[10:, 10:20] *= 8
    table = compare_expression(make_bulk(rng.poisson(means), arm=np.repeat([0.5, 1, 2], 5)), reference=1)
    assert table["condition"].cat.categories.tolist() == ["0.5", "2.0"]
    for condition, genes in ("0.5", range(10)), ("2.0", range(10, 20)):
        assert len(get_discoveries(table[table["condition"] == condition]) ^ set(genes)) <= 3


@pytest.mark.parametrize("donor_correlation", [0, 0.95])
def test_other_types_add_power_only_if_they_are_independent_evidence(rng, donor_correlation):
    scores = donor_correlation**0.5 * rng.normal(size=(8, 2000))
    scores = scores + (1 - donor_correlation) ** 0.5 * rng.normal(size=(5, 8, 2000))
    means = 100 * np.exp(rng.lognormal(np.log(0.3), 0.5, 2000) * scores)
    means[:, 4:, :200] *= np.resize([2, 0.5], 200)
    donors = np.arange(40) % 8
    adata = make_bulk(rng.poisson(means).reshape(40, -1), donor=donors, arm=donors >= 4, cell_type=np.arange(40) // 8)
    table = compare_expression(adata, groupby="cell_type")
    is_changed = table["gene"].astype(int) < 200
    assert (table["pvalue"][~is_changed] < 0.01).mean() < 0.015
    if not donor_correlation:
        separate = pd.concat(compare_expression(adata[8 * index : 8 * index + 8]) for index in range(5))
        assert (table["fdr"] < 0.05).sum() > 1.3 * (separate["fdr"] < 0.05).sum()


@pytest.mark.parametrize("case", ["dense", "csc", "backed", "dask", "log", "layer", "reversed", "empty cells"])
def test_containers_and_scales_agree(expected_table, case, tmp_path):
    adata = simulate_cells()
    options = {}
    if case in ("dense", "csc"):
        adata.X = adata.X.toarray() if case == "dense" else adata.X.tocsc()
    elif case == "backed":
        adata.write_h5ad(tmp_path / "cells.h5ad")
        adata = ad.read_h5ad(tmp_path / "cells.h5ad", backed="r")
    elif case == "dask":
        adata.X = da.from_array(adata.X.toarray(), chunks=(70, -1))
    elif case == "log":
        sc.pp.normalize_total(adata)
        sc.pp.log1p(adata)
    elif case == "layer":
        adata.layers["counts"] = adata.X
        adata.X = -adata.X
        options["layer"] = "counts"
    elif case == "reversed":
        adata = adata[::-1]
    else:
        empty = adata[:20].copy()
        empty.X = 0 * empty.X
        adata = ad.concat([adata, empty], index_unique="-", keys=["a", "b"])
    pd.testing.assert_frame_equal(compare_expression(adata, groupby="cell_type", **options), expected_table, atol=1e-3)
    if adata.isbacked:
        adata.file.close()


def test_order_of_genes_has_no_effect(rng):
    adata = make_bulk(rng.poisson(draw_sample_means(8, 1500, rng, median_count=2)))
    expected, actual = (compare_expression(data).set_index("gene").sort_index() for data in (adata, adata[:, ::-1]))
    pd.testing.assert_frame_equal(actual, expected, atol=1e-3)


@pytest.mark.parametrize("case", ["mask", "raw"])
def test_gene_subset_keeps_its_estimates(expected_table, case):
    adata = simulate_cells()
    adata.raw = adata
    is_selected = np.arange(adata.n_vars) < 12
    if case == "mask":
        table = compare_expression(adata, groupby="cell_type", mask_var=is_selected)
    else:
        table = compare_expression(adata[:, is_selected], groupby="cell_type")
    expected = expected_table[expected_table["gene"].astype(int) < 12].reset_index(drop=True)
    pd.testing.assert_frame_equal(table.drop(columns="fdr"), expected.drop(columns="fdr"))


def test_few_genes_and_untestable_types_are_logged(caplog):
    adata = simulate_cells()[:, :50].copy()
    adata.obs.loc[(adata.obs["cell_type"] == "B") & (adata.obs["donor"] > 4), "cell_type"] = "A"
    assert compare_expression(adata, groupby="cell_type")["group"].cat.categories.tolist() == ["A"]
    assert "not tested in 'B', because 'treated' has 1 sample(s)" in caplog.text
    assert "only 50 detected genes" in caplog.text


@pytest.mark.parametrize("seed", [*range(12), 91, 129, 243])
def test_random_small_designs_give_valid_results_or_a_clear_error(seed):
    rng = np.random.default_rng(seed)
    n_rows = 2 * rng.integers(3, 15)
    counts = rng.poisson(rng.lognormal(rng.uniform(-2, 8), rng.uniform(0, 4), (n_rows, rng.integers(2, 30))))
    counts *= rng.random(counts.shape) < rng.uniform(0.3, 1.2)
    donors = rng.integers(rng.integers(3, 12), size=n_rows)
    arms = rng.integers(rng.integers(2, 4), size=n_rows)
    columns = {"donor": donors, "arm": arms, "site": donors % 3 == 0, "age": donors**2}
    options = {"covariates": ["site", "age"][: rng.integers(3)], "reference": rng.choice([None, arms[0]])}
    bulk = make_bulk(counts, cell_type=rng.random(n_rows) < 0.2, **columns)
    cells = make_cells_from_counts(np.minimum(counts, 100), **columns)
    for compare, adata in (compare_expression, bulk), (compare_abundance, cells):
        try:
            table = compare(adata, groupby="cell_type", **options)
        except ValueError as error:
            table = str(error)
        if isinstance(table, str):
            assert table.startswith(("Cannot compare", "Nothing can be tested", "`condition_key`", "`groupby"))
            continue
        assert np.isfinite(table.select_dtypes("number")).all(axis=None)
        assert table["pvalue"].between(0, 1).all()
        assert table["log2_fold_change"].between(table["ci_lower"], table["ci_upper"]).all()


def test_imputed_values_are_rejected():
    adata = simulate_cells()
    tc.pp.denoise(adata, groupby="cell_type")
    with pytest.raises(ValueError, match="imputed values"):
        compare_expression(adata, layer="denoised")


@pytest.mark.parametrize("compare", [compare_expression, compare_abundance])
@pytest.mark.parametrize(
    ("columns", "options", "message"),
    [
        ({}, {"sample_key": "arm"}, r"`sample_key`='arm': 'control' has 1 sample\(s\)"),
        ({"arm": "same"}, {}, r"obs\['arm'\] has only \['same'\]"),
        ({"arm": 1.0}, {}, "a slope needs 2 replicates"),
        ({"arm": np.arange(480.0)}, {}, "describes cells and not samples"),
        ({"arm": np.inf}, {}, "infinite values"),
        ({}, {"reference": "ctrl"}, "`reference`='ctrl' is not in"),
        (
            {"site": lambda obs: obs["arm"], "sex": lambda obs: obs["donor"] % 2},
            {"covariates": ["sex", "site"]},
            r"'arm' is confounded with the covariates \['site'\]",
        ),
        ({}, {"covariates": "cell_type"}, r"obs\['cell_type'\] varies within the sample '\d' of 'donor'"),
        ({"age": np.nan}, {"covariates": "age"}, "missing values"),
    ],
)
def test_invalid_designs_raise(compare, columns, options, message):
    adata = simulate_cells()
    adata.obs = adata.obs.assign(**columns)
    with pytest.raises(ValueError, match=message):
        compare(adata, **options)


def test_groups_that_leave_nothing_to_compare_raise():
    adata = simulate_cells()
    with pytest.raises(ValueError, match="Nothing can be tested"):
        compare_expression(adata, groupby="arm")
    with pytest.raises(ValueError, match="has one label"):
        compare_abundance(adata[adata.obs["cell_type"] == "A"])


def draw_cell_counts(rng, n_samples, fold_changes, n_cells=500):
    weights = np.geomspace(1, 0.1, len(fold_changes)) * rng.lognormal(0, 0.25, (n_samples, len(fold_changes)))
    weights[n_samples // 2 :] *= fold_changes
    return rng.multinomial(n_cells, weights / weights.sum(axis=1, keepdims=True))


@pytest.mark.parametrize("n_types", [3, 12])
def test_expanding_type_leaves_the_others_unchanged(rng, n_types):
    fold_changes = np.where(np.arange(n_types) == 0, 5, 1)
    tables = [compare_abundance(make_cells_from_counts(draw_cell_counts(rng, 12, fold_changes))) for _ in range(30)]
    table = pd.concat(tables)
    changed = table[table["group"] == "0"]
    others = table[table["group"] != "0"]
    assert (changed["fdr"] < 0.05).mean() > 0.9
    assert changed["log2_fold_change"].mean() == pytest.approx(np.log2(5), abs=0.2)
    assert (others["fraction_condition"] < others["fraction_reference"]).mean() > 0.9
    assert (others["pvalue"] < 0.05).mean() < (0.09 if n_types > 3 else 0.17)


def test_abundance_with_zero_counts_and_pairs(rng):
    counts = draw_cell_counts(rng, 10, [1, 1, 1, 1, 1])
    counts[:5, 3] = 0
    counts[:, 4] = [0] * 9 + [50]
    table = compare_abundance(make_cells_from_counts(counts, donor=np.arange(10) % 5))
    assert get_discoveries(table, "group") == {3}
    assert np.isfinite(table.select_dtypes("number")).all(axis=None)
    row = table.set_index("group").loc["3"]
    assert row["fraction_reference"] == 0
    assert row["fraction_condition"] == pytest.approx((counts[5:, 3] / counts[5:].sum(axis=1)).mean())


def test_abundance_slope_with_a_covariate(rng):
    ages = rng.uniform(20, 80, 30)
    sexes = np.where(ages + rng.normal(0, 15, 30) > 50, "f", "m")
    weights = rng.lognormal(0, 0.15, (30, 8))
    weights[:, 0] *= 2 ** (0.03 * (ages - 50))
    weights[sexes == "f", 1] *= 3
    adata = make_cells_from_counts(rng.poisson(100 * weights), arm=ages, sex=sexes)
    table = compare_abundance(adata, covariates=["sex"]).set_index("group")
    assert table.loc["0", "log2_fold_change"] == pytest.approx(0.03, abs=0.01)
    assert table.loc["1", "pvalue"] > 0.01
    assert compare_abundance(adata).set_index("group").loc["1", "pvalue"] < 0.01

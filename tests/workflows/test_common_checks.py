"""Every public analysis against every nuisance: it must find nothing in a null, and still find a true effect.

To register a function of `tl` or `pp`, decorate a function that calls it with `register_analysis`. That function
receives the dataset and the batch options, and returns the `Findings`. If it reads a stored result, it does so from
`reload_if_requested(adata)`. The datasets have these annotations:

- `obs["group"]`: two halves of the cells, which the nuisances treat differently. Under the effect, they differ in the
  genes `var["is_marker"]`, and those of `var["module"]` are correlated. They serve as cell types or as conditions.
- `obs["sample"]`: four replicates in each group.
- `obs["subtype"]`: labels without any expression. Under the effect, `"expanding"` is more abundant in one group.
"""

import inspect
from collections.abc import Callable
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import anndata as ad
import numpy as np
import pandas as pd
import pytest
import scanpy as sc
from scipy import sparse, stats
from sklearn.metrics import adjusted_rand_score
from synthetic import to_dense

import truecounts as tc

N_CELLS = 300
N_GENES = 200
N_MODULE_GENES = 20
FDR_LEVEL = 0.01  # A valid test then has a false discovery in 1 of 100 nulls, and rarely more than one.
MAX_FALSE_PROPORTION = 0.1  # Of the discoveries in a positive control.
DOMINANT_GENE = "dominant"

EXEMPT_FUNCTIONS: dict[str, str] = {}  # From a name, such as "tl.example", to the reason that it cannot be checked.


# Datasets


@cache
def simulate_cells(*, has_markers, has_module, seed):
    params = tc.sim.Params(
        library_loc=7.6,
        mean_shape=3,
        outlier_prob=0,
        bcv_common=0.7,
        bcv_trend=0,
        n_markers=12,
        fold_change=10 if has_markers else 1 + 1e-6,  # It must exceed 1.
    )
    coexpression = np.full((N_MODULE_GENES, N_MODULE_GENES), 0.7 * has_module)
    np.fill_diagonal(coexpression, 1)
    return tc.sim.groups(
        N_CELLS, N_GENES, proportions=2, params=params, coexpression=coexpression, noise=None, rng=seed
    )


def make_dataset(*, has_effect, has_shared_module, seed):
    """Return a dataset. The effect adds the module to both groups or, if the null shares it, removes it from one."""
    first = simulate_cells(has_markers=has_effect, has_module=has_effect or has_shared_module, seed=seed)
    second = simulate_cells(has_markers=has_effect, has_module=has_effect != has_shared_module, seed=seed)
    group_codes = first.obs["group"].cat.codes.to_numpy()
    adata = ad.AnnData(sparse.csr_matrix(np.where(group_codes[:, None], to_dense(second.X), to_dense(first.X))))
    adata.var_names = first.var_names
    adata.var["is_marker"] = first.var["marker_of"].notna() & has_effect
    adata.var["is_first_marker"] = first.var["marker_of"] == "group1"
    adata.var["module"] = pd.Categorical(np.where(np.arange(N_GENES) < N_MODULE_GENES, "module", None))

    rng = np.random.default_rng(seed)
    adata.obs["group"] = first.obs["group"].array
    adata.obs["sample"] = pd.Categorical((4 * group_codes + rng.integers(4, size=N_CELLS)).astype(str))
    is_expanding = rng.random(N_CELLS) < np.where(has_effect & (group_codes == 1), 0.6, 0.15)
    adata.obs["subtype"] = pd.Categorical(np.where(is_expanding, "expanding", rng.choice(list("abcd"), N_CELLS)))
    return adata


# Nuisances. Each returns a changed dataset, in which the truth about all genes but `DOMINANT_GENE` is the same.


def is_in_second_group(adata):
    return adata.obs["group"].cat.codes.to_numpy() == 1


def thin_counts(adata, fractions, rng):
    adata.X = sparse.csr_matrix(rng.binomial(to_dense(adata.X).astype(int), fractions), dtype=np.float32)
    return adata


def thin_one_group(adata, rng):
    return thin_counts(adata, np.where(is_in_second_group(adata), 0.2, 1)[:, None], rng)


def thin_to_low_counts(adata, rng):
    return thin_counts(adata, 0.15, rng)


def add_dominant_gene(adata, rng):
    """Add a gene that has 60% of the second group's molecules on average, as hemoglobin or insulin do."""
    means = np.ravel(adata.X.sum(axis=1)) * np.where(is_in_second_group(adata), 1.5, 0.05)
    gene = ad.AnnData(sparse.csr_matrix(rng.poisson(means * rng.gamma(4, 1 / 4, N_CELLS))[:, None], dtype=np.float32))
    gene.var = pd.DataFrame({"is_marker": False, "is_first_marker": False}, [DOMINANT_GENE])
    return ad.AnnData(sparse.hstack([adata.X, gene.X], "csr"), adata.obs, pd.concat([adata.var, gene.var]))


def subset_genes(adata, rng):
    """Follow scanpy's tutorial, with a subset whose total differs between the groups under the effect."""
    sc.pp.normalize_total(adata)
    sc.pp.log1p(adata)
    adata.raw = adata
    is_random_gene = (rng.random(N_GENES) < 0.35) & ~adata.var["is_marker"]
    return adata[:, adata.var["is_first_marker"] | adata.var["module"].notna() | is_random_gene].copy()


def amplify_to_reads(adata, rng):
    """Keep a third of the molecules, and give each a geometric number of reads with a mean of 50."""
    molecules = thin_counts(adata, 1 / 3, rng).X
    molecules.data += rng.negative_binomial(molecules.data, 1 / 50)
    return adata


def add_random_batch(adata, rng):
    adata.obs["batch"] = pd.Categorical(rng.choice(["x", "y", "z"], N_CELLS))
    return adata


def use_awkward_names(adata, rng):
    """Use names that are invalid as keys of a file or as mathtext, and request a save and reload."""
    adata.obs["group"] = adata.obs["group"].cat.rename_categories(["CD4+/CD25 T Reg", "$\\alpha^$ ../β"])
    adata.var_names = [f"HLA/{name}" for name in adata.var_names]
    adata.uns["requires_reload"] = True
    return adata


NUISANCES = {
    "thinned depth": thin_one_group,
    "dominant gene": add_dominant_gene,
    "gene subset": subset_genes,
    "read counts": amplify_to_reads,
    "very low counts": thin_to_low_counts,
    "meaningless batch": add_random_batch,
    "awkward labels": use_awkward_names,
}


def reload_if_requested(adata):
    """Return `adata`, after a round trip through a file if the nuisance requests it."""
    if not adata.uns.get("requires_reload"):
        return adata
    with TemporaryDirectory() as directory:
        adata.write_h5ad(Path(directory, "cells.h5ad"))  # A key with a slash warns, which fails the test.
        return ad.read_h5ad(Path(directory, "cells.h5ad"))


# Analyses


class Findings(NamedTuple):
    """The numbers of an analysis's discoveries that are true and false under the effect. In a null, all are false."""

    n_true: int
    n_false: int


class Analysis(NamedTuple):
    """A registered function and the requirements on its findings."""

    run: Callable[..., Findings]
    min_true: int
    max_false: int
    has_shared_module: bool  # Whether the groups of the null are co-expressed alike, instead of not at all.


ANALYSES = {}


def register_analysis(name, *, min_true=1, max_false=0, has_shared_module=False):
    def register(run):
        ANALYSES[name] = Analysis(run, min_true, max_false, has_shared_module)
        return run

    return register


def count_genes(adata, gene_names, is_true):
    """Return the findings for the genes that were called, given a mask over `adata.var` of the true ones."""
    is_called = adata.var_names.isin(gene_names) & (adata.var_names != DOMINANT_GENE)
    return Findings((is_called & is_true).sum(), (is_called & ~is_true).sum())


def count_clusters(adata, key):
    """Return one true finding if the clusters are the two groups, and a false one for each other split."""
    labels = reload_if_requested(adata).obs[key]
    n_true = int(adjusted_rand_score(adata.obs["group"], labels) > 0.8)
    return Findings(n_true, labels.nunique() - 1 - n_true)


def count_changed_genes(adata, key):
    """Return the findings for the genes whose totals in the layer differ threefold, relative to the median gene."""
    adata = reload_if_requested(adata)
    values = to_dense(adata.layers[key])
    if "log1p" in adata.uns:
        values = np.expm1(values)
    in_second_group = is_in_second_group(adata)
    log_ratios = np.log(values[in_second_group].sum(axis=0) / values[~in_second_group].sum(axis=0))
    is_changed = np.abs(log_ratios - np.median(log_ratios)) > np.log(3)
    return count_genes(adata, adata.var_names[is_changed], adata.var["is_marker"])


@register_analysis("tl.markers", min_true=8, max_false=2)
def run_markers(adata, **options):
    tc.tl.markers(adata, "group", **options)
    table = tc.get.markers(reload_if_requested(adata))
    # The errors of the module's genes are correlated, so one chance difference would count many times.
    is_scored = ~table["names"].isin(adata.var_names[adata.var["module"].notna()])
    return count_genes(adata, table["names"][is_scored & (table["pvals_adj"] < FDR_LEVEL)], adata.var["is_marker"])


@register_analysis("tl.compare_expression", min_true=8, max_false=1)
def run_compare_expression(adata, **options):
    if options:  # A batch of cells is no covariate of the samples, so it serves as meaningless cell types.
        options = {"groupby": options["covariates"]}
    table = tc.tl.compare_expression(reload_if_requested(adata), "group", sample_key="sample", **options)
    is_scored = ~table["gene"].isin(adata.var_names[adata.var["module"].notna()])
    return count_genes(adata, table["gene"][is_scored & (table["fdr"] < FDR_LEVEL)], adata.var["is_marker"])


@register_analysis("tl.compare_abundance")
def run_compare_abundance(adata, **options):
    if options:
        adata.obs["site"] = adata.obs["sample"].astype(int) % 2 == 0
        options = {"covariates": "site"}
    table = tc.tl.compare_abundance(
        reload_if_requested(adata), "group", sample_key="sample", groupby="subtype", **options
    )
    is_true = table.loc[table["fdr"] < FDR_LEVEL, "group"] == "expanding"
    return Findings(is_true.sum(), (~is_true).sum())


@register_analysis("tl.consensus_cluster")
def run_consensus_cluster(adata, **options):
    tc.tl.consensus_cluster(adata, **options)
    return count_clusters(adata, "consensus")


@register_analysis("tl.cut_clusters")
def run_cut_clusters(adata):
    tc.tl.consensus_cluster(adata)
    tc.tl.cut_clusters(adata, distinct=True)
    return count_clusters(adata, "consensus_distinct")


@register_analysis("tl.test_clusters")
def run_test_clusters(adata, **options):
    # The groups do differ in the dominant gene, so only its effect on the other genes is a nuisance.
    tc.tl.test_clusters(adata, "group", mask_var=adata.var_names != DOMINANT_GENE, **options)
    return count_clusters(adata, "group_tested")


@register_analysis("tl.coexpression", min_true=10, max_false=1)
def run_coexpression(adata, **options):
    # The nuisances must not correlate genes even if the groups are pooled, but true markers would.
    tc.tl.coexpression(adata, groupby="group" if adata.var["is_marker"].any() else None, **options)
    pairs = tc.get.coexpression(reload_if_requested(adata), max_fdr=FDR_LEVEL)
    genes = pairs[["gene1", "gene2"]].astype(str)
    is_in_module = genes.isin(list(adata.var_names[adata.var["module"].notna()]))
    # Expression is relative to depth, so a module is slightly anticorrelated with all other genes.
    is_unrelated = ~is_in_module.any(axis=1) & (genes != DOMINANT_GENE).all(axis=1)
    return Findings(is_in_module.all(axis=1).sum(), is_unrelated.sum())


@register_analysis("tl.gene_modules", min_true=12, max_false=2)
def run_gene_modules(adata, **options):
    tc.tl.coexpression(adata, groupby="group" if adata.var["is_marker"].any() else None)
    tc.tl.gene_modules(adata, **options)
    modules = reload_if_requested(adata).var["gene_module"]
    return count_genes(adata, modules.dropna().index, adata.var["module"].notna())


@register_analysis("tl.differential_coexpression", max_false=1, has_shared_module=True)
def run_differential_coexpression(adata, **options):
    modules = tc.tl.differential_coexpression(adata, "group", modules="module", **options)
    pairs = tc.tl.differential_coexpression(adata, "group", **options)
    assert modules["pvalue"].notna().all()
    genes = pairs.loc[pairs["fdr"] < FDR_LEVEL, ["gene1", "gene2"]].astype(str)
    is_in_module = genes.isin(list(adata.var_names[adata.var["module"].notna()])).any(axis=1)
    return Findings((modules["fdr"] < FDR_LEVEL).sum() + is_in_module.sum(), (~is_in_module).sum())


@register_analysis("pp.impute_pblr", min_true=8)
def run_impute_pblr(adata, **options):
    tc.pp.impute_pblr(adata, groupby="group", **options)
    return count_changed_genes(adata, "pblr")


@register_analysis("pp.denoise", min_true=8)
def run_denoise(adata, **options):
    tc.pp.denoise(adata, groupby="group", **options)
    return count_changed_genes(adata, "denoised")


@register_analysis("tl.ingest")
def run_ingest(adata, **options):
    """Label half of the cells with a model of the other half. In a null, the labels must be right only by chance."""
    reference = adata[::2, adata.var_names != DOMINANT_GENE].copy()
    tc.pp.denoise(reference, groupby="group")
    query = adata[1::2].copy()
    tc.tl.ingest(query, reference, key="denoised", **options)
    obs = reload_if_requested(query).obs
    n_correct = (obs["group"].astype(str) == adata.obs["group"][1::2].astype(str)).sum()
    is_associated = stats.binomtest(n_correct, len(obs)).pvalue < 1e-3
    return Findings(int(is_associated), int(obs["group_novel"].mean() > 0.05))


@register_analysis("tl.benchmark")
def run_benchmark(adata):
    table = tc.tl.benchmark(adata, methods="denoise", groupby="group", max_cells=200)
    return Findings(int(table["verdict"].isin(["helps", "mixed"]).any()), 0)


# Tests


def list_public_functions():
    modules = {"tl": tc.tl, "pp": tc.pp}
    return {
        f"{module_name}.{name}": function
        for module_name, module in modules.items()
        for name, function in inspect.getmembers(module, inspect.isfunction)
        if not name.startswith("_")
    }


def get_batch_options(function, adata):
    """Return the arguments that pass `obs["batch"]` to `function`, if it has a parameter for that."""
    parameters = inspect.signature(function).parameters
    names = [name for name in ("batch_key", "covariates") if name in parameters and "batch" in adata.obs]
    return dict.fromkeys(names[:1], "batch")


def run_analysis(name, nuisance, *, has_effect, seed=0):
    """Return the findings of one analysis, after checking that it left the user's data unchanged."""
    analysis = ANALYSES[name]
    adata = make_dataset(has_effect=has_effect, has_shared_module=analysis.has_shared_module, seed=seed)
    adata = NUISANCES[nuisance](adata, np.random.default_rng(seed + 1))
    original = adata.copy()

    findings = analysis.run(adata, **get_batch_options(list_public_functions()[name], adata))

    assert (adata.X != original.X).nnz == 0
    assert original.raw is None or (adata.raw.X != original.raw.X).nnz == 0
    pd.testing.assert_frame_equal(adata.obs[original.obs.columns], original.obs)
    pd.testing.assert_frame_equal(adata.var[original.var.columns], original.var)
    return findings


def test_registered_and_exempt_names_are_public_functions():
    assert {*ANALYSES, *EXEMPT_FUNCTIONS} <= set(list_public_functions())


@pytest.mark.parametrize("nuisance", NUISANCES)
@pytest.mark.parametrize("name", sorted(set(list_public_functions()) - set(EXEMPT_FUNCTIONS)))
def test_analysis_finds_a_true_effect_and_nothing_in_a_null(name, nuisance):
    assert name in ANALYSES, f"Register `tc.{name}` with `register_analysis`, or give a reason in `EXEMPT_FUNCTIONS`."
    analysis = ANALYSES[name]
    null = run_analysis(name, nuisance, has_effect=False)
    assert null.n_true + null.n_false <= analysis.max_false
    control = run_analysis(name, nuisance, has_effect=True)
    assert control.n_true >= analysis.min_true
    assert control.n_false <= analysis.max_false + MAX_FALSE_PROPORTION * control.n_true

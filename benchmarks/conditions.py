"""Measure `tl.compare_expression`, `tl.compare_abundance` and `sim.power`, for docs/conditions.md and docs/power.md.

The part "expression" needs PyDESeq2. All times are CPU times.
"""

import itertools
import tempfile
import time
import warnings
from pathlib import Path

import anndata as ad
import numpy as np
import pandas as pd
from _tools import build_parser, print_table, read_dataset, run_in_subprocess
from scipy import sparse, stats

import truecounts as tc

DESIGN = {"sample_key": "donor", "groupby": "label"}


def run_truecounts(adata: ad.AnnData) -> pd.DataFrame:
    return tc.tl.compare_expression(adata, "condition", **DESIGN)


def run_pydeseq2(adata: ad.AnnData) -> pd.DataFrame:
    """Run PyDESeq2 with its defaults on each type's pseudobulks, for the genes with 10 counts."""
    from pydeseq2.dds import DeseqDataSet
    from pydeseq2.ds import DeseqStats

    tables = []
    for _, cells in adata.obs.groupby("label", observed=True):
        totals = adata[cells.index].to_df().groupby(cells["donor"].astype(str)).sum().astype(int)
        metadata = cells.groupby(cells["donor"].astype(str))[["condition"]].first()
        with warnings.catch_warnings(action="ignore"):
            counts = totals.loc[:, totals.sum() >= 10]
            dataset = DeseqDataSet(counts=counts, metadata=metadata, design="~condition", quiet=True, n_cpus=1)
            dataset.deseq2()
            statistics = DeseqStats(dataset, contrast=["condition", "treated", "control"], quiet=True, n_cpus=1)
            statistics.summary()
        tables.append(statistics.results_df.rename(columns={"padj": "fdr"}).reset_index(names="gene"))
    return pd.concat(tables)


def score_results(tables: list[pd.DataFrame]) -> dict[str, float]:
    """Score the pooled studies. The count at a fixed false discovery proportion gives a liberal test no advantage."""
    table = pd.concat(tables).dropna(subset="pvalue").sort_values("pvalue")
    is_changed = table["is_changed"].to_numpy(bool)
    true_counts = is_changed.cumsum()
    is_significant = (table["fdr"] < 0.05).to_numpy()
    return {
        "true at 10% false": true_counts[true_counts >= 0.9 * np.arange(1, len(table) + 1)].max(initial=0),
        "true at fdr < 0.05": (is_significant & is_changed).sum(),
        "false at fdr < 0.05": (is_significant & ~is_changed).sum(),
        "null p < 0.05": (table["pvalue"][~is_changed] < 0.05).mean(),
    }


def inject_effects(source: ad.AnnData, n_donors: int, rng: np.random.Generator) -> tuple[ad.AnnData, pd.Index]:
    """Assign real donors to two arms at random, and thin a twentieth of the genes in each arm to 40%."""
    cell_counts = pd.crosstab(source.obs["donor"], source.obs["label"])
    donors = rng.choice(cell_counts.index[cell_counts.min(axis=1) >= 5], 2 * n_donors, replace=False)
    adata = source[source.obs["donor"].isin(donors)].copy()
    arms = adata.obs["donor"].isin(donors[n_donors:]).to_numpy(int)
    adata.obs["condition"] = np.array(["control", "treated"])[arms]
    thinned_arms = rng.integers(20, size=adata.n_vars)
    is_thinned = np.repeat(arms, np.diff(adata.X.indptr)) == thinned_arms[adata.X.indices]
    adata.X.data[is_thinned] = rng.binomial(adata.X.data[is_thinned].astype(int), 0.4)
    adata.X.eliminate_zeros()
    return adata, adata.var_names[thinned_arms < 2]


def measure_expression(data_directory: Path) -> list[dict]:
    source = read_dataset(data_directory, "real/autism_cortex", min_cells=60)[:, ::6].copy()
    run_truecounts(source)  # Compiles the kernels.
    rows = []
    for n_donors, (name, method) in itertools.product(
        [4, 6], [("truecounts", run_truecounts), ("PyDESeq2", run_pydeseq2)]
    ):
        studies = [inject_effects(source, n_donors, np.random.default_rng(seed)) for seed in range(6)]
        start_time = time.process_time()
        results = [(method(adata), changed_genes) for adata, changed_genes in studies]
        seconds = (time.process_time() - start_time) / len(studies)
        scores = score_results([table.assign(is_changed=table["gene"].isin(genes)) for table, genes in results])
        rows.append({"genes": source.n_vars, "donors": n_donors, "method": name, **scores, "seconds": seconds})
    return rows


def measure_nulls(data_directory: Path) -> list[dict]:
    """Split the samples of one real condition into two arms at random, 20 times."""
    rows = []
    for name, condition, n_donors in (
        ("autism_cortex", "Control", 5),
        ("kang_8_donors", "ctrl", 4),
        ("yeast_bulk", "WT", 3),
    ):
        source = read_dataset(data_directory, f"real/{name}")
        source = source[source.obs["condition"] == condition].copy()[:, ::3].copy()
        source.obs["label"] = source.obs.get("label", "all")
        tables = []
        for seed in range(20):
            donors = np.random.default_rng(seed).choice(source.obs["donor"].unique(), 2 * n_donors, replace=False)
            adata = source[source.obs["donor"].isin(donors)].copy()
            adata.obs["condition"] = adata.obs["donor"].isin(donors[:n_donors])
            tables += [table for _, table in run_truecounts(adata).groupby("group", observed=True)]
        pvalues = pd.concat(tables)["pvalue"]
        rows.append(
            {
                "dataset": name,
                "donors": n_donors,
                "p < 0.05": (pvalues < 0.05).mean(),
                "p < 0.001": (pvalues < 0.001).mean(),
                "comparisons": len(tables),
                "with a discovery": sum(table["fdr"].min() < 0.05 for table in tables),
            }
        )
    return rows


def measure_abundance(_: Path) -> list[dict]:
    """Simulate 100 studies of 12 types, in which the largest type triples and another one falls to a third."""
    rows = []
    for n_donors, donor_std in (4, 0.3), (10, 0.3), (20, 0.8):
        rng = np.random.default_rng(0)
        is_treated = np.arange(2 * n_donors) >= n_donors
        tables = {"truecounts": [], "t-test of fractions": []}
        for _ in range(100):
            fold_changes = np.array([3, *rng.permutation([1 / 3, *[1] * 10])])
            weights = np.sort(rng.lognormal(0, 1, 12))[::-1] * rng.lognormal(0, donor_std, (2 * n_donors, 12))
            weights[is_treated] *= fold_changes
            counts = rng.multinomial(1500, weights / weights.sum(axis=1, keepdims=True))
            donors, labels = np.divmod(np.repeat(np.arange(counts.size), counts.ravel()), 12)
            obs = pd.DataFrame({"donor": donors, "label": labels, "condition": is_treated[donors]}).rename(index=str)
            table = tc.tl.compare_abundance(ad.AnnData(obs=obs), "condition", **DESIGN)
            tables["truecounts"].append(table.assign(is_changed=fold_changes[table["group"].astype(int)] != 1))
            angles = np.arcsin(np.sqrt(counts / 1500))
            pvalues = stats.ttest_ind(angles[is_treated], angles[~is_treated]).pvalue
            columns = {
                "pvalue": pvalues,
                "fdr": stats.false_discovery_control(pvalues),
                "is_changed": fold_changes != 1,
            }
            tables["t-test of fractions"].append(pd.DataFrame(columns))
        for name, results in tables.items():
            rows.append({"donors": n_donors, "donor std": donor_std, "method": name, **score_results(results)})
    return rows


def measure_power(_: Path) -> list[dict]:
    """Predict power from a pilot of six donors, and compare it with studies from the pilot's own population."""
    rng = np.random.default_rng(0)
    gene_means = rng.lognormal(-0.5, 1.3, 1000)
    gene_stds = rng.lognormal(np.log(0.25), 0.4, 1000)
    changed_genes = rng.choice(np.flatnonzero(gene_means > 0.1), 100, replace=False)

    def draw_cells(n_samples: int, n_cells: int, fold_change: float) -> ad.AnnData:
        means = gene_means * rng.lognormal(0, gene_stds, (2 * n_samples, 1000))
        means[n_samples:, changed_genes] *= fold_change ** np.resize([1, -1], 100)
        donors = np.repeat(np.arange(2 * n_samples), n_cells)
        means = means[donors] * rng.lognormal(0, 0.3, (len(donors), 1))
        adata = ad.AnnData(sparse.csr_matrix(rng.poisson(means * rng.gamma(3, 1 / 3, means.shape)), dtype=np.float32))
        adata.obs = adata.obs.assign(donor=donors, label="all", condition=donors >= n_samples)
        return adata

    twin = tc.sim.fit(draw_cells(3, 300, 1.0), sample_key="donor")
    genes = changed_genes.astype(str).tolist()
    rows = []
    for n_samples, n_cells, fold_change in (4, 50, 2.0), (4, 200, 2.5), (8, 25, 1.5), (8, 200, 1.5), (16, 100, 1.5):
        design = {"n_samples": n_samples, "cells_per_sample": n_cells, "fold_change": fold_change}
        tables = [run_truecounts(draw_cells(n_samples, n_cells, fold_change)) for _ in range(12)]
        actual = np.mean([np.isin(genes, table["gene"][table["fdr"] < 0.05]).mean() for table in tables])
        rows.append(design | {"predicted": tc.sim.power(twin, genes=genes, **design)["power"].item(), "actual": actual})
    return rows


def write_cohort(path: Path) -> None:
    """Write 500 donors x 30 types x 2 cells, each of which detects 2,000 of 20,000 genes."""
    rng = np.random.default_rng(0)
    indices = (np.arange(0, 20_000, 10, np.int32) + rng.integers(10, size=(30_000, 2000), dtype=np.int32)).ravel()
    values = rng.geometric(0.5, len(indices)).astype(np.float32)
    adata = ad.AnnData(sparse.csr_matrix((values, indices, 2000 * np.arange(30_001)), (30_000, 20_000)))
    donors, labels = np.divmod(rng.permutation(30_000) // 2, 30)
    adata.obs = adata.obs.assign(donor=donors, label=labels, condition=donors % 2 == 0)
    adata.write_h5ad(path)


def compare_cohort(path: Path) -> dict:
    start_time = time.process_time()
    return {"rows": len(run_truecounts(ad.read_h5ad(path, backed="r"))), "seconds": time.process_time() - start_time}


def measure_cohort(_: Path) -> list[dict]:
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory) / "cohort.h5ad"
        run_in_subprocess(write_cohort, path)
        row, peak_memory = run_in_subprocess(compare_cohort, path)
    return [row | {"peak GB": peak_memory}]


PARTS = {
    "expression": measure_expression,
    "nulls": measure_nulls,
    "abundance": measure_abundance,
    "power": measure_power,
    "cohort": measure_cohort,
}

if __name__ == "__main__":
    parser = build_parser(__doc__, data=True)
    parser.add_argument("--parts", nargs="+", choices=list(PARTS), default=list(PARTS))
    arguments = parser.parse_args()
    for part in arguments.parts:
        print_table(pd.DataFrame(PARTS[part](arguments.data)))

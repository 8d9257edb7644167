"""Measure the recovery of co-expression, following the ESCO paper, and the calibration of its p-values."""

from collections.abc import Callable, Iterator
from itertools import product
from pathlib import Path

import anndata as ad
import numpy as np
import pandas as pd
from _peers import IMPUTERS
from _tools import build_parser, print_table, read_dataset, to_dense
from scipy import sparse, stats
from sklearn.cluster import KMeans
from sklearn.decomposition import PCA
from sklearn.metrics import average_precision_score

import truecounts as tc

Matrix = np.ndarray | sparse.csr_matrix

NOISE_MODELS = {
    "Dropout, mild": tc.sim.Dropout(mid=0),
    "Dropout, default": tc.sim.Dropout(),
    "Dropout, severe": tc.sim.Dropout(mid=2.5),
    "Sequencing, 30% captured": tc.sim.Sequencing(),
    "Sequencing, 10% captured": tc.sim.Sequencing(capture_mean=0.1),
    "Sequencing, 3% captured": tc.sim.Sequencing(capture_mean=0.03),
}
N_RECOVERY_GENES = 300
N_CALIBRATION_GENES = 2000
MIN_RELATED_CORRELATION = 0.2  # A pair with a smaller, nonzero correlation counts as neither related nor unrelated.
CELLS_PER_POOL = 10
REAL_CELL_TYPES = [("pbmc_facs", "CD34+"), ("pbmc3k", "CD14+ Mono"), ("pbmc3k", "Naive CD4 T"), ("baron_mouse", "beta")]


def compute_log_cpm(counts: Matrix) -> np.ndarray:
    values = to_dense(counts).astype(float)
    return np.log2(1e6 * values / values.sum(axis=1, keepdims=True).clip(1e-30) + 1)


def correlate_log_cpm(counts: Matrix, gene_mask: np.ndarray) -> np.ndarray:
    """Return the estimate of the ESCO paper: Pearson's correlation of log2(CPM + 1)."""
    adata = ad.AnnData(compute_log_cpm(counts)[:, gene_mask])
    tc.tl.coexpression(adata, method="pearson", n_top_genes=adata.n_vars)
    return adata.varp["coexpression"].toarray()


def pool_cells(counts: sparse.csr_matrix) -> np.ndarray:
    """Return the sums of the counts over k-means clusters of about `CELLS_PER_POOL` cells."""
    log_expression = np.log1p(to_dense(counts) / np.asarray(counts.mean(axis=1)) * counts.mean())
    embedding = PCA(20, random_state=0).fit_transform(log_expression)
    pools = KMeans(len(embedding) // CELLS_PER_POOL, random_state=0).fit_predict(embedding)
    return (np.unique(pools)[:, None] == pools) @ counts


def run_builtin_imputer(imputer: Callable[..., ad.AnnData], counts: sparse.csr_matrix) -> Matrix:
    return imputer(ad.AnnData(counts), key_added="result", copy=True).layers["result"]


def iter_estimates(
    counts: sparse.csr_matrix, gene_mask: np.ndarray, *, include_peers: bool
) -> Iterator[tuple[str, np.ndarray]]:
    """Yield each method's name and its correlations among the genes of `gene_mask`."""
    yield "raw", correlate_log_cpm(counts, gene_mask)
    yield "pooled", correlate_log_cpm(pool_cells(counts), gene_mask)
    if include_peers:
        for name, imputer in IMPUTERS.items():
            yield name, correlate_log_cpm(imputer(counts), gene_mask)
    yield "impute_pblr", correlate_log_cpm(run_builtin_imputer(tc.pp.impute_pblr, counts), gene_mask)
    yield "denoise", correlate_log_cpm(run_builtin_imputer(tc.pp.denoise, counts), gene_mask)
    result = tc.tl.coexpression(ad.AnnData(counts), mask_var=gene_mask, copy=True)
    yield "latent", result.varp["coexpression"][gene_mask][:, gene_mask].toarray()


def measure_recovery(n_cells: int, n_genes: int, n_seeds: int, *, include_peers: bool) -> None:
    """Score each method on the genes with the highest true means.

    The simulation has one cell type, so every correlation is co-expression.
    """
    rows = []
    pairs = np.triu_indices(N_RECOVERY_GENES, 1)
    for (noise_name, noise), seed in product(NOISE_MODELS.items(), range(n_seeds)):
        adata = tc.sim.single(n_cells, n_genes, noise=noise, rng=seed)
        zero_fraction = 1 - adata.X.nnz / (n_cells * n_genes)
        adata = adata[:, adata.X.getnnz(axis=0) >= 3].copy()
        gene_mask = stats.rankdata(-adata.var["base_mean"], "ordinal") <= N_RECOVERY_GENES
        true_magnitudes = np.abs(tc.get.true_coexpression(adata, gene_mask).to_numpy()[pairs])
        is_unrelated = true_magnitudes == 0
        is_related = true_magnitudes >= MIN_RELATED_CORRELATION
        is_scored = is_unrelated | is_related
        noiseless_estimates = correlate_log_cpm(adata.layers["true_counts"], gene_mask)[pairs]
        for method, matrix in iter_estimates(adata.X.astype(np.float32), gene_mask, include_peers=include_peers):
            estimates = matrix[pairs]
            magnitudes = np.abs(estimates)
            scores = {
                "Average precision": average_precision_score(is_related[is_scored], magnitudes[is_scored]),
                "Unrelated pairs above 0.2": (magnitudes[is_unrelated] > MIN_RELATED_CORRELATION).mean(),
                "RMSE to the true counts' correlations": np.sqrt(np.mean((estimates - noiseless_estimates) ** 2)),
            }
            rows.append({"Noise": noise_name, "Zeros": zero_fraction, "method": method, **scores})
    table = pd.DataFrame(rows)
    zero_fractions = table.groupby("Noise", sort=False)["Zeros"].mean().map("{:.0%}".format)
    for score_name in table.columns.drop(["Noise", "Zeros", "method"]):
        print(f"{score_name}, mean of {n_seeds} seeds\n")
        means = table.pivot_table(score_name, "Noise", "method", sort=False).round(3)
        print_table(pd.concat([zero_fractions, means], axis=1).reset_index())


def simulate_independent_genes(adata: ad.AnnData, rng: np.random.Generator, *, dropout: bool) -> ad.AnnData:
    """Draw each gene independently, with its mean and dispersion in each cell type and at each cell's depth."""
    counts = to_dense(adata.X).copy()
    for label in adata.obs["label"].unique():
        cell_mask = (adata.obs["label"] == label).to_numpy()
        observed = counts[cell_mask].astype(float)
        means = np.outer(observed.sum(axis=1), observed.sum(axis=0) / observed.sum())
        excess_variances = ((observed - means) ** 2 - means).sum(axis=0)
        dispersions = (excess_variances / (means**2).sum(axis=0).clip(1e-30)).clip(1e-3)
        counts[cell_mask] = rng.poisson(means * rng.gamma(1 / dispersions, dispersions, means.shape))
        if dropout:
            counts[cell_mask] *= rng.random(means.shape) < means / (means + 0.5)
    return ad.AnnData(sparse.csr_matrix(counts), obs=adata.obs[["label"]])


def measure_calibration(data_directory: Path, dataset: str) -> None:
    """Print the false positive rates on independent genes that were fitted to a real dataset."""
    reference = read_dataset(data_directory, f"real/{dataset}", min_cells=10)
    rows = []
    for dropout in (False, True):
        adata = simulate_independent_genes(reference, np.random.default_rng(0), dropout=dropout)
        adata.layers["log_expression"] = np.log1p(to_dense(adata.X) / np.asarray(adata.X.sum(axis=1)) * 1e4)
        top_gene_mask = stats.rankdata(-np.ravel(adata.X.sum(axis=0)), "ordinal") <= N_CALIBRATION_GENES
        options_by_method = {
            "latent": {"mask_var": top_gene_mask},
            "latent, genes at random": {"mask_var": np.random.default_rng(0).permutation(top_gene_mask)},
            "pearson on logs": {"mask_var": top_gene_mask, "method": "pearson", "layer": "log_expression"},
        }
        for method, options in options_by_method.items():
            tc.tl.coexpression(adata, groupby="label", **options)
            pairs = tc.get.coexpression(adata)
            row = {"Dropout": "yes" if dropout else "no", "Method": method}
            row |= {f"p < {alpha}": f"{(pairs['pvalue'] < alpha).mean():.3%}" for alpha in (0.05, 0.001)}
            row["Pairs at 5% FDR"] = f"{(pairs['fdr'] < 0.05).sum():,}"
            rows.append(row)
    print(f"{dataset}, redrawn without co-expression\n")
    print_table(pd.DataFrame(rows))


def measure_real_cell_types(data_directory: Path, n_seeds: int) -> None:
    """Print the significance of a cell type's strongest pairs, and the false positives after redrawing or thinning."""
    rows = []
    for dataset, label in REAL_CELL_TYPES:
        reference = read_dataset(data_directory, f"real/{dataset}", min_cells=30)
        cells = reference[reference.obs["label"] == label].copy()
        pairs = tc.get.coexpression(tc.tl.coexpression(cells, n_top_genes=3000, copy=True))
        strongest_fdr = pairs["fdr"][pairs["correlation"].abs().nlargest(100).index]
        row = {"Cells": f"{dataset}, {label}", "Significant among the 100 strongest": (strongest_fdr < 0.05).sum()}
        null = simulate_independent_genes(cells, np.random.default_rng(0), dropout=False)
        tc.tl.coexpression(null, n_top_genes=3000)
        tc.tl.gene_modules(null)
        row["Independent genes: correlations above 0.3"] = (tc.get.coexpression(null)["correlation"].abs() > 0.3).sum()
        row["Independent genes: modules"] = null.var["gene_module"].nunique()
        for fraction in (0.5, 0.2):
            pvalues = []
            for seed in range(n_seeds):
                rng = np.random.default_rng(seed)
                is_thinned = rng.random(cells.n_obs) < 0.5
                counts = rng.binomial(to_dense(cells.X).astype(int), np.where(is_thinned, fraction, 1)[:, None])
                adata = ad.AnnData(sparse.csr_matrix(counts), obs={"is_thinned": is_thinned})
                tc.tl.coexpression(adata, n_top_genes=1000)
                tc.tl.gene_modules(adata)
                pvalues.extend(tc.tl.differential_coexpression(adata, "is_thinned", modules="gene_module")["pvalue"])
            row[f"Modules with p < 0.05 at {fraction:.0%} depth"] = (
                f"{np.sum(np.less(pvalues, 0.05))} of {len(pvalues)}"
            )
        rows.append(row)
    print_table(pd.DataFrame(rows))


def main() -> None:
    argument_parser = build_parser(__doc__, data=True)
    argument_parser.add_argument("--only", choices=["recovery", "calibration", "real"])
    argument_parser.add_argument("--cells", type=int, default=1000)
    argument_parser.add_argument("--genes", type=int, default=2000)
    argument_parser.add_argument("--seeds", type=int, default=3)
    argument_parser.add_argument("--no-peers", action="store_true", help="exclude MAGIC and ALRA")
    argument_parser.add_argument("--dataset", default="pbmc_facs")
    arguments = argument_parser.parse_args()
    if arguments.only in (None, "recovery"):
        measure_recovery(arguments.cells, arguments.genes, arguments.seeds, include_peers=not arguments.no_peers)
    if arguments.only in (None, "calibration"):
        measure_calibration(arguments.data, arguments.dataset)
    if arguments.only in (None, "real"):
        measure_real_cell_types(arguments.data, arguments.seeds)


if __name__ == "__main__":
    main()

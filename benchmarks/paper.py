"""Repeat the PBLR paper's experiments for no imputation, LR, PLR, PBLR as published, and the default method."""

from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import NamedTuple

import anndata as ad
import numpy as np
import pandas as pd
import scanpy as sc
from _peers import run_leiden
from _tools import Matrix, build_parser, print_table, read_dataset
from published_speed import run_reference_admm
from scipy import sparse
from sklearn.cluster import KMeans

import truecounts as tc
from truecounts._pblr.admm import complete_block
from truecounts._pblr.boundaries import compute_gene_bounds

METHODS = ("none", "LR", "PLR", "PBLR", "default")
GROUP_DESIGNS = (
    "dataset1",
    "dataset2_shape0.05",
    "dataset2_shape0.2",
    "dataset3",
    "dataset4",
    "dataset8_facLoc4_bcv0.1",
    "dataset8_facLoc1_bcv0.4",
)
PATH_DESIGNS = ("dataset5", "dataset6", "dataset7")
EMBRYO_STAGES = ["oocyte", "zygote", "2cell", "4cell", "8cell", "morula", "blastocyst"]
MAX_CELLS = 1000  # Only zeisel and pbmc_facs have more.
N_VARIABLE_GENES = 2000
# The squared errors of the authors' program under Octave, with exact singular values, on all genes.
AUTHORS_ERRORS = {"dataset1": 118_989, "dataset2_shape0.05": 6586, "dataset4": 25_033}
N_REPEATS = 5  # The number of seeds for k-means, and of root cells for pseudotime.


class Measurement(NamedTuple):
    """One value, with the title, row and column of the table that it is printed in."""

    title: str
    data: str
    column: str
    value: float


@cache
def load_sample(data_directory: Path, name: str) -> ad.AnnData:
    """Return a random sample of at most `MAX_CELLS` cells of a dataset."""
    collection = "splatter" if name.startswith("dataset") else "real"
    adata = read_dataset(data_directory, f"{collection}/{name}")
    cells = np.sort(np.random.default_rng(0).permutation(adata.n_obs)[:MAX_CELLS])
    return adata[cells].copy()


@cache
def impute_sample(data_directory: Path, name: str) -> ad.AnnData:
    """Return a sample with a layer per method. As in the paper, the clustering receives the true number of groups."""
    adata = load_sample(data_directory, name).copy()
    adata.layers["none"] = adata.X
    adata.obs["all"] = "all"
    adata.var["all"] = True
    tc.tl.consensus_cluster(adata, n_clusters=adata.obs["label"].nunique(), method="nmf")
    tc.pp.impute_pblr(adata, groupby="all", method="admm", boundary=None, variable_genes="all", key_added="LR")
    tc.pp.impute_pblr(adata, groupby="consensus", method="admm", boundary=None, key_added="PLR")
    tc.pp.impute_pblr(adata, groupby="consensus", method="admm", key_added="PBLR")
    tc.pp.impute_pblr(adata, key_added="default")
    return adata


def compute_embedding(counts: Matrix, n_components: int) -> np.ndarray:
    """Return the principal components, computed as in scanpy's tutorial."""
    adata = ad.AnnData(sparse.csr_matrix(counts).astype(np.float32))
    sc.pp.normalize_total(adata)
    sc.pp.log1p(adata)
    if adata.n_vars > N_VARIABLE_GENES:
        sc.pp.highly_variable_genes(adata, n_top_genes=N_VARIABLE_GENES)
    sc.pp.pca(adata, n_comps=n_components)
    return adata.obsm["X_pca"]


def measure_recovery(data_directory: Path) -> Iterator[Measurement]:
    for name in sorted([*GROUP_DESIGNS, *PATH_DESIGNS]):
        adata = impute_sample(data_directory, name)
        is_de = (adata.var.filter(like="DEFac") != 1).any(axis=1).to_numpy()
        adata.obsm["truth"] = compute_embedding(adata.layers["true_counts"], 10)
        for method in METHODS:
            adata.obsm["X_pca"] = compute_embedding(adata.layers[method], 10)
            gene_correlations = tc.metrics.gene_correlation(adata, layer=method, method="spearman", mask_var=is_de)
            values = {
                "Squared error": tc.metrics.squared_error(adata, layer=method),
                "Mean Pearson correlation of cells": tc.metrics.cell_correlation(adata, layer=method).mean(),
                "Mean Spearman correlation of DE genes": gene_correlations.mean(),
                "Manifold preservation": tc.metrics.manifold_preservation(adata, truth="truth"),
            }
            for title, value in values.items():
                yield Measurement(title, name, method, value)


def compare_boundaries(data_directory: Path) -> Iterator[Measurement]:
    for name in GROUP_DESIGNS:
        adata = load_sample(data_directory, name).copy()
        for boundary in (None, "exponential", "simple", "sophisticated", "auto"):
            tc.pp.impute_pblr(adata, groupby="label", method="admm", boundary=boundary)
            error = tc.metrics.squared_error(adata, layer="pblr")
            yield Measurement("Squared error with the true groups", name, str(boundary), error)


def compare_cluster_numbers(data_directory: Path) -> Iterator[Measurement]:
    adata = load_sample(data_directory, "dataset4").copy()
    pipelines = {"PBLR": ("nmf", "admm"), "default": ("ensemble", "count_model")}
    for n_clusters in (2, 4, 5, 6, 8):
        for name, (clustering_method, imputation_method) in pipelines.items():
            tc.tl.consensus_cluster(adata, n_clusters=n_clusters, method=clustering_method)
            tc.pp.impute_pblr(adata, groupby="consensus", method=imputation_method)
            error = tc.metrics.squared_error(adata, layer="pblr")
            yield Measurement("Squared error on dataset4", name, f"K = {n_clusters}", error)


def measure_clustering(data_directory: Path) -> Iterator[Measurement]:
    for name in ("pollen", "treutlein", "zeisel", "yan"):
        adata = impute_sample(data_directory, name)
        n_types = adata.obs["label"].nunique()
        for method in METHODS:
            embedding = compute_embedding(adata.layers[method], 20)
            kmeans_scores = []
            for seed in range(N_REPEATS):
                adata.obs["kmeans"] = KMeans(n_types, n_init=10, random_state=seed).fit_predict(embedding)
                kmeans_scores.append(tc.metrics.nmi(adata, labels="kmeans", truth="label"))
            yield Measurement("NMI of k-means", name, method, np.mean(kmeans_scores))
            adata.obs["leiden"] = run_leiden(adata.layers[method])[0]
            yield Measurement("NMI of Leiden", name, method, tc.metrics.nmi(adata, labels="leiden", truth="label"))
        for method in ("nmf", "snn", "ensemble"):
            tc.tl.consensus_cluster(adata, n_clusters=None if method == "snn" else n_types, method=method)
            score = tc.metrics.nmi(adata, truth="label")
            yield Measurement("NMI of the consensus, before imputing", name, method, score)


def score_diffusion_pseudotime(counts: Matrix, true_time: np.ndarray) -> np.ndarray:
    """Return the POS and Kendall's tau of diffusion pseudotime, with one row for each of the earliest root cells."""
    # With more components, noise obscures the paths even in the true counts.
    adata = ad.AnnData(obs={"time": true_time}, obsm={"X_pca": compute_embedding(counts, 5)})
    sc.pp.neighbors(adata, use_rep="X_pca")
    sc.tl.diffmap(adata)
    scores = []
    for root in np.argsort(true_time, kind="stable")[:N_REPEATS]:
        adata.uns["iroot"] = root
        sc.tl.dpt(adata)
        # Cells that are disconnected from the root tie for the last rank.
        adata.obs["dpt_pseudotime"] = adata.obs["dpt_pseudotime"].clip(upper=2)
        scores.append([tc.metrics.pos(adata, truth="time"), tc.metrics.kendall_tau(adata, truth="time")])
    return np.array(scores)


def read_trajectory(adata: ad.AnnData, name: str) -> tuple[np.ndarray, list[np.ndarray]]:
    """Return each cell's true time, and the cell indices of each path."""
    labels = adata.obs["label"]
    if name in PATH_DESIGNS:
        # Each path is scored separately: later paths have less dropout, which would be confounded with time.
        return adata.obs["step"].to_numpy(), list(labels.groupby(labels, observed=True).indices.values())
    true_time = pd.Categorical(labels, EMBRYO_STAGES).codes if name == "yan" else adata.obs["time"].to_numpy(float)
    return true_time, [np.arange(adata.n_obs)]


def measure_time_order(data_directory: Path) -> Iterator[Measurement]:
    for name in (*PATH_DESIGNS, "yan", "hsmm"):
        adata = impute_sample(data_directory, name)
        true_time, paths = read_trajectory(adata, name)
        layers = (*METHODS, "true_counts") if "true_counts" in adata.layers else METHODS
        for layer in layers:
            path_scores = [score_diffusion_pseudotime(adata.layers[layer][cells], true_time[cells]) for cells in paths]
            mean_pos, mean_tau = np.vstack(path_scores).mean(axis=0)
            yield Measurement("POS", name, layer, mean_pos)
            yield Measurement("Kendall's tau", name, layer, mean_tau)


def measure_fidelity(data_directory: Path) -> Iterator[Measurement]:
    """Yield the errors relative to the authors' program, and each solver's distance from the exact solution."""
    for name, authors_error in AUTHORS_ERRORS.items():
        adata = read_dataset(data_directory, f"splatter/{name}", min_cells=0)
        for seed in range(3):
            tc.tl.consensus_cluster(adata, n_clusters=adata.obs["label"].nunique(), method="nmf", rng=seed)
            tc.pp.impute_pblr(adata, groupby="consensus", method="admm")
            error_ratio = tc.metrics.squared_error(adata, layer="pblr") / authors_error
            yield Measurement("NMI, on all genes", name, f"rng = {seed}", tc.metrics.nmi(adata, truth="label"))
            yield Measurement("Squared error over the authors', in percent", name, f"rng = {seed}", 100 * error_ratio)
    for name in ("dataset4", "zeisel", "pbmc_facs"):
        counts = load_sample(data_directory, name).X
        genes = np.random.default_rng(0).permutation(counts.shape[1])[:300]
        log_expression = np.log10(counts[:, genes].toarray() + 1.0)
        log_expression = log_expression[:, log_expression.any(axis=0)].astype(np.float32)
        gene_bounds = compute_gene_bounds(log_expression, "sophisticated")
        exact = complete_block(log_expression, gene_bounds, tol=1e-5, max_iter=600).values
        solutions = {
            "default": complete_block(log_expression, gene_bounds).values,
            "tol = 1e-4": complete_block(log_expression, gene_bounds, tol=1e-4).values,
            "the paper's loop": run_reference_admm(log_expression, gene_bounds.bound),
        }
        for solver, values in solutions.items():
            percent_error = 100 * np.linalg.norm(values - exact) / np.linalg.norm(exact)
            yield Measurement("Distance from the solution, %", name, solver, percent_error)


EXPERIMENTS = {
    "recovery": measure_recovery,
    "boundaries": compare_boundaries,
    "cluster_numbers": compare_cluster_numbers,
    "clustering": measure_clustering,
    "time_order": measure_time_order,
    "fidelity": measure_fidelity,
}


def main() -> None:
    argument_parser = build_parser(__doc__, data=True)
    argument_parser.add_argument("--only", nargs="+", choices=EXPERIMENTS, default=list(EXPERIMENTS))
    arguments = argument_parser.parse_args()
    for experiment in arguments.only:
        measurements = pd.DataFrame(list(EXPERIMENTS[experiment](arguments.data)))
        for title, table in measurements.groupby("title", sort=False):
            print(f"{title}\n")
            print_table(table.pivot_table("value", "data", "column", sort=False).reset_index())


if __name__ == "__main__":
    main()

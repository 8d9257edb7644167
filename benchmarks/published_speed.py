"""Compare the speed of `method="admm"` with a direct implementation of the PBLR paper's algorithm."""

import time

import anndata as ad
import numpy as np
from _tools import build_parser, measure_seconds, read_dataset, run_in_subprocess, to_dense

import truecounts as tc
from truecounts._pblr.boundaries import compute_gene_bounds
from truecounts._pblr.imputation import iter_blocks

RETINA_SHAPE = (27_000, 11_000)


def run_reference_admm(observed: np.ndarray, bounds: np.ndarray) -> np.ndarray:
    """Run Algorithm 1 of the paper's supplement, with its settings, its variable names and a full SVD."""
    is_detected = observed > 0
    beta = 2.5 / np.sqrt(observed.size)
    gamma = 1.6
    x = np.zeros(observed.shape)
    z = np.zeros(observed.shape)
    for _ in range(200):
        y = np.where(is_detected, observed, np.clip(x - z / beta, 0, bounds))
        left, singular_values, right = np.linalg.svd(y + z / beta, full_matrices=False)
        previous_x = x
        x = left * np.maximum(singular_values - 1 / beta, 0) @ right
        z -= gamma * beta * (x - y)
        if np.linalg.norm(x - previous_x) < 1e-6 * np.linalg.norm(previous_x):
            break
    return np.where(is_detected, observed, x * (x >= 1e-4))


def impute_reference(adata: ad.AnnData) -> None:
    """Write `layers["reference"]`, using the blocks of the last call of `impute_pblr`."""
    log_expression = np.log10(to_dense(adata.X).astype(float) + 1)
    populations = adata.obs["consensus"].cat.codes.to_numpy()
    for cells, genes in iter_blocks(populations, adata.var["pblr_selected"].to_numpy()):
        index = np.ix_(cells, genes)
        block = log_expression[index]
        log_expression[index] = run_reference_admm(block, compute_gene_bounds(block, "sophisticated").bound)
    adata.layers["reference"] = 10**log_expression - 1


def compare_with_reference(adata: ad.AnnData) -> None:
    n_clusters = adata.obs["label"].nunique()
    nmf_seconds = measure_seconds(lambda: tc.tl.consensus_cluster(adata, n_clusters=n_clusters, method="nmf"), 2)
    admm_seconds = measure_seconds(lambda: tc.pp.impute_pblr(adata, groupby="consensus", method="admm"))
    reference_seconds = measure_seconds(lambda: impute_reference(adata), 1)
    admm_error = tc.metrics.squared_error(adata, layer="pblr")
    reference_error = tc.metrics.squared_error(adata, layer="reference")
    print(f"NMF consensus: {nmf_seconds:.2f} s")
    print(f"ADMM: {admm_seconds:.2f} s, in at most {adata.uns['pblr']['n_iter'].max()} iterations")
    print(f"Reference: {reference_seconds:.1f} s, or {reference_seconds / admm_seconds:.1f} times as long")
    print(f"Squared error: {admm_error:,.0f} for ADMM, and {reference_error:,.0f} for the reference")


def time_simulated_imputation(n_cells: int, n_genes: int) -> tuple[float, int]:
    """Return the seconds and the maximum iteration count of ADMM on a simulation of this shape."""
    simulated = tc.sim.groups(n_cells=n_cells, n_genes=n_genes, coexpression=False, rng=0)
    adata = ad.AnnData(simulated.X, obs=simulated.obs)
    del simulated
    start_time = time.perf_counter()
    tc.pp.impute_pblr(adata, groupby="group", method="admm")
    return time.perf_counter() - start_time, adata.uns["pblr"]["n_iter"].max()


def main() -> None:
    argument_parser = build_parser(__doc__, data=True)
    argument_parser.add_argument("--dataset", default="dataset4")
    argument_parser.add_argument(
        "--large",
        nargs="*",
        type=int,
        metavar="N",
        help=f"instead, time a simulation with these numbers of cells and genes (default: {RETINA_SHAPE})",
    )
    arguments = argument_parser.parse_args()
    if arguments.large is None:
        compare_with_reference(read_dataset(arguments.data, f"splatter/{arguments.dataset}", min_cells=0))
        return
    n_cells, n_genes = arguments.large or RETINA_SHAPE
    (duration, n_iter), peak_gb = run_in_subprocess(time_simulated_imputation, n_cells, n_genes)
    print(f"{n_cells:,} x {n_genes:,}: {duration:,.0f} s, at most {n_iter} iterations, {peak_gb:.1f} GB peak memory")


if __name__ == "__main__":
    main()

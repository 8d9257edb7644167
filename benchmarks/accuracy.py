"""Compare the accuracy of the default imputation with that of other tools."""

from collections.abc import Callable

import numpy as np
import pandas as pd
from _peers import IMPUTERS, run_magic
from _tools import build_parser, print_table, read_dataset, to_dense
from anndata import AnnData
from scipy import sparse

import truecounts as tc

UMI_DATASETS = ("cellbench_dropseq", "baron_mouse", "kang", "zeisel", "pbmc_facs", "pbmc3k")
OPEN_PROBLEMS_DATASETS = ("pbmc3k", "baron_mouse", "kang")


def run_truecounts(counts: np.ndarray, function: Callable[..., AnnData | None] = tc.pp.impute_pblr) -> np.ndarray:
    result = function(AnnData(sparse.csr_matrix(counts)), key_added="result", copy=True)
    return to_dense(result.layers["result"])


def split_molecules(adata: AnnData, training_fraction: float) -> tuple[np.ndarray, np.ndarray]:
    """Return training and held-out counts by binomial thinning, for the genes that are detected in training."""
    counts = to_dense(adata.X).astype(np.int32)
    training = np.random.default_rng(0).binomial(counts, training_fraction).astype(np.float32)
    is_detected = training.any(axis=0)
    return training[:, is_detected], (counts - training)[:, is_detected]


def score_held_out_molecules(adata: AnnData) -> dict[str, str]:
    """Return each method's relative error reduction at the zeros, and log-likelihood increase per 1,000 molecules."""
    training, held_out = split_molecules(adata, 0.5)
    expected = np.log1p(held_out[training == 0])
    mean_profile = training.sum(axis=0) / training.sum()

    def format_scores(imputed: np.ndarray, denoised: np.ndarray) -> str:
        error_reduction = 1 - np.square(np.log1p(imputed[training == 0]) - expected).sum() / np.square(expected).sum()
        # A 1% admixture of the mean profile bounds the penalty for a predicted zero.
        likelihood_ratios = 0.01 + 0.99 * denoised / denoised.sum(axis=1, keepdims=True) / mean_profile
        return f"{error_reduction:.1%} / {1000 * np.average(np.log(likelihood_ratios), weights=held_out):.0f}"

    scores = {"truecounts": format_scores(run_truecounts(training), run_truecounts(training, tc.pp.denoise))}
    for name, impute in IMPUTERS.items():
        imputed = impute(training)
        scores[name] = format_scores(imputed, imputed)
    return scores


def score_open_problems(adata: AnnData) -> dict[str, str]:
    """Return each method's relative reduction of the squared error of log counts per 10,000, on a 90:10 split."""
    training, held_out = split_molecules(adata, 0.9)

    def log_normalize(counts: np.ndarray) -> np.ndarray:
        return np.log1p(1e4 * counts / np.maximum(counts.sum(axis=1, keepdims=True), 1e-9))

    def compute_error(counts: np.ndarray) -> float:
        return np.square(log_normalize(counts) - log_normalize(held_out)).mean()

    results = {"truecounts": run_truecounts(training, tc.pp.denoise), "MAGIC": run_magic(training)}
    return {name: f"{1 - compute_error(result) / compute_error(training):.0%}" for name, result in results.items()}


def score_simulation(adata: AnnData) -> dict[str, float]:
    """Return each method's squared error of log10(x + 1) against the true counts."""
    counts = to_dense(adata.X).astype(np.float32)
    expected = np.log10(1.0 + to_dense(adata.layers["true_counts"]))
    results = {
        "none": counts,
        # MAGIC scores far better if the nonzero counts are restored.
        "MAGIC, zeros only": np.where(counts > 0, counts, run_magic(counts)),
        "truecounts": run_truecounts(counts),
    }
    return {name: np.square(np.log10(1.0 + result) - expected).sum() for name, result in results.items()}


def main() -> None:
    data_directory = build_parser(__doc__, data=True).parse_args().data
    for score, names in [(score_held_out_molecules, UMI_DATASETS), (score_open_problems, OPEN_PROBLEMS_DATASETS)]:
        rows = [{"Dataset": name} | score(read_dataset(data_directory, f"real/{name}", min_cells=10)) for name in names]
        print_table(pd.DataFrame(rows))
    designs = sorted(path.stem for path in (data_directory / "splatter").glob("*.h5ad"))
    rows = [{"design": name} | score_simulation(read_dataset(data_directory, f"splatter/{name}")) for name in designs]
    print_table(pd.DataFrame(rows))


if __name__ == "__main__":
    main()

"""Measure what each correction of the count model contributes, and what it costs, by removing it."""

from contextlib import AbstractContextManager, nullcontext
from functools import partial
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pandas as pd
from _tools import build_parser, measure_seconds, print_table, read_dataset, to_dense
from accuracy import split_molecules
from anndata import AnnData
from scipy import sparse, stats

import truecounts as tc
from truecounts._count_model import corrections, model, posterior
from truecounts._imputation import count_model_imputer

DATASETS = ("baron_mouse", "kang", "pbmc3k", "cellbench_dropseq")


def make_adata(counts: np.ndarray, labels: np.ndarray | pd.Series) -> AnnData:
    adata = AnnData(sparse.csr_array(counts, dtype=np.float32))
    adata.obs["label"] = pd.Categorical(np.asarray(labels))
    return adata


def denoise(counts: np.ndarray, labels: np.ndarray | pd.Series) -> np.ndarray:
    return tc.pp.denoise(make_adata(counts, labels), groupby="label", copy=True).layers["denoised"]


def score_held_out_molecules(adata: AnnData) -> dict[str, float]:
    """Return the held-out information, and how well rare markers stay in their type."""
    training, held_out = split_molecules(adata, 0.5)
    denoised = denoise(training, adata.obs["label"])
    profiles = denoised / denoised.sum(axis=1, keepdims=True)
    information = np.average(np.log(0.01 + 0.99 * profiles / training.sum(axis=0) * training.sum()), weights=held_out)

    indicators = pd.get_dummies(adata.obs["label"]).to_numpy(np.float32)
    indicators = indicators[:, indicators.mean(axis=0) < 0.25]
    totals = training.sum(axis=0)
    is_rare_marker = (totals >= 3) & (totals <= 8) & (indicators.T @ training >= 0.75 * totals)
    predicted, actual = (
        (indicators.T @ values)[is_rare_marker].sum() / max((is_rare_marker @ values.sum(axis=0)).sum(), 1)
        for values in (denoised, held_out)
    )
    return {"held-out information": 1000 * information, "predicted": predicted, "actual": actual}


def score_treatment_gene(data_directory: Path) -> float:
    """Return the fraction of control cells that get a value for a gene which only treated cells express."""
    adata = read_dataset(data_directory, "real/kang")
    counts = to_dense(adata.X)
    is_treated = (adata.obs["condition"] == "stim").to_numpy()
    size_factors = counts.sum(axis=1) / np.median(counts.sum(axis=1))
    counts[:, 0] = np.random.default_rng(0).poisson(3 * size_factors) * is_treated
    imputed = tc.pp.impute_pblr(make_adata(counts, adata.obs["label"]), groupby="label", copy=True).layers["pblr"]
    return float(np.mean(to_dense(imputed[:, [0]])[~is_treated] > 0))


def score_noise_genes() -> dict[str, float]:
    """Return the fractions of false markers after imputing, and of false pairs after denoising, under dropout."""
    adata = tc.sim.groups(n_cells=2000, n_genes=2000, coexpression=False, rng=0)
    tc.pp.impute_pblr(adata, groupby="group")
    tc.pp.denoise(adata, groupby="group")
    counts = to_dense(adata.X)
    is_noise = ~adata.var["is_de"].to_numpy() & (np.count_nonzero(counts, axis=0) > 100)
    in_first_group = (adata.obs["group"].cat.codes == 0).to_numpy()
    imputed, denoised = (
        np.log1p(1e4 * to_dense(adata.layers[key])[:, is_noise] / counts.sum(axis=1, keepdims=True))
        for key in ("pblr", "denoised")
    )
    pvalues = stats.mannwhitneyu(imputed[in_first_group], imputed[~in_first_group]).pvalue
    correlations = np.corrcoef(denoised[in_first_group].T)[np.triu_indices(is_noise.sum(), 1)]
    return {
        "false markers": np.mean(stats.false_discovery_control(pvalues) < 0.05),
        "false pairs": np.mean(np.abs(correlations) > 0.2),
    }


def make_ablations() -> dict[str, AbstractContextManager[object]]:
    """Return a context that removes each correction."""
    return {
        "nothing": nullcontext(),
        "thresholds": patch.object(corrections, "_MIN_LOG_MEAN_STD", np.inf),
        "patterns of rare genes": patch.object(corrections, "_MIN_PATTERN_COUNT", np.inf),
        "outlier counts": patch.object(posterior, "_OUTLIER_PROBABILITY", 1e-300),
        "depth of populations": patch.object(model.CountModel, "_align_population_depths", lambda *_: None),
        "depth of cells": patch.object(
            count_model_imputer, "compute_depth_corrections", lambda _, totals: np.ones(len(totals), np.float32)
        ),
    }


def main() -> None:
    data_directory = build_parser(__doc__, data=True).parse_args().data
    datasets = [read_dataset(data_directory, f"real/{name}", min_cells=10) for name in DATASETS]
    timed_job = partial(tc.pp.impute_pblr, datasets[2], groupby="label")
    rows = []
    for correction, context in make_ablations().items():
        with context:
            scores = pd.DataFrame(map(score_held_out_molecules, datasets)).mean()
            rows.append(
                {
                    "Removed": correction,
                    "held-out information": f"{scores['held-out information']:.1f}",
                    "rare markers in their type": scores["predicted"] / scores["actual"],
                    "controls filled": score_treatment_gene(data_directory),
                    **score_noise_genes(),
                    "seconds": measure_seconds(timed_job, 5),
                }
            )
    print_table(pd.DataFrame(rows))


if __name__ == "__main__":
    main()

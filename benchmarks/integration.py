"""Compare batch alignment with Harmony, label transfer with two classifiers, and corrected expression with ComBat."""

from pathlib import Path

import numpy as np
import pandas as pd
import scanpy as sc
from _peers import embed_with_scanpy
from _tools import build_parser, print_table, read_dataset, read_labeled_dataset, to_dense
from anndata import AnnData
from clustering import BATCH_DATASETS
from sklearn.linear_model import LogisticRegression
from sklearn.neighbors import NearestNeighbors

import truecounts as tc


def score_embedding(embedding: np.ndarray, obs: pd.DataFrame) -> str:
    """Return the fraction of ten neighbors with another type, and those of other batches over their expected number."""
    neighbors = NearestNeighbors(n_neighbors=10, algorithm="brute").fit(embedding).kneighbors(return_distance=False)
    labels, batches = (obs[key].to_numpy(str) for key in ("label", "batch"))
    errors = pd.Series((labels[neighbors] != labels[:, None]).mean(axis=1)).groupby(labels)
    same_batch_fractions = pd.get_dummies(batches).groupby(labels).transform("mean").to_numpy()[pd.get_dummies(batches)]
    mixing = (batches[neighbors] != batches[:, None]).mean() / (1 - same_batch_fractions.mean())
    return f"{errors.mean()[errors.size() >= 10].mean():.3f} / {mixing:.2f}"


def score_alignment(name: str, adata: AnnData) -> dict[str, str]:
    tc.tl.consensus_cluster(adata, batch_key="batch")
    embeddings = {
        "truecounts": adata.obsm["X_consensus"],
        "Harmony": embed_with_scanpy(adata.X, adata.obs["batch"]).obsm["X_pca"],
        "PCA": embed_with_scanpy(adata.X).obsm["X_pca"],
    }
    return {"Dataset": name} | {method: score_embedding(values, adata.obs) for method, values in embeddings.items()}


def score_label_transfer(adata: AnnData, reference_batch: str) -> dict[str, float]:
    """Return each method's accuracy on the other batches. Logistic regression gets its best penalty."""
    is_reference = (adata.obs["batch"] == reference_batch).to_numpy()
    reference = adata[is_reference].copy()
    query = adata[~is_reference].copy()
    true_labels = query.obs.pop("label").astype(str)
    tc.pp.denoise(reference, groupby="label", lazy=True)
    tc.tl.ingest(query, reference, key="denoised", batch_key="batch", lazy=True)
    scores = {"truecounts": (query.obs.pop("label").astype(str) == true_labels).mean()}
    is_known = true_labels.map(reference.obs["label"].value_counts()) >= 10

    logged = AnnData(adata.X.astype(np.float32), obs=adata.obs)
    sc.pp.normalize_total(logged, target_sum=1e4)
    sc.pp.log1p(logged)
    logged = logged[:, np.argsort(-to_dense(logged.X[is_reference]).var(axis=0))[:2000]]
    reference, logged_query = (logged[mask].copy() for mask in (is_reference, ~is_reference))
    classifiers = [
        LogisticRegression(C=C, max_iter=300).fit(reference.X, reference.obs["label"]) for C in (0.01, 0.1, 1)
    ]
    scores["logistic regression"] = max(classifier.score(logged_query.X, true_labels) for classifier in classifiers)
    sc.pp.pca(reference)
    sc.pp.neighbors(reference)
    sc.tl.ingest(logged_query, reference, obs="label", embedding_method="pca")
    scores["`sc.tl.ingest`"] = (logged_query.obs["label"].astype(str) == true_labels).mean()
    return scores | {"known cells flagged": query.obs["label_novel"][is_known].mean()}


def build_correction_table(data_directory: Path) -> pd.DataFrame:
    """Thin each gene in a batch with 85% of the B cells and 15% of the others, and return the errors that remain."""
    adata = read_dataset(data_directory, "real/pbmc_facs", min_cells=100)
    rng = np.random.default_rng(0)
    is_b_cell, is_t_cell = ((adata.obs["label_coarse"] == label).to_numpy() for label in ("B cell", "T cell"))
    is_affected = rng.random(adata.n_obs) < np.where(is_b_cell, 0.85, 0.15)
    truth = to_dense(adata.X).astype(int)
    fractions = np.where(is_affected[:, None], np.exp(-rng.uniform(0, 2, adata.n_vars)), 1)
    adata.X = observed = rng.binomial(truth, fractions).astype(np.float32)
    adata.obs["batch"] = pd.Categorical(is_affected)
    tc.pp.denoise(adata, groupby="label_coarse", batch_key="batch")
    results = {"none": observed, "truecounts": adata.layers["denoised"]}
    sc.pp.normalize_total(adata)
    sc.pp.log1p(adata)
    results["ComBat"] = np.expm1(sc.pp.combat(adata, inplace=False))

    genes = np.minimum(truth[is_b_cell].mean(axis=0), truth[is_t_cell].mean(axis=0)) > 0.5
    contrasts = {
        "between batches, in B cells": (is_b_cell & is_affected, is_b_cell & ~is_affected),
        "between B and T cells": (is_b_cell, is_t_cell),
    }

    def compute_log_ratios(values: np.ndarray, masks: tuple[np.ndarray, np.ndarray]) -> np.ndarray:
        return np.log(values[masks[0]][:, genes].mean(axis=0) / values[masks[1]][:, genes].mean(axis=0))

    errors = {
        name: {
            method: np.std(compute_log_ratios(values, masks) - compute_log_ratios(truth, masks))
            for method, values in results.items()
        }
        for name, masks in contrasts.items()
    }
    return pd.DataFrame(errors).round(2).reset_index(names="Correction")


def main() -> None:
    data_directory = build_parser(__doc__, data=True).parse_args().data
    datasets = {name: read_labeled_dataset(data_directory, name) for name in BATCH_DATASETS}
    transfer_scores = {
        name: pd.DataFrame([score_label_transfer(adata, batch) for batch in adata.obs["batch"].unique()]).mean()
        for name, adata in datasets.items()
    }
    table = pd.DataFrame(transfer_scores).T
    table.loc["**Mean**"] = table.mean()
    print_table(table.round(3).reset_index(names="Dataset"))

    facs = read_labeled_dataset(data_directory, "pbmc_facs")
    is_sorted = np.random.default_rng(0).random(facs.n_obs) < 2 / 3
    facs.obs["batch"] = pd.Categorical(np.where(is_sorted, facs.obs["label_coarse"], "unsorted"))
    datasets["pbmc_facs, two thirds sorted"] = facs
    print_table(pd.DataFrame([score_alignment(name, adata) for name, adata in datasets.items()]))
    print_table(build_correction_table(data_directory))


if __name__ == "__main__":
    main()

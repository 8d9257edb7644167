"""Score the default clustering over five seeds beside Leiden, or with `--ablation` without each of its stages."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pandas as pd
from _peers import run_leiden
from _tools import build_parser, print_table, read_dataset, read_labeled_dataset
from anndata import AnnData
from scipy import sparse
from sklearn.metrics import adjusted_rand_score
from sklearn.metrics.cluster import contingency_matrix

import truecounts as tc
from truecounts._cluster import consensus, embedder, node, outliers, pipeline, representations
from truecounts._stats.depth import ExpectedLogExpression

DATASETS = (
    "pbmc_facs",
    "pbmc3k",
    "zeisel",
    "baron_mouse",
    "cellbench_rnamix",
    "pollen",
    "worm_neuron",
    "kidney",
    "paul",
)
BATCH_DATASETS = ("kang", "baron_human", "pbmc_three_chemistries", "kang_8_donors")
RESOLUTIONS = (0.05, 0.1, 0.2, 0.35, 0.5, 0.7, 1, 1.5, 2)
MAX_LEVELS = 50
N_SEEDS = 5


def compute_type_recovery(labels: pd.Series, partitions: Sequence[np.ndarray]) -> float:
    """Return the mean, over the types with ten cells or more, of the best F1 score of any cluster."""
    best_scores = 0
    for partition in partitions:
        table = contingency_matrix(labels, partition)
        scores = 2 * table / np.add.outer(table.sum(axis=1), table.sum(axis=0))
        best_scores = np.maximum(best_scores, scores.max(axis=1))
    return float(best_scores[table.sum(axis=1) >= 10].mean())


def score_tree(adata: AnnData, seed: int, batch_key: str | None = None) -> dict[str, float]:
    """Return the ARI of the default, the distinct and the best level, and the type recovery over all levels."""
    tc.tl.consensus_cluster(adata, batch_key=batch_key, rng=seed)
    tc.tl.cut_clusters(adata, distinct=True)
    levels = []
    for n_clusters in range(1, min(adata.uns["consensus"]["n_leaves"], MAX_LEVELS) + 1):
        tc.tl.cut_clusters(adata, n_clusters=n_clusters, key_added="level")
        levels.append(adata.obs["level"].cat.codes.to_numpy())
    labels = pd.factorize(adata.obs["label"])[0]
    return {
        "default": adjusted_rand_score(labels, adata.obs["consensus"]),
        "distinct": adjusted_rand_score(labels, adata.obs["consensus_distinct"]),
        "best level": max(adjusted_rand_score(labels, level) for level in levels),
        "recovery": compute_type_recovery(labels, levels),
    }


def build_accuracy_table(data_directory: Path, names: Sequence[str], batch_key: str | None) -> pd.DataFrame:
    tree_scores = {}
    leiden_scores = {}
    for name in names:
        adata = read_labeled_dataset(data_directory, name)
        tree_scores |= {(name, seed): score_tree(adata, seed, batch_key) for seed in range(N_SEEDS)}
        partitions = run_leiden(adata.X, RESOLUTIONS, batch_key and adata.obs[batch_key])
        labels = adata.obs["label"]
        leiden_scores[name] = [
            *(adjusted_rand_score(labels, partition) for partition in partitions),
            compute_type_recovery(labels, partitions),
        ]
    scores = pd.DataFrame(tree_scores).T.drop(columns="distinct")
    leiden = pd.DataFrame(leiden_scores, [*RESOLUTIONS, "recovery"]).T
    table = scores.groupby(level=0, sort=False).mean()
    best_resolution = leiden[list(RESOLUTIONS)].mean().idxmax()
    table[f"Leiden at {best_resolution}"] = leiden[best_resolution]
    table["Leiden's best"] = leiden[list(RESOLUTIONS)].max(axis=1)
    table["Leiden's recovery"] = leiden["recovery"]
    table.loc["**Mean**"] = table.mean()
    table.loc["Lowest seed"] = scores.groupby(level=1).mean().min()
    table.loc["Highest seed"] = scores.groupby(level=1).mean().max()
    return table.round(3).reset_index(names="Dataset")


def make_labeled_adata(counts: np.ndarray, labels: np.ndarray) -> AnnData:
    adata = AnnData(sparse.csr_array(counts, dtype=np.float32))
    adata.obs["label"] = pd.Categorical(labels)
    return adata


def make_known_cases(data_directory: Path) -> dict[str, tuple[AnnData, str]]:
    """Return inputs with a known answer, each with the entry of `score_tree` that measures it."""
    rng = np.random.default_rng(0)
    labels = rng.integers(25, size=2500)
    is_marker = np.arange(2000) // 16 == labels[:, None]
    program = np.outer(rng.normal(size=2500), rng.choice([-0.8, 0.8], 2000) * (np.arange(2000) >= 1700))
    program_case = make_labeled_adata(
        rng.poisson(np.exp(rng.normal(-0.7, 0.7, 2000) + 1.8 * is_marker + program)), labels
    )

    labels = rng.integers(120, size=9000)
    log_profiles = np.repeat(2.0 * (rng.random((10, 3000)) < 0.05), 12, axis=0)
    log_profiles[np.arange(120)[:, None], rng.permutation(3000)[: 120 * 15].reshape(120, 15)] += 2
    subtype_case = make_labeled_adata(rng.poisson(0.6 * np.exp(log_profiles)[labels]), labels)

    cells = read_dataset(data_directory, "real/pbmc_facs")
    cells = cells[cells.obs["label"].astype(str).str.contains("CD19|CD56")]
    fractions = np.where(np.arange(cells.n_obs) % 2, 0.1, 1)[:, None]
    depth_case = make_labeled_adata(
        rng.binomial(cells.X.toarray().astype(int), fractions), cells.obs["label"].to_numpy()
    )

    labels = np.where(np.arange(15_000) < 15, 2, np.arange(15_000) % 2)
    log_profiles = rng.normal(-1.5, 1, 4000) + 1.5 * (rng.random((2, 4000)) < 0.05)[[0, 1, 0]]
    log_profiles[2, rng.permutation(np.flatnonzero(log_profiles[0] > -1))[:30]] += 1.8
    rare_case = make_labeled_adata(rng.poisson(np.exp(log_profiles)[labels]), labels)
    return {
        "a subtype of 0.1%": (rare_case, "recovery"),
        "25 types under a program": (program_case, "default"),
        "120 subtypes": (subtype_case, "distinct"),
        "half at 10% depth": (depth_case, "default"),
        "heavy dropout": (read_dataset(data_directory, "splatter/dataset2_shape0.05"), "default"),
    }


def make_ablations() -> dict[str, AbstractContextManager[object]]:
    """Return a context that removes each stage."""
    predict = ExpectedLogExpression.predict
    fit_projection = representations._fit_projection

    def compute_zero_features(
        self: representations.NonzeroTransform, cells: pipeline.Cells
    ) -> representations.FeatureMatrix:
        return representations.FeatureMatrix.from_values(cells.values[:, self.genes] * 0)

    return {
        "nothing": nullcontext(),
        "recursion": patch.object(pipeline, "_MAX_DEPTH", 0),
        "depth centering": patch.object(
            ExpectedLogExpression, "predict", lambda self, size_factors: predict(self, np.ones_like(size_factors))
        ),
        "variance cap": patch.object(representations, "_VARIANCE_CAP", np.inf),
        "row normalization": patch.object(embedder.Embedder, "_normalize", lambda _, parts: parts),
        "two of three log representations": patch.object(
            representations,
            "_fit_projection",
            lambda transform, features, scales, *arguments: fit_projection(transform, features, scales[:1], *arguments),
        ),
        "nonzero representation": patch.object(representations.NonzeroTransform, "transform", compute_zero_features),
        "angle in the linkage": patch.object(consensus.build_consensus_tree, "__defaults__", (0,)),
        "refinement of leaves": patch.object(consensus, "refine_labels", lambda _, labels, max_iter: labels),
        "outlier axes": patch.object(outliers, "_MIN_MODE_DISTANCE", np.inf),
        "decisive splits": patch.object(node, "_DECISIVE_PVALUE", 0),
    }


def build_ablation_table(data_directory: Path) -> pd.DataFrame:
    datasets = [read_labeled_dataset(data_directory, name) for name in DATASETS]
    cases = make_known_cases(data_directory)
    rows = []
    dataset_scores = {}
    for stage, context in make_ablations().items():
        with context:
            scores = pd.DataFrame([score_tree(adata, seed) for adata in datasets for seed in range(2)])
            case_scores = {name: score_tree(adata, 0)[level] for name, (adata, level) in cases.items()}
        dataset_scores[stage] = scores.drop(columns="distinct").groupby(scores.index // 2).mean()
        differences = (dataset_scores[stage] - dataset_scores["nothing"]).mean(axis=1)
        # Each dataset is left out in turn. The stage is retained if removing it lowers the mean of the others.
        is_retained = differences.sum() - differences < 0
        cross_validation = {"retained": f"{is_retained.sum()}", "left-out gain": -(differences * is_retained).mean()}
        rows.append({"Removed": stage, **dataset_scores[stage].mean(), **cross_validation, **case_scores})
    return pd.DataFrame(rows).round(3)


def main() -> None:
    argument_parser = build_parser(__doc__, data=True)
    argument_parser.add_argument("--ablation", action="store_true")
    arguments = argument_parser.parse_args()
    if arguments.ablation:
        print_table(build_ablation_table(arguments.data))
    else:
        print_table(build_accuracy_table(arguments.data, DATASETS, None))
        print_table(build_accuracy_table(arguments.data, BATCH_DATASETS, "batch"))


if __name__ == "__main__":
    main()

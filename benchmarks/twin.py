"""Benchmark the realism and time of ESCO's fit and of the twin, and reproduce the ESCO supplement's Figure 2."""

from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import anndata as ad
import numpy as np
import pandas as pd
from _tools import build_parser, measure_seconds, print_table, read_dataset, to_dense
from scipy.cluster import hierarchy
from sklearn.decomposition import PCA
from sklearn.metrics import pairwise_distances_argmin_min

import truecounts as tc

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.image import AxesImage

DATASETS = ["zeisel", "pbmc_facs", "kang", "baron_mouse", "cellbench_dropseq"]
BATCH_DATASETS = ["baron_human", "kang", "pbmc_three_chemistries"]
N_GENES = 1000
MIN_CELLS_PER_TYPE = 60
FIGURE_SINGLE_TYPE = "pyramidal CA1"
FIGURE_N_GENES = 500
FIGURE_UMAP_TYPES = ["astrocytes_ependymal", "endothelial-mural", "microglia"]


def split_in_half(adata: ad.AnnData) -> tuple[ad.AnnData, ad.AnnData]:
    """Return random halves of the cells of the common types, restricted to the most highly expressed genes."""
    labels = adata.obs["label"].astype(str)
    adata = adata[labels.map(labels.value_counts()) >= MIN_CELLS_PER_TYPE]
    genes = np.sort(np.argsort(-np.ravel(adata.X.sum(axis=0)), kind="stable")[:N_GENES])
    order = np.random.default_rng(0).permutation(adata.n_obs)
    return adata[order[::2], genes].copy(), adata[order[1::2], genes].copy()


def log_normalize(adata: ad.AnnData, target_sum: float) -> np.ndarray:
    counts = to_dense(adata.X)
    return np.log1p(counts / np.maximum(counts.sum(axis=1, keepdims=True), 1) * target_sum)


def compute_novelty(training: ad.AnnData, held_out: ad.AnnData, simulated: ad.AnnData) -> float:
    """Return the median distance to the nearest training cell, for simulated over held-out cells. Copies score 0."""
    target_sum = np.median(np.ravel(training.X.sum(axis=1)))
    training_cells = log_normalize(training, target_sum)
    _, simulated_distances = pairwise_distances_argmin_min(log_normalize(simulated, target_sum), training_cells)
    _, held_out_distances = pairwise_distances_argmin_min(log_normalize(held_out, target_sum), training_cells)
    return float(np.median(simulated_distances) / np.median(held_out_distances))


def simulate_from_estimate(adata: ad.AnnData, groupby: str | None = "label") -> ad.AnnData:
    simulate = tc.sim.groups if groupby else tc.sim.single
    return simulate(params=tc.sim.estimate(adata, groupby=groupby), rng=0)


def simulate_from_twin(adata: ad.AnnData, groupby: str | None = "label") -> ad.AnnData:
    return tc.sim.like(adata, groupby=groupby, rng=0)


def measure_realism(data_directory: Path, datasets: list[str]) -> pd.DataFrame:
    """Fit each method to half of each dataset, and score it against the other half."""
    rows = []
    for dataset in datasets:
        training, held_out = split_in_half(read_dataset(data_directory, f"real/{dataset}"))
        candidates = {
            "real half": training,
            "ESCO's fit": simulate_from_estimate(training),
            "twin": simulate_from_twin(training),
        }
        for source, adata in candidates.items():
            scores = tc.metrics.realism(held_out, adata)
            if source == "twin":
                scores["novelty"] = compute_novelty(training, held_out, adata)
            rows.append({"Dataset": dataset, "Against": source, **scores.round(2)})
    return pd.DataFrame(rows)


def compute_batch_lisi(adata: ad.AnnData) -> float:
    """Return the mean effective number of batches near a cell, in 30 uncorrected principal components."""
    embedding = PCA(30, random_state=0).fit_transform(log_normalize(adata, 1000))
    return float(tc.metrics.lisi(ad.AnnData(obs=adata.obs[["batch"]], obsm={"X_pca": embedding})).mean())


def measure_batch_mixing(data_directory: Path, datasets: list[str]) -> pd.DataFrame:
    """Compare the mixing of real batches with that of a twin's fitted batches, and of its random ones."""
    rows = []
    for dataset in datasets:
        adata = read_dataset(data_directory, f"real/{dataset}")
        n_batches = adata.obs["batch"].nunique()
        twin = tc.sim.fit(adata, groupby="label", batch_key="batch")
        candidates = [adata, twin.sample(rng=0), twin.sample(batches=n_batches, rng=0)]
        rows.append((dataset, n_batches, *map(compute_batch_lisi, candidates)))
    return pd.DataFrame(rows, columns=["Dataset", "Batches", "Real", "Fitted effects", "Random effects"]).round(2)


def measure_time(data_directory: Path, datasets: list[str]) -> pd.DataFrame:
    """Time each method on the training half of each dataset, and on all of it."""
    rows = []
    for dataset in datasets:
        full_data = read_dataset(data_directory, f"real/{dataset}", min_cells=0)
        training, _ = split_in_half(full_data)
        for adata in (training, full_data):
            twin_seconds = measure_seconds(partial(simulate_from_twin, adata), 2)
            esco_seconds = measure_seconds(partial(simulate_from_estimate, adata), 2)
            rows.append((dataset, *adata.shape, twin_seconds, esco_seconds))
    return pd.DataFrame(rows, columns=["Dataset", "Cells", "Genes", "Twin, seconds", "ESCO's fit, seconds"])


def plot_gene_statistics(
    adata: ad.AnnData, variance_ax: "Axes", detection_ax: "Axes", heatmap_ax: "Axes"
) -> "AxesImage":
    """Plot the genes' variances, detection rates and correlations, and return the heat map's image."""
    summaries = tc.metrics.realism_summaries(adata)
    for ax, statistic, scale in ((variance_ax, "variance", "log"), (detection_ax, "detection", "linear")):
        ax.scatter(summaries["gene_mean"], summaries[f"gene_{statistic}"], s=4, color="0.25", linewidths=0)
        ax.set(xscale="log", yscale=scale, xlabel="gene mean", ylabel=f"gene {statistic}")
    variance_ax.set(xlim=(0.1, 300), ylim=(0.1, 30_000))
    detection_ax.set(xlim=(0.1, 300), ylim=(0, 1.02))

    top_genes = np.argsort(-summaries["gene_mean"])[:100]
    correlations = np.corrcoef(log_normalize(adata, 1000)[:, top_genes].T)
    order = hierarchy.leaves_list(hierarchy.linkage(correlations, "average", optimal_ordering=True))
    image = heatmap_ax.imshow(correlations[np.ix_(order, order)], cmap="RdBu_r", vmin=-0.4, vmax=0.4)
    heatmap_ax.set(xticks=[], yticks=[], xlabel="100 best-expressed genes")
    return image


def plot_umap(adata: ad.AnnData, ax: "Axes") -> None:
    import scanpy as sc

    normalized = ad.AnnData(log_normalize(adata, 10_000))
    sc.pp.pca(normalized, 30)
    sc.pp.neighbors(normalized)
    sc.tl.umap(normalized)
    for label in FIGURE_UMAP_TYPES:
        coordinates = normalized.obsm["X_umap"][(adata.obs["group"] == label).to_numpy()]
        ax.scatter(*coordinates.T, s=5, linewidths=0, label=label)
    ax.set(xticks=[], yticks=[], xlabel="UMAP 1", ylabel="UMAP 2")


def save_figure(data_directory: Path, path: Path) -> None:
    """Plot real cells, ESCO's fit and the twin in three columns."""
    import matplotlib.pyplot as plt
    from PIL import Image

    zeisel = read_dataset(data_directory, "real/zeisel")
    genes = np.random.default_rng(0).choice(zeisel.n_vars, FIGURE_N_GENES, replace=False)
    one_type = zeisel[zeisel.obs["label"] == FIGURE_SINGLE_TYPE, genes].copy()
    three_types = zeisel[zeisel.obs["label"].isin(FIGURE_UMAP_TYPES)].copy()
    three_types.obs["group"] = three_types.obs["label"]
    columns = {
        "Real": (one_type, three_types),
        "ESCO's fit": (simulate_from_estimate(one_type, None), simulate_from_estimate(three_types)),
        "Twin": (simulate_from_twin(one_type, None), simulate_from_twin(three_types)),
    }
    figure, axes = plt.subplots(4, 3, figsize=(9, 11), layout="constrained")
    for (title, (gene_data, umap_data)), column_axes in zip(columns.items(), axes.T, strict=True):
        variance_ax, detection_ax, heatmap_ax, umap_ax = column_axes
        variance_ax.set_title(title)
        image = plot_gene_statistics(gene_data, variance_ax, detection_ax, heatmap_ax)
        plot_umap(umap_data, umap_ax)
    figure.colorbar(image, ax=axes[2], label="correlation", shrink=0.8)
    handles, labels = umap_ax.get_legend_handles_labels()
    figure.legend(handles, labels, loc="outside lower center", ncols=3, markerscale=3, frameon=False)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=90)
    Image.open(path).convert("RGB").quantize(128).save(path, optimize=True)


def main() -> None:
    arguments = build_parser(__doc__, data=True)
    arguments.add_argument("part", choices=["accuracy", "batches", "time", "figure"])
    arguments.add_argument("--datasets", nargs="+")
    options = arguments.parse_args()
    if options.part == "figure":
        save_figure(options.data, Path(__file__).parents[1] / "docs/figures/twin_zeisel.png")
    elif options.part == "batches":
        print_table(measure_batch_mixing(options.data, options.datasets or BATCH_DATASETS))
    else:
        measure = measure_realism if options.part == "accuracy" else measure_time
        print_table(measure(options.data, options.datasets or DATASETS))


if __name__ == "__main__":
    main()

"""The paper's two consensus clusterings: of matrix factorizations, and of shared nearest neighbor (SNN) graphs."""

from typing import Any, NamedTuple

import numpy as np
from scipy import sparse
from scipy.cluster import hierarchy
from scipy.spatial.distance import squareform

from truecounts._cluster.consensus import build_consensus_tree, group_by_pattern
from truecounts._cluster.pipeline import cluster_counts
from truecounts._io import CountMatrix
from truecounts._stats import (
    compute_gene_moments,
    compute_pca,
    log_normalize,
    make_indicator_matrix,
    relabel_by_size,
    scale_genes,
)
from truecounts._stats.graph import build_snn_graph, run_leiden
from truecounts._utils import logger, require_memory, track_progress

from . import nmf
from .input import PBLRInput

# Both methods are quadratic in the cells: NMF in time and memory, and the exact neighbors in time.
MAX_CELLS = {"nmf": 10_000, "snn": 100_000}

_MIN_SELECTED_GENES = 3  # Over fewer genes, all correlations between cells are 1 or -1.
_MIN_COPHENETIC_DIFFERENCE = 0.1
_N_AFFINITIES = 3
_TARGET_SUM = 1e4
_N_COMPONENTS = 30
_ANGLE_WEIGHT = 0.02  # Less than one run, so that it only breaks ties.
_N_NEIGHBORS = 20
_RESOLUTIONS = (0.1, 0.2, 0.3, 0.4, 0.5)
_N_SINGULAR_VALUES = 30
_MIN_SINGULAR_FRACTION = 0.01


class PBLRClusters(NamedTuple):
    """The result of one of the paper's clusterings."""

    labels: np.ndarray
    runs: np.ndarray  # Shape `(n_cells, n_runs)`: the partitions that were combined.
    evidence: dict[str, Any]  # Entries of `uns`.


def check_cell_count(method: str, n_cells: int, n_clusters: int | None) -> None:
    """Raise `ValueError` if `method` cannot cluster `n_cells` cells into `n_clusters`."""
    if n_cells == 1 or n_cells > MAX_CELLS[method]:
        raise ValueError(
            f"method={method!r} compares all pairs of cells and takes from 2 to {MAX_CELLS[method]:,}, "
            f"not {n_cells:,}. Use the default, method='ensemble'."
        )
    if n_clusters is not None and n_clusters > n_cells > 0:
        raise ValueError(f"`n_clusters={n_clusters}` is more than the {n_cells} cells. Ask for fewer clusters.")


def compute_linkage(runs: np.ndarray) -> tuple[np.ndarray, float]:
    """Return the exact average linkage of one minus the co-association, and its cophenetic correlation."""
    indicators = make_indicator_matrix(runs).toarray()
    distances = 1 - squareform(indicators @ indicators.T, checks=False) / np.float64(runs.shape[1])
    linkage = hierarchy.linkage(distances, "average")
    # A tree represents equal distances exactly, although their correlation is undefined.
    return linkage, float(hierarchy.cophenet(linkage, distances)[0]) if np.ptp(distances) else 1.0


def _cut_linkage(linkage: np.ndarray, n_clusters: int) -> np.ndarray:
    # The merges are cut by their order, since tied heights would give fewer clusters than requested.
    ordered = np.column_stack([linkage[:, :2], np.arange(1, len(linkage) + 1), linkage[:, 3]])
    return relabel_by_size(hierarchy.fcluster(ordered, len(linkage) + 1 - n_clusters, "distance"))


def combine_nmf_runs(symmetric_runs: np.ndarray, incomplete_runs: np.ndarray, n_clusters: int) -> PBLRClusters:
    """Cut the consensus with the clearly higher cophenetic correlation, or else the mean of the two."""
    runs = {"symnmf": symmetric_runs, "inmf": incomplete_runs}
    linkages = {name: compute_linkage(labels) for name, labels in runs.items()}
    cophenetic = {name: correlation for name, (_, correlation) in linkages.items()}
    winner = max(cophenetic, key=cophenetic.__getitem__)
    if cophenetic[winner] - min(cophenetic.values()) <= _MIN_COPHENETIC_DIFFERENCE:
        winner = "mean"
        # Repeating the smaller set of runs gives the two consensus matrices equal weight.
        n_repeats = symmetric_runs.shape[1] // incomplete_runs.shape[1]
        runs[winner] = np.hstack([symmetric_runs, np.tile(incomplete_runs, n_repeats)])
        linkages[winner] = compute_linkage(runs[winner])
    evidence = {"cophenetic": cophenetic, "winner": winner}
    return PBLRClusters(_cut_linkage(linkages[winner][0], n_clusters), runs[winner].astype(np.int16), evidence)


def cluster_by_nmf(log_expression: np.ndarray, n_clusters: int, rng: np.random.Generator) -> PBLRClusters:
    """Return the consensus of symmetric and incomplete NMF, given the selected genes' float32 log10(x + 1)."""
    affinities = track_progress(nmf.iter_affinities(log_expression), "SymNMF", _N_AFFINITIES)
    symmetric_runs = np.hstack([nmf.run_symmetric_nmf(affinity, n_clusters, rng) for affinity in affinities])
    return combine_nmf_runs(symmetric_runs, nmf.run_incomplete_nmf(log_expression, n_clusters, rng), n_clusters)


def compute_scaled_components(counts: sparse.csr_array, totals: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return the principal components of the z-scores of the log-normalized counts."""
    log_expression = log_normalize(counts, totals / _TARGET_SUM)
    return compute_pca(scale_genes(log_expression, *compute_gene_moments(log_expression)), _N_COMPONENTS, rng).scores


def count_clusters(runs: np.ndarray) -> tuple[int, np.ndarray]:
    """Return the number of large singular values of the consensus matrix, and its leading singular values."""
    indicators = make_indicator_matrix(runs)
    # This small Gram matrix has the same singular values as the matrix of all pairs of cells.
    gram = (indicators.T @ indicators).toarray() / runs.shape[1]
    singular_values = np.linalg.svd(gram, compute_uv=False)[:_N_SINGULAR_VALUES]
    return int((singular_values > _MIN_SINGULAR_FRACTION * singular_values.sum()).sum()), singular_values


def cluster_by_snn(embedding: np.ndarray, n_clusters: int | None, rng: np.random.Generator) -> PBLRClusters:
    """Return the consensus of the communities of the SNN graph at several resolutions."""
    runs = run_leiden(*build_snn_graph(embedding, _N_NEIGHBORS), len(embedding), _RESOLUTIONS, rng)
    n_estimated, singular_values = count_clusters(runs)
    groups = group_by_pattern(runs)
    tree = build_consensus_tree(runs, embedding - embedding.mean(axis=0), groups, _ANGLE_WEIGHT)
    if n_clusters is not None and n_clusters > tree.n_leaves:
        raise ValueError(
            f"`n_clusters={n_clusters}` is more than the {tree.n_leaves} that method='snn' distinguishes at its "
            "resolutions. Ask for fewer, or use method='ensemble'."
        )
    labels = relabel_by_size(tree.cut_into(n_clusters or n_estimated)[groups])
    return PBLRClusters(labels, runs, {"singular_values": singular_values})


def run_pblr_clustering(
    counts: CountMatrix,
    method: str,
    rng: np.random.Generator,
    *,
    n_clusters: int | None,
    candidate_genes: np.ndarray | None,
    variable_genes: np.ndarray | str,
    normalize_depth: bool,
) -> tuple[PBLRClusters, np.ndarray]:
    """Select genes among the columns `candidate_genes`, cluster by `method`, and return the selected columns too."""
    if method == "nmf" and n_clusters is None:  # The paper takes the number of clusters as given.
        n_clusters = cluster_counts(counts, rng, genes=candidate_genes, default_level_only=True).n_default_clusters
    pblr_input = PBLRInput.from_counts(counts, normalize_depth=normalize_depth)
    genes = np.flatnonzero(pblr_input.select_genes(counts.source.adata, variable_genes, candidate_genes))
    if len(genes) < _MIN_SELECTED_GENES:
        logger.info(f"consensus_cluster: only {len(genes)} variable genes, so all genes are used")
        genes = np.flatnonzero(counts.source.is_gene) if candidate_genes is None else candidate_genes

    if method == "snn" or n_clusters is None:
        components = compute_scaled_components(
            pblr_input.read_expression(genes), counts.depth * pblr_input.factors, rng
        )
        return cluster_by_snn(components, n_clusters, rng), genes
    # The linkage's distances, the copies of the genes for ranking and fitting, and the memberships of the runs.
    n_cells = counts.shape[0]
    n_bytes = n_cells * (16 * n_cells + 48 * len(genes) + 8 * _N_AFFINITIES * nmf.N_STARTS * n_clusters)
    require_memory(n_bytes, "method='nmf'", "Use method='ensemble'.")
    return cluster_by_nmf(pblr_input.read_log_expression(genes), n_clusters, rng), genes

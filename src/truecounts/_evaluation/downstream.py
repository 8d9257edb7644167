"""Minimal versions of the analyses that follow imputation. Each takes dense cells x genes log expression."""

import numpy as np
from anndata import AnnData
from scipy import sparse, stats
from scipy.sparse.linalg import eigsh
from sklearn.neighbors import kneighbors_graph

from truecounts._cluster.pipeline import cluster_counts
from truecounts._io import read_counts
from truecounts._stats import compute_pca, select_top_k

_N_VARIABLE_GENES = 2000
_N_COMPONENTS = 10
_N_NEIGHBORS = 15
_STOPPING_PROBABILITY = 1e-4  # Per step of the random walk. It keeps distances finite in a disconnected graph.


def cluster_cells(counts: np.ndarray | sparse.csr_array, seed: int) -> np.ndarray:
    """Return the default clustering of counts, which may be fractional."""
    matrix = read_counts(AnnData(counts), input_scale="counts")
    return cluster_counts(matrix, np.random.default_rng(seed), default_level_only=True).get_labels()


def _compute_embedding(log_expression: np.ndarray) -> np.ndarray:
    variable_genes = select_top_k(log_expression.var(axis=0), _N_VARIABLE_GENES)
    return compute_pca(log_expression[:, variable_genes], _N_COMPONENTS, np.random.default_rng(0), n_iter=7).scores


def bisect_cells(log_expression: np.ndarray) -> np.ndarray:
    """Return the labels 0 and 1 that split the cells at the median of their first principal component."""
    ranks = np.argsort(np.argsort(_compute_embedding(log_expression)[:, 0]))
    return ranks * 2 // len(log_expression)


def compute_diffusion_pseudotime(log_expression: np.ndarray, is_root: np.ndarray) -> np.ndarray:
    """Return each cell's diffusion distance from the root cells in the kNN graph (Haghverdi et al. 2016)."""
    graph = sparse.csr_array(kneighbors_graph(_compute_embedding(log_expression), _N_NEIGHBORS))
    graph = graph.maximum(graph.T)
    inverse_sqrt_degrees = sparse.diags_array(graph.sum(axis=1) ** -0.5)
    normalized_graph = inverse_sqrt_degrees @ graph @ inverse_sqrt_degrees
    initial_vector = np.random.default_rng(0).normal(size=len(log_expression))
    eigenvalues, eigenvectors = eigsh(normalized_graph, _N_COMPONENTS + 1, which="LA", v0=initial_vector)
    coordinates = inverse_sqrt_degrees @ eigenvectors * (eigenvalues / (1 + _STOPPING_PROBABILITY - eigenvalues))
    return np.linalg.norm(coordinates - np.median(coordinates[is_root], axis=0), axis=1)


def _compute_t_statistics(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the two-sample t-statistic of each column, or 0 where both samples are constant."""
    standard_errors = np.sqrt(first.var(axis=0) / len(first) + second.var(axis=0) / len(second))
    return (first.mean(axis=0) - second.mean(axis=0)) / np.where(standard_errors > 0, standard_errors, np.inf)


def compute_marker_percentiles(log_expression: np.ndarray, groups: np.ndarray, marker_groups: np.ndarray) -> np.ndarray:
    """Return, for each true marker, the fraction of other genes that its group's t-test ranks lower.

    The mean of the result is the AUROC.

    Parameters
    ----------
    log_expression
        Array of shape `(n_cells, n_genes)`.
    groups
        Integer array of shape `(n_cells,)`.
    marker_groups
        Integer array of shape `(n_genes,)`: the group that each gene marks, or -1.
    """
    percentiles = [np.empty(0)]
    for group in np.intersect1d(groups, marker_groups):
        in_group = groups == group
        is_marker = marker_groups == group
        if in_group.all() or is_marker.all():
            continue
        t_statistics = _compute_t_statistics(log_expression[in_group], log_expression[~in_group])
        n_lower = stats.rankdata(t_statistics)[is_marker] - stats.rankdata(t_statistics[is_marker])
        percentiles.append(n_lower / (~is_marker).sum())
    return np.concatenate(percentiles)

"""Operations on cluster labels, which are integers starting at zero."""

import numpy as np
from scipy import sparse

from truecounts._utils.types import DenseOrCSR

from .sparse import make_csr, to_dense


def relabel_by_size(labels: np.ndarray) -> np.ndarray:
    """Renumber the clusters 0, 1, ... by decreasing size, breaking ties by first occurrence."""
    _, first_indices, codes, cluster_sizes = np.unique(
        labels, return_index=True, return_inverse=True, return_counts=True
    )
    cluster_order = np.lexsort((first_indices, -cluster_sizes))
    return np.argsort(cluster_order)[codes]


def make_indicator_matrix(labels: np.ndarray, n_clusters: np.ndarray | None = None) -> sparse.csr_array:
    """Return the one-hot encoding of one or several partitions.

    Parameters
    ----------
    labels
        Array of shape `(n_cells,)` or `(n_cells, n_partitions)`.
    n_clusters
        The number of clusters in each partition. By default, its maximum label plus one.

    Returns
    -------
    A float32 matrix of shape `(n_cells, sum(n_clusters))`, in which the partitions are concatenated by column.
    """
    labels = np.column_stack([labels]).astype(np.int32)
    n_cells, n_partitions = labels.shape
    offsets = np.append(0, np.cumsum(labels.max(axis=0) + 1 if n_clusters is None else n_clusters))
    indices = (labels + offsets[:-1]).ravel()
    indptr = np.arange(n_cells + 1) * n_partitions
    return make_csr(np.ones(labels.size, np.float32), indices, indptr, (n_cells, offsets[-1]))


def compute_group_means(values: DenseOrCSR, labels: np.ndarray) -> np.ndarray:
    """Return the mean row of each cluster, with shape `(n_clusters, n_columns)`. An empty cluster has zeros."""
    sums = make_indicator_matrix(labels).T @ values
    return to_dense(sums) / np.maximum(np.bincount(labels), 1)[:, None]


def split_indices_by_label(labels: np.ndarray) -> list[np.ndarray]:
    """Return the sorted indices of the cells with each label."""
    boundaries = np.cumsum(np.bincount(labels))[:-1]
    return np.split(np.argsort(labels, kind="stable"), boundaries)

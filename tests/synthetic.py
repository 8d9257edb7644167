"""Small datasets that are drawn with NumPy alone, so that the tests do not depend on the package's simulator."""

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse, special


def to_dense(matrix):
    """Convert a dense, sparse or dask matrix to a NumPy array."""
    matrix = matrix.compute() if hasattr(matrix, "compute") else matrix
    return matrix.toarray() if sparse.issparse(matrix) else np.asarray(matrix)


def simulate_populations(sizes=(60, 50, 40), n_genes=200, *, depth=600, effect=1.5, dropout=False, seed=0):
    """Simulate negative binomial counts in which each population upregulates a random tenth of the genes.

    Parameters
    ----------
    sizes
        The number of cells in each population.
    n_genes
        The number of genes.
    depth
        The median library size.
    effect
        The natural log fold change of the upregulated genes.
    dropout
        Whether to set entries of `X` to zero, with a probability that decreases with their rate.
    seed
        The seed of the generator.

    Returns
    -------
    An AnnData with the populations in `obs["label"]`, the counts before dropout in `layers["truth"]`, and their Poisson
    rates in `layers["rates"]`.
    """
    rng = np.random.default_rng(seed)
    labels = rng.permutation(np.repeat(np.arange(len(sizes)), sizes))
    base_means = rng.gamma(0.8, size=n_genes)
    is_upregulated = rng.random((len(sizes), n_genes)) < 0.1
    profiles = base_means * np.exp(effect * is_upregulated)
    profiles /= profiles.sum(axis=1, keepdims=True)
    means = rng.lognormal(np.log(depth), 0.3, (len(labels), 1)) * profiles[labels]
    rates = means * rng.gamma(5, 0.2, means.shape)
    true_counts = rng.poisson(rates)
    dropout_probabilities = special.expit(1 - np.log(rates + 1e-12)) * dropout
    is_dropped = rng.random(true_counts.shape) < dropout_probabilities

    adata = AnnData(sparse.csr_matrix(true_counts * ~is_dropped, dtype=np.float32))
    adata.var_names = [f"gene{gene}" for gene in range(n_genes)]
    adata.obs["label"] = pd.Categorical([f"type{label}" for label in labels])
    adata.layers["truth"] = true_counts.astype(np.float32)
    adata.layers["rates"] = rates.astype(np.float32)
    return adata


def log_normalize_copy(adata, total=1e4, base=None):
    """Return a copy of `adata` after scanpy's `normalize_total` and `log1p`."""
    import scanpy as sc

    adata = adata.copy()
    sc.pp.normalize_total(adata, target_sum=total)
    sc.pp.log1p(adata, base=base)
    return adata


def compute_log_error(estimate, truth):
    """Return the sum of squared differences on the log1p scale."""
    return ((np.log1p(to_dense(estimate)) - np.log1p(to_dense(truth))) ** 2).sum()


def limit_clustering_sample(monkeypatch, n_cells):
    """Let `n_cells` shape the tree of clusters, with fewer in the PCA and in the graph, as in an atlas."""
    from truecounts._cluster import node, pipeline

    monkeypatch.setattr(pipeline, "MAX_SAMPLE_CELLS", n_cells)
    n_fit_cells = max(n_cells // 5, 200)
    root_size = node.ROOT_SIZE._replace(max_fit_cells=n_fit_cells, max_graph_cells=max(n_cells // 10, 150))
    monkeypatch.setattr(node, "ROOT_SIZE", root_size)
    monkeypatch.setattr(node, "CHILD_SIZE", node.CHILD_SIZE._replace(max_fit_cells=n_fit_cells // 2))


def add_batch_effects(adata, batches, *, std=0.5, seed=1):
    """Redraw `X` with a lognormal effect of each batch on each gene, and store `batches` in `obs["batch"]`."""
    rng = np.random.default_rng(seed)
    effects = np.exp(rng.normal(0, std, (np.max(batches) + 1, adata.n_vars)))
    adata.X = sparse.csr_matrix(rng.poisson(adata.layers["rates"] * effects[batches]), dtype=np.float32)
    adata.obs["batch"] = pd.Categorical([f"batch{batch}" for batch in batches])
    return adata

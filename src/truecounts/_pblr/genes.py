"""The two variable gene selectors of the PBLR paper. Both take a cells x genes matrix on a linear scale."""

import numpy as np
import pandas as pd
from scipy import sparse, stats

from truecounts._stats import compute_fano_scores, compute_gene_moments
from truecounts._utils import make_slices, thread_map

_MIN_LOG_MEAN = 0.01
_MAX_LOG_MEAN = 3.5
_MIN_FANO_Z_SCORE = 0.5
_GINI_SIGNIFICANCE_LEVEL = 0.05
_MAX_GINI_KNOTS = 20
_MIN_GENES_PER_KNOT = 50
_BLOCK_GENES = 256


def select_fano_genes(expression: sparse.csr_array) -> np.ndarray:
    """Return a mask of the moderately expressed genes whose log Fano factor is high for their mean."""
    means, variances = compute_gene_moments(expression)
    is_variable = variances > 0
    selected_mask = np.zeros(len(means), bool)
    if is_variable.any():
        z_scores = compute_fano_scores(means[is_variable], variances[is_variable])
        selected_mask[is_variable] = z_scores > _MIN_FANO_Z_SCORE
    log_means = np.log1p(means)
    return selected_mask & (log_means > _MIN_LOG_MEAN) & (log_means < _MAX_LOG_MEAN)


def compute_gini_indices(expression: sparse.csr_array) -> np.ndarray:
    """Return each gene's mean absolute difference between cells, divided by twice its mean, which must be positive."""
    n_cells, n_genes = expression.shape
    genes_by_cells = expression.T.tocsr()
    rank_weights = (2 * np.arange(n_cells) + 1 - n_cells) / n_cells

    def process_block(genes: slice) -> np.ndarray:
        sorted_values = np.sort(genes_by_cells[genes].toarray())
        return sorted_values @ rank_weights / sorted_values.sum(axis=1, dtype=float)

    return np.concatenate(thread_map(process_block, make_slices(n_genes, _BLOCK_GENES)))


def select_gini_genes(expression: sparse.csr_array) -> np.ndarray:
    """Return a mask of the genes whose Gini index is significantly high for their maximum, as in rare cell types."""
    maxima = expression.max(axis=0).toarray().ravel()
    is_detected = maxima > 0
    log_maxima = np.log2(maxima[is_detected])
    gini_indices = compute_gini_indices(expression[:, is_detected])

    # The trend interpolates the medians of quantile bins, so the outliers that it must detect do not bias it.
    n_bins = min(len(log_maxima) // _MIN_GENES_PER_KNOT, _MAX_GINI_KNOTS)
    bin_edges = np.unique(np.quantile(log_maxima, np.linspace(0, 1, n_bins + 1)))
    bins = np.digitize(log_maxima, bin_edges[1:-1])
    knots = pd.DataFrame({"log_maximum": log_maxima, "gini": gini_indices}).groupby(bins).median()
    residuals = gini_indices - np.interp(log_maxima, knots["log_maximum"], knots["gini"])

    critical_value = stats.norm.isf(_GINI_SIGNIFICANCE_LEVEL)
    selected_mask = np.zeros(len(maxima), bool)
    selected_mask[is_detected] = residuals - residuals.mean() > critical_value * residuals.std()
    return selected_mask


GENE_SELECTORS = {"fano": select_fano_genes, "gini": select_gini_genes}

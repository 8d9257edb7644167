"""The selection of the genes to correlate."""

from typing import NamedTuple

import numpy as np

from truecounts._stats import select_top_k
from truecounts._stats.depth import compute_fano_factors, compute_gene_weights, sum_depth_moments

from .inputs import CoexpressionInput


class SelectedGenes(NamedTuple):
    """The genes to correlate."""

    var_indices: np.ndarray  # Into `adata.var`, in increasing order.
    columns: np.ndarray  # Into the matrix.


def _score_informativeness(depth_moments: np.ndarray, depths: np.ndarray) -> np.ndarray:
    """Return a score that increases with a gene's mean, and with the fraction of its variance beyond Poisson noise."""
    n_cells = int(np.count_nonzero(depths))
    poisson_fractions = compute_gene_weights(compute_fano_factors(depth_moments, n_cells, depths.sum()))
    return np.log1p(np.maximum(depth_moments[0], 0) / n_cells) * (1.2 - poisson_fractions)


def select_genes(data: CoexpressionInput) -> SelectedGenes:
    """Return the candidates that `data.gene_rule` selects: all genes of a mask, or the top `data.n_top_genes`."""
    genes = data.candidate_genes
    columns = data.gene_columns[genes]
    depths = data.depth.cell_depths * (data.groups >= 0)
    depth_moments = data.matrix.sum(sum_depth_moments, depths)[:, columns]
    n_invalid = np.count_nonzero(~np.isfinite(depth_moments[0]))
    if n_invalid:
        raise ValueError(
            f"{data.source.name} contains NaN or infinite values in {n_invalid:,} genes. "
            "Replace these values, or pass another `layer`."
        )
    if data.gene_rule == "best expressed":
        scores = depth_moments[0]
    elif data.gene_rule == "most informative":
        scores = _score_informativeness(depth_moments, depths)
    else:
        return SelectedGenes(genes, columns)
    top_indices = select_top_k(scores, data.n_top_genes)
    return SelectedGenes(genes[top_indices], columns[top_indices])

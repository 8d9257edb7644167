"""Metrics that compare a result with a ground truth."""

from ._embedding import lisi, manifold_preservation
from ._expression import cell_correlation, coexpression_error, gene_correlation, squared_error
from ._labels import ari, nmi
from ._order import kendall_tau, pos
from ._realism import realism, realism_summaries

__all__ = [
    "ari",
    "cell_correlation",
    "coexpression_error",
    "gene_correlation",
    "kendall_tau",
    "lisi",
    "manifold_preservation",
    "nmi",
    "pos",
    "realism",
    "realism_summaries",
    "squared_error",
]

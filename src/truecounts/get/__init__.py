"""Read results and the truth of a simulation out of an AnnData."""

from ._clusters import cluster_tree
from ._coexpression import coexpression
from ._imputed import imputed
from ._markers import markers
from ._truth import true_abundance, true_coexpression, true_dropout, true_markers, true_means

__all__ = [
    "cluster_tree",
    "coexpression",
    "imputed",
    "markers",
    "true_abundance",
    "true_coexpression",
    "true_dropout",
    "true_markers",
    "true_means",
]

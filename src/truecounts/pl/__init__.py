"""Plots of the results, with the conventions of `scanpy.pl`."""

from ._abundance import abundance
from ._benchmark import benchmark
from ._cluster import cluster_evidence, consensus
from ._coexpression import coexpression
from ._dotplot import dotplot
from ._imputed import imputed_embedding, imputed_heatmap, imputed_scatter
from ._lineage import lineage
from ._power import power
from ._realism import realism
from ._tree import cluster_tree
from ._volcano import volcano
from ._zeros import zeros

__all__ = [
    "abundance",
    "benchmark",
    "cluster_evidence",
    "cluster_tree",
    "coexpression",
    "consensus",
    "dotplot",
    "imputed_embedding",
    "imputed_heatmap",
    "imputed_scatter",
    "lineage",
    "power",
    "realism",
    "volcano",
    "zeros",
]

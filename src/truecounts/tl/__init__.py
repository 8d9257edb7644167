"""Cluster cells, correlate genes and judge imputation."""

from ._benchmark import benchmark
from ._cluster import consensus_cluster
from ._coexpression import coexpression
from ._compare import compare_abundance, compare_expression
from ._differential_coexpression import differential_coexpression
from ._ingest import ingest
from ._levels import cut_clusters, test_clusters
from ._markers import markers
from ._modules import gene_modules

__all__ = [
    "benchmark",
    "coexpression",
    "compare_abundance",
    "compare_expression",
    "consensus_cluster",
    "cut_clusters",
    "differential_coexpression",
    "gene_modules",
    "ingest",
    "markers",
    "test_clusters",
]

"""Read matrices, annotations and stored results from an AnnData, and write results to it."""

from .annotations import (
    ColumnKeys,
    GeneSelector,
    Labels,
    check_adata,
    describe_columns,
    find_genes,
    get_optional_column,
    read_batches,
    read_column,
    read_covariates,
    read_embedding,
    read_labels,
    read_mask,
    to_dataframe,
    to_name_list,
)
from .block_matrix import BlockMatrix
from .count_matrix import CountMatrix, read_counts
from .records import Record, check_writable, find_record_keys, read_record, write_record
from .scales import Scale
from .source import MatrixSource

__all__ = [
    "BlockMatrix",
    "ColumnKeys",
    "CountMatrix",
    "GeneSelector",
    "Labels",
    "MatrixSource",
    "Record",
    "Scale",
    "check_adata",
    "check_writable",
    "describe_columns",
    "find_genes",
    "find_record_keys",
    "get_optional_column",
    "read_batches",
    "read_column",
    "read_counts",
    "read_covariates",
    "read_embedding",
    "read_labels",
    "read_mask",
    "read_record",
    "to_dataframe",
    "to_name_list",
    "write_record",
]

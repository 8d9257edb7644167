"""Reading and validation of the matrix, cells and candidate genes that co-expression is estimated from."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from anndata import AnnData

from truecounts._io import (
    ColumnKeys,
    CountMatrix,
    MatrixSource,
    read_counts,
    read_labels,
    read_mask,
    to_name_list,
)
from truecounts._io.scales import check_input_scale
from truecounts._io.source import match_names
from truecounts._utils import check_choice, check_integer

from .blocks import BlockReader
from .depth import Depth, read_depth

Method = Literal["latent", "pearson", "spearman", "kendall", "cosine"]
# How the genes are selected. The value is stored in `params["genes"]`.
GeneRule = Literal["mask_var", "highly_variable", "best expressed", "most informative"]

_MIN_GROUP_CELLS = 3  # The correlation of two cells is always 1 or -1.
_MAX_DETECTION_RATE = 0.9  # Single-cell data that were not smoothed have a lower fraction of nonzero values.
_DEFAULT_N_TOP_GENES = 2000


@dataclass(frozen=True, kw_only=True)
class InputOptions:
    """The arguments of `tl.coexpression` that determine which values and cells are read."""

    method: Method
    layer: str | None
    use_raw: bool
    input_scale: str
    depth_key: str | None
    groupby: ColumnKeys | None
    group: str | None
    batch_key: ColumnKeys | None

    def to_dict(self) -> dict[str, Any]:
        """Return the options under their stored keys, whose order is part of the record's fingerprint."""
        return {
            "method": self.method,
            "layer": self.layer,
            "use_raw": self.use_raw,
            "input_scale": self.input_scale,
            "depth_key": self.depth_key,
            "groupby": self.groupby,
            "group": self.group,
            "batch_key": self.batch_key,
        }

    @classmethod
    def from_dict(cls, params: Mapping[str, Any]) -> "InputOptions":
        """Restore the options from a record's `params`, which omit the values that are None."""
        return cls(
            method=params["method"],
            layer=params.get("layer"),
            use_raw=bool(params["use_raw"]),
            input_scale=params["input_scale"],
            depth_key=params.get("depth_key"),
            groupby=params.get("groupby"),
            group=params.get("group"),
            batch_key=params.get("batch_key"),
        )


@dataclass(frozen=True, kw_only=True)
class CoexpressionInput:
    """The validated input of the co-expression pipelines."""

    options: InputOptions
    source: MatrixSource
    counts: CountMatrix | None  # None if the values are imputed or cannot be converted to counts.
    matrix: BlockReader  # `counts` for the latent method, and the stored values for the others.
    groups: np.ndarray  # Each cell's combination of group and batch, negative for an excluded cell.
    depth: Depth  # The size factors or `obs[depth_key]` for the latent method, and ones for the others.
    gene_columns: np.ndarray  # The column in `matrix` of each gene of `adata.var`. They differ for `.raw`.
    candidate_genes: np.ndarray  # Indices into `adata.var`.
    gene_rule: GeneRule
    n_top_genes: int  # How many candidates to select, if `gene_rule` ranks them.

    @property
    def supports_pvalues(self) -> bool:
        """Whether the values are observed counts, possibly normalized. P-values of imputed values would be invalid."""
        if self.counts is None:
            return False
        return self.options.method == "latent" or self.counts.scale.content != "continuous"


def format_group_name(group: object) -> str | None:
    """Return the name that `read_labels` gives to a label, or to a tuple with one label for each column."""
    return None if group is None else "_".join(map(str, to_name_list(group)))


def _read_observed_counts(adata: AnnData, options: InputOptions) -> CountMatrix | None:
    """Return the counts. If there are none, raise for the latent method, and return None for the others."""
    try:
        counts = read_counts(adata, options.layer, options.use_raw, options.input_scale)
    except ValueError as error:
        if options.method == "latent":
            raise ValueError(f"{error} method='pearson' accepts any values, but then gives no p-values.") from None
        return None
    if options.method == "latent" and options.input_scale == "auto" and counts.scale.content == "continuous":
        detection_rate = counts.n_detected.mean() / counts.shape[1]
        if detection_rate > _MAX_DETECTION_RATE:
            raise ValueError(
                f"method='latent' needs observed counts, but {counts.matrix.name} is not integer and "
                f"{detection_rate:.0%} nonzero, as after imputation. Pass the observed counts with `layer`, or use "
                "method='pearson' for correlations without p-values. If these values were measured, set `input_scale`."
            )
    return counts


def _read_groups(adata: AnnData, groupby: ColumnKeys | None, group: str | None) -> np.ndarray:
    """Return each cell's group, or -1 for the cells outside `group`."""
    if groupby is None:
        if group is not None:
            raise ValueError(f"group={group!r} needs `groupby`. Pass the column of `obs` that contains this label.")
        groups = np.zeros(adata.n_obs, np.intp)
    else:
        groups, names = read_labels(adata, groupby)
        if group is not None:
            check_choice(group, names, "group")
            groups = np.where(groups == names.index(group), 0, -1)
    max_group_size = np.bincount(groups[groups >= 0]).max()
    if max_group_size < _MIN_GROUP_CELLS:
        raise ValueError(
            f"A correlation needs a group of at least {_MIN_GROUP_CELLS} cells, but with groupby={groupby!r} and "
            f"group={group!r} the largest has {max_group_size}. Pass more cells or coarser labels."
        )
    return groups


def _split_groups_by_batch(adata: AnnData, groups: np.ndarray, batch_key: ColumnKeys) -> np.ndarray:
    """Return consecutive codes for the combinations of group and batch. Excluded cells remain -1."""
    batches = read_labels(adata, batch_key, "batch_key")
    cell_mask = groups >= 0
    combinations = groups * len(batches.names) + batches.codes
    codes = np.full(len(groups), -1)
    _, codes[cell_mask] = np.unique(combinations[cell_mask], return_inverse=True)
    return codes


def _choose_gene_rule(adata: AnnData, *, has_mask: bool, has_group: bool, has_n_top_genes: bool) -> GeneRule:
    if has_mask:
        return "mask_var"
    # Genes that are highly variable between cell types need not vary within one.
    if has_group:
        return "most informative"
    if not has_n_top_genes and "highly_variable" in adata.var:
        return "highly_variable"
    return "best expressed"


def read_input(
    adata: AnnData,
    options: InputOptions,
    *,
    mask_var: np.ndarray | str | None,
    n_top_genes: int | None = None,
    group_mask: np.ndarray | None = None,
) -> CoexpressionInput:
    """Read and validate the matrix, the groups of cells and the candidate genes.

    Parameters
    ----------
    adata
        The user's object.
    options
        Which values and cells to read.
    mask_var, n_top_genes
        As in `tl.coexpression`.
    group_mask
        Boolean array of shape `(n_obs,)` with the cells of `options.group`. If given, `options.groupby` is not read,
        so its labels may have been renamed or removed.
    """
    check_input_scale(options.input_scale)
    source = MatrixSource(adata, options.layer, options.use_raw)
    if n_top_genes is not None:
        n_top_genes = check_integer(n_top_genes, "n_top_genes", minimum=2)
    counts = _read_observed_counts(adata, options)

    if group_mask is not None and options.group is not None:
        groups = np.where(group_mask, 0, -1)
    else:
        groups = _read_groups(adata, options.groupby, options.group)
    if options.batch_key is not None:
        groups = _split_groups_by_batch(adata, groups, options.batch_key)

    gene_rule = _choose_gene_rule(
        adata,
        has_mask=mask_var is not None,
        has_group=options.group is not None,
        has_n_top_genes=n_top_genes is not None,
    )
    gene_mask = read_mask(adata, "highly_variable" if gene_rule == "highly_variable" else mask_var)
    gene_columns = match_names(adata.var_names, source.owner.var_names)
    is_candidate = (gene_columns >= 0) & source.is_gene[gene_columns]
    if gene_mask is not None:
        is_candidate &= gene_mask
    if is_candidate.sum() < 2:
        raise ValueError(
            f"A correlation needs two genes, but {source.name} has {is_candidate.sum()} of the selected genes "
            f"({gene_rule}). Pass more genes in `adata` or `mask_var`."
        )

    matrix: BlockReader
    if counts is not None and options.method == "latent":
        matrix = counts
        depth = read_depth(counts, options.depth_key, groups >= 0)
    else:
        matrix = source.open_matrix(genes_only=True) if counts is None else counts.matrix
        depth = Depth(np.ones(adata.n_obs))
    if not (depth.cell_depths[groups >= 0] > 0).any():
        raise ValueError(f"The cells of group={options.group!r} have no counts in {source.name}. Pass another `group`.")

    return CoexpressionInput(
        options=options,
        source=source,
        counts=counts,
        matrix=matrix,
        groups=groups,
        depth=depth,
        gene_columns=gene_columns,
        candidate_genes=np.flatnonzero(is_candidate),
        gene_rule=gene_rule,
        n_top_genes=n_top_genes or _DEFAULT_N_TOP_GENES,
    )

"""Co-expression that differs between two conditions."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from anndata import AnnData

from truecounts._coexpression.inputs import InputOptions, format_group_name, read_input
from truecounts._coexpression.pipeline import DifferentialResult, compare_coexpression
from truecounts._coexpression.significance import FDR_LEVEL
from truecounts._io import (
    ColumnKeys,
    Labels,
    check_adata,
    describe_columns,
    get_optional_column,
    read_labels,
    read_mask,
    to_name_list,
)
from truecounts._utils import Seed, fill_docstring, limit_blas_threads, logger


@fill_docstring()
@limit_blas_threads()
def differential_coexpression(
    adata: AnnData,
    condition_key: ColumnKeys,
    *,
    conditions: Sequence[str] | None = None,
    sample_key: ColumnKeys | None = None,
    modules: str | None = None,
    groupby: ColumnKeys | None = None,
    group: object = None,
    batch_key: ColumnKeys | None = None,
    mask_var: np.ndarray | str | None = None,
    n_top_genes: int | None = None,
    depth_key: str | None = None,
    layer: str | None = None,
    use_raw: bool | None = False,
    input_scale: str = "auto",
    rng: Seed = 0,
) -> pd.DataFrame:
    """Test each pair of genes, or each module, for a latent correlation that differs between two conditions.

    Differences in depth or in mean expression between the conditions do not affect the test.

    Parameters
    ----------
    {counts}
    condition_key, conditions
        The column of `obs` with the conditions, and the two to compare if it has more.
    sample_key
        The donors, which are then the replicates. If most have both conditions, the test is paired over those. Without
        `sample_key`, the cells are treated as independent, and the result applies to these samples only.
    modules
        A column of `var`, such as `"gene_module"`, to test each module's mean correlation instead of the pairs.
    {cells_and_genes}
    {source}
    {rng}

    Returns
    -------
    A row for each pair (`gene1`, `gene2`) or `module`, most significant first: `correlation_` and each condition's
    name, their `difference` (second minus first), `pvalue` and `fdr`. The correlations are not shrunk, so read
    them only where `fdr` is low. The pairs of a gene that is undetected in one condition have no p-value.

    Examples
    --------
    >>> import truecounts as tc
    >>> adata = tc.sim.single(n_cells=400, n_genes=100, conditions=[tc.sim.Condition(n_genes=20)], rng=0)
    >>> table = tc.tl.differential_coexpression(adata, "condition")
    >>> list(table)
    ['gene1', 'gene2', 'correlation_control', 'correlation_treated', 'difference', 'pvalue', 'fdr']
    """
    gene_modules = None
    if modules is not None:
        gene_modules = _read_gene_modules(adata, modules)
        mask_var = _select_module_genes(gene_modules, modules, read_mask(adata, mask_var))
    options = InputOptions(
        method="latent",
        layer=layer,
        use_raw=bool(use_raw),
        input_scale=input_scale,
        depth_key=depth_key,
        groupby=describe_columns(groupby),
        group=format_group_name(group),
        batch_key=describe_columns(batch_key),
    )
    data = read_input(adata, options, mask_var=mask_var, n_top_genes=n_top_genes)
    cell_mask = (data.groups >= 0) & (data.depth.cell_depths > 0)
    condition_labels = _read_conditions(adata, describe_columns(condition_key), conditions, cell_mask)
    samples = None if sample_key is None else read_labels(adata, sample_key, "sample_key").codes

    result = compare_coexpression(data, condition_labels, samples=samples, gene_modules=gene_modules, rng=rng)
    _log_result(result, data.gene_rule, has_samples=samples is not None)
    return result.table


def _read_gene_modules(adata: AnnData, modules: str) -> pd.Series:
    column = get_optional_column(check_adata(adata).var, modules)
    if column is None:
        raise KeyError(f"modules={modules!r} is not a column of `adata.var`. Run `tc.tl.gene_modules` first.")
    return column


def _select_module_genes(gene_modules: pd.Series, modules: str, gene_mask: np.ndarray | None) -> np.ndarray:
    """Return a mask of the genes in `gene_mask` whose module has at least two such genes."""
    if gene_mask is not None:
        gene_modules = gene_modules.where(gene_mask)
    is_member = (gene_modules.notna() & gene_modules.duplicated(keep=False)).to_numpy(bool)
    if not is_member.any():
        raise ValueError(
            f"modules={modules!r} has no module with two or more genes{'' if gene_mask is None else ' in `mask_var`'}. "
            "`tc.tl.gene_modules` finds none among independent genes. Omit `modules` to test the pairs."
        )
    return is_member


def _read_conditions(
    adata: AnnData, condition_key: ColumnKeys, conditions: Sequence[str] | None, cell_mask: np.ndarray
) -> Labels:
    """Return the codes 0 and 1 for the two conditions, and -1 for any other cell or one outside `cell_mask`."""
    codes, names = read_labels(adata, condition_key, "condition_key")
    available = [names[code] for code in np.unique(codes[cell_mask])]
    requested = available if conditions is None else [str(name) for name in to_name_list(conditions)]
    if len(requested) != 2 or requested[0] == requested[1] or not set(requested) <= set(available):
        raise ValueError(
            f"The test compares two conditions, but conditions={conditions!r}, and condition_key={condition_key!r} "
            f"has {available} in the selected cells. Name two of them in `conditions`."
        )
    new_codes = pd.Index(requested).get_indexer(names)[codes]
    return Labels(np.where(cell_mask, new_codes, -1), requested)


def _log_result(result: DifferentialResult, gene_rule: str, *, has_samples: bool) -> None:
    fdr = result.table["fdr"]
    first, second, is_paired = result.replicates
    if has_samples:
        design = f"{len(first)} and {len(second)} {'paired samples' if is_paired else 'samples'} are the replicates"
    else:
        design = "cells were taken as independent, so pass `sample_key` if there are donors"
    logger.info(
        f"differential_coexpression: {result.n_genes:,} genes ({gene_rule}); {(fdr < FDR_LEVEL).sum():,} of "
        f"{fdr.notna().sum():,} differ at {FDR_LEVEL:.0%} FDR, and {fdr.isna().sum():,} could not be tested; {design}"
    )

"""Modules of co-expressed genes."""

import pandas as pd
from anndata import AnnData

from truecounts._coexpression.pipeline import find_gene_modules
from truecounts._coexpression.stored_result import StoredCoexpression
from truecounts._io import ColumnKeys, Record, check_writable, describe_columns, write_record
from truecounts._utils import Seed, check_integer, describe_rng, fill_docstring, limit_blas_threads, logger, make_rng


@fill_docstring()
@limit_blas_threads()
def gene_modules(
    adata: AnnData,
    *,
    key: str = "coexpression",
    batch_key: ColumnKeys | None = None,
    min_genes: int = 5,
    key_added: str = "gene_module",
    rng: Seed = 0,
    copy: bool = False,
) -> AnnData | None:
    """Group genes into modules by their significant co-expression, and score each cell for each module.

    A gene that is not significantly correlated with any module is unassigned, so independent genes give no modules.

    Parameters
    ----------
    adata
        After :func:`coexpression`, with the counts still in the matrix that it read. Unless its `method` was
        `"latent"`, the pairs are tested again with that method, since the others mistake depth for correlation.
    key
        The `key_added` of that call.
    batch_key
        Columns of `obs` whose differences are removed from the modules and the scores. By default, the `batch_key` of
        that call. For other columns, the pairs are tested again.
    min_genes
        The minimum number of genes in a module.
    {key_added}
    {rng}
    {copy}

    Returns
    -------
    `None`, or the copy, with these fields:

    `var[key_added]`
        The module, `"0"` being the largest, or missing.
    `var[key_added + "_strength"]`
        Each member's mean correlation with the other genes of its module.
    `obs[key_added + "_0"]` and so on
        Each cell's mean z-score of the module's log-normalized genes, corrected for depth, for `sc.pl.umap`.

    Examples
    --------
    >>> import truecounts as tc
    >>> adata = tc.sim.single(n_cells=500, n_genes=100, coexpression=[tc.sim.Module(10, 0.7)], noise=None, rng=0)
    >>> tc.tl.coexpression(adata)
    >>> tc.tl.gene_modules(adata)
    >>> list(adata.var["gene_module"].cat.categories)
    ['0']
    """
    check_writable(adata, key_added, "modules", copy=copy)
    stored = StoredCoexpression(adata, key)
    min_genes = check_integer(min_genes, "min_genes", minimum=2)
    stored.record.require_current("`tl.gene_modules`")
    if not stored.has_zscores or len(stored.tested_genes) < 2:
        raise ValueError(
            f"The result under key={key!r} has no pairs with p-values. "
            "Run `tc.tl.coexpression` with method='latent' on the counts."
        )

    modules = find_gene_modules(stored, batch_key=describe_columns(batch_key), min_genes=min_genes, rng=make_rng(rng))
    names = [str(module) for module in range(modules.scores.shape[1])]
    logger.info(f"gene_modules: {len(names)} modules of {(modules.labels >= 0).sum():,} genes, in var[{key_added!r}]")

    params = {"key": key, "batch_key": modules.batch_key, "min_genes": min_genes, "rng": describe_rng(rng)}
    obs = {f"{key_added}_{name}": scores for name, scores in zip(names, modules.scores.T, strict=True)}
    var = {key_added: pd.Categorical.from_codes(modules.labels, names), f"{key_added}_strength": modules.strengths}
    return write_record(adata, Record("modules", key_added, params), copy=copy, obs=obs, var=var)

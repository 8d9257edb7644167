"""The stored co-expression as a table of pairs."""

from collections.abc import Iterable
from numbers import Real

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import stats

from truecounts._coexpression.stored_result import StoredCoexpression
from truecounts._io import to_name_list
from truecounts._utils import require_memory

_BYTES_PER_PAIR = 120  # The columns, their sorted copies, and the temporary arrays of the FDR adjustment.


def coexpression(
    adata: AnnData, *, key: str = "coexpression", genes: str | Iterable[str] | None = None, max_fdr: float | None = None
) -> pd.DataFrame:
    """List the pairs of genes that :func:`truecounts.tl.coexpression` tested, the most significant first.

    Parameters
    ----------
    adata
        The object that contains the result.
    key
        The `key_added` of that call.
    genes
        Keep only the pairs with one of these genes, which is then listed as `gene1`.
    max_fdr
        Keep only the pairs whose `fdr` is at most this.

    Returns
    -------
    One row for each pair, with `gene1`, `gene2` and `correlation`, and for a latent correlation its standard `error`.
    If the result has a test, there are also `zscore`, the two-sided `pvalue` and `fdr`, which is the Benjamini-Hochberg
    adjustment over all tested pairs in `adata`, before filtering by `genes` and `max_fdr`. Without a test, the rows are
    sorted by absolute correlation.

    Examples
    --------
    >>> import anndata, numpy as np, truecounts as tc
    >>> rng = np.random.default_rng(0)
    >>> expression = rng.gamma(2, 1, (1000, 20))
    >>> expression[:, 7] = expression[:, 3]
    >>> adata = anndata.AnnData(rng.poisson(expression))
    >>> tc.tl.coexpression(adata)
    >>> tc.get.coexpression(adata, max_fdr=0.001)[["gene1", "gene2"]]
      gene1 gene2
    0     3     7
    """
    stored = StoredCoexpression(adata, key)
    if max_fdr is not None and not (isinstance(max_fdr, Real) and 0 <= max_fdr <= 1):
        raise ValueError(f"`max_fdr` must be a number from 0 to 1, not {max_fdr!r}.")
    if max_fdr is not None and not stored.has_zscores:
        raise ValueError(
            f"max_fdr={max_fdr!r} cannot be applied, because the result under key={key!r} has no p-values. "
            "Omit `max_fdr`, or run `tc.tl.coexpression` with method='latent' on the counts."
        )
    tested_genes = stored.tested_genes
    gene_names = adata.var_names[tested_genes]
    is_requested = _make_gene_mask(genes, gene_names)
    require_memory(
        len(gene_names) ** 2 / 2 * _BYTES_PER_PAIR,
        f"The table of the pairs of {len(gene_names):,} genes",
        "Subset `adata` to fewer genes first.",
    )

    first_genes, second_genes = np.triu_indices(len(gene_names), 1)
    columns = {"correlation": stored.read_correlations(tested_genes)[first_genes, second_genes]}
    if stored.has_standard_errors:
        columns["error"] = stored.read_standard_errors(tested_genes)[first_genes, second_genes]
    if stored.has_zscores:
        columns["zscore"] = stored.read_zscores(tested_genes)[first_genes, second_genes]
        columns["pvalue"] = 2 * stats.norm.sf(np.abs(columns["zscore"], dtype=np.float64))
        columns["fdr"] = stats.false_discovery_control(columns["pvalue"])

    row_mask = is_requested[first_genes] | is_requested[second_genes]
    if max_fdr is not None:
        row_mask &= columns["fdr"] <= max_fdr
    rows = np.flatnonzero(row_mask)
    sort_column = columns["zscore" if stored.has_zscores else "correlation"]
    rows = rows[np.argsort(-np.abs(sort_column[rows]), kind="stable")]

    first_genes = first_genes[rows]
    second_genes = second_genes[rows]
    is_first_requested = is_requested[first_genes]
    categorical_names = pd.Categorical(gene_names)  # Millions of rows repeat a few thousand names.
    name_columns = {
        "gene1": categorical_names[np.where(is_first_requested, first_genes, second_genes)],
        "gene2": categorical_names[np.where(is_first_requested, second_genes, first_genes)],
    }
    return pd.DataFrame(name_columns | {name: values[rows] for name, values in columns.items()})


def _make_gene_mask(genes: str | Iterable[str] | None, tested_names: pd.Index) -> np.ndarray:
    """Return whether each tested gene is among `genes`, or all True if `genes` is None."""
    if genes is None:
        return np.ones(len(tested_names), bool)
    requested_names = to_name_list(genes)
    untested_names = [name for name in requested_names if name not in tested_names]
    if untested_names:
        raise KeyError(
            f"`genes` contains {untested_names[:10]}, which were not tested. "
            "Include them in `mask_var` of `tc.tl.coexpression`."
        )
    return np.asarray(tested_names.isin(requested_names))

"""Marker genes as a table."""

import pandas as pd
from anndata import AnnData

from truecounts._io import ColumnKeys, read_record, to_name_list
from truecounts._utils import check_choice

_COLUMNS = ["names", "scores", "logfoldchanges", "pvals", "pvals_adj", "pct_nz_group", "pct_nz_reference"]
# An earlier release stored the detection rates as tables of genes by groups.
_TABLE_KEYS = {"pct_nz_group": "pts", "pct_nz_reference": "pts_rest"}


def markers(adata: AnnData, group: ColumnKeys | None = None, *, key: str = "markers") -> pd.DataFrame:
    """Return the ranked markers, with the fraction of cells in which each gene is detected.

    Parameters
    ----------
    adata
        After :func:`truecounts.tl.markers`.
    group
        One label or several. By default, all.
    key
        The `key_added` of that call.

    Returns
    -------
    A row for each `group` and gene, with the columns of `sc.get.rank_genes_groups_df`: `names`, `scores`,
    `logfoldchanges`, `pvals`, `pvals_adj`, `pct_nz_group` and `pct_nz_reference`.

    Examples
    --------
    >>> import truecounts as tc
    >>> adata = tc.sim.groups(n_cells=300, n_genes=1000, rng=0)
    >>> tc.tl.markers(adata, "group")
    >>> tc.get.markers(adata, "group1").shape
    (1000, 8)
    """
    values = read_record(adata, key, "markers").values
    all_groups = values["names"].dtype.names
    tables = []
    for name in map(str, to_name_list(group) or all_groups):
        check_choice(name, all_groups, "group")
        table = pd.DataFrame({column: values[column][name] for column in _COLUMNS if column in values})
        for column, table_key in _TABLE_KEYS.items():
            if column not in values:
                rates = values[table_key].iloc[:, all_groups.index(name)]
                table[column] = rates[~rates.index.duplicated()].reindex(table["names"]).to_numpy()
        table.insert(0, "group", name)
        tables.append(table)
    return pd.concat(tables, ignore_index=True)

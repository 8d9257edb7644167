"""Readers of the ground truth of a simulation."""

from typing import Literal

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse

from truecounts._io import ColumnKeys, GeneSelector, check_adata, find_genes, read_labels, to_dataframe
from truecounts._simulation.ground_truth import get_group_names, read_model, read_simulation
from truecounts._simulation.true_values import (
    compute_copula_correlations,
    compute_latent_correlations,
    compute_true_dropout,
    compute_true_group_means,
    compute_true_means,
    find_group_markers,
    find_response_markers,
    read_dropout,
)
from truecounts._stats import to_dense
from truecounts._utils import check_choice, fill_docstring
from truecounts._utils.validation import get_group_index


@fill_docstring()
def true_means(adata: AnnData, genes: GeneSelector = None, *, groupby: ColumnKeys | None = None) -> pd.DataFrame:
    """Return the expected true counts of a simulation.

    Parameters
    ----------
    {simulation}
    {genes}
    groupby
        A column of `obs`, to average over each of its groups.

    Returns
    -------
    Cells (or groups) x genes. Over all the simulated genes, a cell's row sums to its library size.

    Examples
    --------
    >>> import truecounts as tc
    >>> adata = tc.sim.groups(n_cells=50, n_genes=200, rng=0)
    >>> tc.get.true_means(adata, ["gene0", "gene1"], groupby="group").shape
    (3, 2)
    """
    gene_indices = find_genes(check_adata(adata).var_names, genes)
    gene_names = adata.var_names[gene_indices]
    if groupby is None:
        return pd.DataFrame(compute_true_means(adata, gene_indices), adata.obs_names, gene_names, copy=False)
    label_codes, label_names = read_labels(adata, groupby)
    means = compute_true_group_means(adata, gene_indices, label_codes)
    return pd.DataFrame(means, pd.Index(label_names, name=groupby), gene_names)


def true_markers(adata: AnnData, *, of: Literal["group", "condition", "trend"] = "group") -> pd.DataFrame:
    """Return the genes that truly mark each group, or that each condition changes.

    In a trajectory or a twin, a marker is a gene that is at least twice as high as in every other group.
    Each change from `Twin.with_fold_change` is also listed, in either direction, with that fold change.

    Parameters
    ----------
    adata
        A simulation, or any subset of one. Only the genes that it contains are listed.
    of
        `"group"` for groups, leaves or branches, `"condition"`, or `"trend"` for a twin's covariates and positions.

    Returns
    -------
    A row for each marker, strongest first within its group, with `group`, `gene`, `fold_change`, `log2_fold_change`
    and `base_mean`. The fold change is over the mean of the other groups, before cells are scaled to their library
    size. For conditions it is over the control, and there is a row for each `condition` and group that responds.
    For each `trend` and group it is between the 95th and the 5th percentile of the cells' smooth term,
    or between the extreme samples for a covariate that is constant within each.

    Examples
    --------
    >>> import truecounts as tc
    >>> params = tc.sim.Params(n_markers=1, fold_change=4)
    >>> markers = tc.get.true_markers(tc.sim.groups(n_cells=50, n_genes=200, params=params, rng=0))
    >>> markers["log2_fold_change"].round(3).tolist()
    [2.0, 2.0, 2.0]
    """
    record = read_simulation(adata)
    group_names = list(get_group_names(adata).values())
    check_choice(of, ["group", "condition", "trend"], "of")
    if of == "group":
        markers = find_group_markers(adata)
        labels = {}
    elif f"{of}s" in record.values:
        markers = find_response_markers(adata, of)
        labels = {str(of): markers.sources}
    else:
        required = "`conditions`" if of == "condition" else "trends, from a twin with `covariates` or `spatial_key`"
        raise ValueError(f"`of={of!r}` requires a simulation with {required}.")
    labels["group"] = pd.Categorical.from_codes(markers.group_codes, group_names)
    table = pd.DataFrame(
        {
            **labels,
            "gene": adata.var_names[markers.gene_indices],
            "fold_change": markers.fold_changes,
            "log2_fold_change": np.log2(markers.fold_changes),
            "base_mean": to_dataframe(adata.var)["base_mean"].to_numpy()[markers.gene_indices],
        }
    )
    return table.sort_values([*labels, "fold_change"], ascending=[True] * len(labels) + [False], ignore_index=True)


def true_abundance(adata: AnnData) -> pd.DataFrame:
    """Return the true composition of each condition of a simulation.

    Parameters
    ----------
    adata
        A simulation with conditions, or any subset of one. The result describes the whole simulation.

    Returns
    -------
    A row for each `condition` and `group`, with the group's expected `fraction` of the condition's cells, and its
    `fold_change` and `log2_fold_change` over the first condition. The fold change is that of `Condition.abundance`, and
    1 for a group that it does not name, although that group's fraction changes too. For a twin's fitted condition, it
    is the ratio of the real fractions.

    Examples
    --------
    >>> import truecounts as tc
    >>> expanded = tc.sim.Condition(n_genes=0, abundance={"B": 3})
    >>> adata = tc.sim.groups(sizes={"T": 150, "B": 250}, n_genes=50, conditions=[expanded], rng=0)
    >>> tc.get.true_abundance(adata).round(2)
      condition group  fraction  fold_change  log2_fold_change
    0   control     T      0.50          1.0              0.00
    1   control     B      0.50          1.0              0.00
    2   treated     T      0.25          1.0              0.00
    3   treated     B      0.75          3.0              1.58
    """
    values = read_simulation(adata).values
    if "abundance" not in values:
        raise ValueError(
            "`adata` stores no true abundances. Simulate with `conditions`, or run `tc.sim.redraw` on a simulation "
            "with conditions from an earlier release."
        )
    abundance = values["abundance"]
    fold_changes = np.asarray(abundance["fold_changes"])
    condition_codes, group_codes = np.indices(fold_changes.shape).reshape(2, -1)
    with np.errstate(divide="ignore"):  # A group can be absent from a condition.
        log2_fold_changes = np.log2(fold_changes)
    return pd.DataFrame(
        {
            "condition": pd.Categorical.from_codes(condition_codes, list(abundance["names"])),
            "group": pd.Categorical.from_codes(group_codes, list(get_group_names(adata).values())),
            "fraction": np.ravel(abundance["fractions"]),
            "fold_change": fold_changes.ravel(),
            "log2_fold_change": log2_fold_changes.ravel(),
        }
    )


@fill_docstring()
def true_coexpression(
    adata: AnnData,
    genes: GeneSelector = None,
    *,
    group: str | None = None,
    scale: Literal["copula", "latent"] = "copula",
    tidy: bool = False,
) -> pd.DataFrame:
    """Return the correlations of a simulation's copula: co-expression within groups, given depth and mean.

    The correlations of the counts are weaker, especially for low counts.

    Parameters
    ----------
    {simulation}
    {genes}
    group
        One group or branch. By default, the average of the groups, weighted by their numbers of cells in `adata`.
    scale
        `"latent"` gives what :func:`truecounts.tl.coexpression` estimates from `X`. The copula also correlates
        the counting noise, so the latent correlation is higher at low depth. Dropout lowers it.
    tidy
        List the correlated pairs instead.

    Returns
    -------
    Genes x genes; or with `tidy`, a row of `gene1`, `gene2` and `correlation` for each pair whose correlation is not 0.

    Examples
    --------
    >>> import truecounts as tc
    >>> adata = tc.sim.single(n_cells=10, n_genes=20, coexpression=[tc.sim.Module(2, 0.25)], rng=0)
    >>> tc.get.true_coexpression(adata, tidy=True)
       gene1  gene2  correlation
    0  gene0  gene1         0.25
    """
    model, cells = read_model(adata, slice(0))
    gene_indices = find_genes(adata.var_names, genes)
    group_codes = cells.group_codes if group is None else [get_group_index(group, model.group_names, "group")]
    group_weights = np.bincount(group_codes, minlength=len(model.group_names)) / max(len(group_codes), 1)
    check_choice(scale, ["copula", "latent"], "scale")
    if scale == "latent":
        correlations = compute_latent_correlations(adata, gene_indices, group_weights)
    else:
        correlations = compute_copula_correlations(adata, gene_indices, group_weights, as_pairs=tidy)

    names = adata.var_names[gene_indices]
    if tidy:
        pairs = sparse.triu(correlations, 1, format="csr").sorted_indices().tocoo()
        return pd.DataFrame({"gene1": names[pairs.row], "gene2": names[pairs.col], "correlation": pairs.data})
    matrix = to_dense(correlations)
    matrix[gene_indices[:, None] == gene_indices] = 1
    return pd.DataFrame(matrix, names, names, copy=False)


@fill_docstring()
def true_dropout(adata: AnnData, genes: GeneSelector = None, *, layer: str | None = None) -> pd.DataFrame:
    """Return the probability with which `Dropout` set each count to zero.

    Parameters
    ----------
    {simulation}
    {genes}
    layer
        A layer that `tc.sim.observe` added, or None for `X`.

    Returns
    -------
    Cells x genes.

    Examples
    --------
    >>> import truecounts as tc
    >>> tc.get.true_dropout(tc.sim.single(n_cells=50, n_genes=200, rng=0), "gene0").shape
    (50, 1)
    """
    gene_indices = find_genes(check_adata(adata).var_names, genes)
    dropout = read_dropout(adata, layer)
    if dropout is None:
        matrix_name = "X" if layer is None else f"`layer`={layer!r}"
        raise ValueError(
            f"{matrix_name} was not observed with `Dropout`. Pass a `layer` that `tc.sim.observe` added with it."
        )
    probabilities = compute_true_dropout(adata, gene_indices, dropout, is_original=layer is None)
    return pd.DataFrame(probabilities, adata.obs_names, adata.var_names[gene_indices])

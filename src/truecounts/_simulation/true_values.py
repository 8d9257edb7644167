"""Computation of true means, markers, correlations and dropout probabilities from a stored simulation."""

from dataclasses import replace
from typing import Literal, NamedTuple

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse, special

from truecounts._io import find_record_keys, read_record, to_dataframe, to_name_list
from truecounts._io.archive import decode
from truecounts._stats import materialize, multiply_sparse_dense, to_dense
from truecounts._stats.fast_math import float32
from truecounts._stats.negative_binomial import compute_quantiles
from truecounts._utils import make_slices, require_memory

from .baseline import make_quantile_levels
from .copula import ALL_GROUPS
from .dropout import Dropout, DropoutSampler
from .ground_truth import (
    CONDITION_EFFECTS,
    INJECTED_EFFECTS,
    LOADINGS,
    TREND_EFFECTS,
    get_group_names,
    read_model,
    read_simulation,
)
from .model import get_block_size

_N_QUADRATURE_POINTS = 400


def _require_table_memory(n_rows: int, n_columns: int) -> None:
    """Raise MemoryError if a float64 table of this shape cannot fit in memory."""
    require_memory(8 * n_rows * n_columns, f"A table of {n_rows:,} x {n_columns:,}", "Pass fewer `genes`.")


def compute_true_means(adata: AnnData, gene_indices: np.ndarray) -> np.ndarray:
    """Return the expected true counts as a float32 array of shape `(n_cells, len(gene_indices))`."""
    model, cells = read_model(adata, gene_indices)
    _require_table_memory(len(cells), model.n_genes)
    log_means = multiply_sparse_dense(cells.design, model.effects)
    return np.exp(log_means, out=log_means)


def compute_true_group_means(adata: AnnData, gene_indices: np.ndarray, label_codes: np.ndarray) -> np.ndarray:
    """Average the expected true counts over the cells of each label, giving shape `(n_labels, len(gene_indices))`."""
    model, cells = read_model(adata, gene_indices)
    label_sizes = np.bincount(label_codes)
    weights = sparse.csc_array((1 / label_sizes[label_codes], (label_codes, np.arange(len(cells)))))
    means = np.zeros((len(label_sizes), model.n_genes))
    for rows in make_slices(len(cells), get_block_size(model.n_genes)):
        means += weights[:, rows] @ np.exp(multiply_sparse_dense(cells.design[rows], model.effects))
    return means


class TrueMarkers(NamedTuple):
    """Parallel arrays with one entry for each true marker."""

    group_codes: np.ndarray
    gene_indices: np.ndarray
    fold_changes: np.ndarray
    sources: pd.Categorical | None = None  # The condition or the trend.


def find_group_markers(adata: AnnData) -> TrueMarkers:
    """Return the markers of each group. A gene with an injected change is listed only with that change."""
    group_names = pd.Index(list(read_simulation(adata).values["groups"]))
    var = to_dataframe(adata.var)
    if INJECTED_EFFECTS in adata.varm:
        injected = to_dense(adata.varm[INJECTED_EFFECTS]).T.astype(float)
    else:
        injected = np.zeros((len(group_names), len(var)))
    is_marker = injected != 0
    fold_changes = np.exp(injected)

    marker_groups = group_names.get_indexer(var["marker_of"].astype(object))
    genes = np.flatnonzero((marker_groups >= 0) & ~injected.any(axis=0))
    is_marker[marker_groups[genes], genes] = True
    fold_changes[marker_groups[genes], genes] = var["marker_factor"].to_numpy()[genes]
    group_codes, gene_indices = np.nonzero(is_marker)
    return TrueMarkers(group_codes, gene_indices, fold_changes[is_marker])


def find_response_markers(adata: AnnData, source: Literal["condition", "trend"]) -> TrueMarkers:
    """Return the genes that change under each condition, or along each trend, in each group that responds."""
    values = read_simulation(adata).values
    if source == "condition":
        log_fold_changes = to_dense(adata.varm[CONDITION_EFFECTS]).T
        row_names = values["conditions"]["names"]
        is_responding = np.asarray(values["conditions"]["responds"])
    else:
        n_groups = len(values["groups"])
        log_fold_changes = to_dense(adata.varm[TREND_EFFECTS]).T
        row_names = np.repeat(values["trends"], n_groups)
        is_responding = np.tile(np.eye(n_groups, dtype=bool), (len(values["trends"]), 1))
    rows, group_codes, gene_indices = np.nonzero(is_responding[:, :, None] & (log_fold_changes != 0)[:, None])
    sources = pd.Categorical(row_names, list(dict.fromkeys(row_names)))[rows]
    return TrueMarkers(group_codes, gene_indices, np.exp(log_fold_changes[rows, gene_indices]), sources)


def compute_copula_correlations(
    adata: AnnData, gene_indices: np.ndarray, group_weights: np.ndarray, *, as_pairs: bool = False
) -> np.ndarray | sparse.csr_array:
    """Return the copula's correlations, averaged over the groups. Only entries for two different genes are valid.

    Parameters
    ----------
    adata
        A simulation.
    gene_indices
        The genes of the rows and columns.
    group_weights
        Array of shape `(n_groups,)` that sums to 1.
    as_pairs
        Whether the caller needs memory only for a list of the nonzero pairs, rather than for a dense matrix.
    """
    values = read_simulation(adata).values
    n_genes = len(gene_indices)
    if "factor_groups" in values:
        factor_groups = np.asarray(values["factor_groups"])
        factor_scales = np.sqrt(np.where(factor_groups == ALL_GROUPS, 1, group_weights[factor_groups]))
        loadings = sparse.csr_array(materialize(adata.varm[LOADINGS]))[gene_indices]
        loadings = loadings @ sparse.diags_array(factor_scales.astype(np.float32))
    else:
        loadings = sparse.csr_array((n_genes, 1), dtype=np.float32)

    factor_sizes = loadings.count_nonzero(axis=0).astype(float)
    n_products = factor_sizes @ factor_sizes
    if as_pairs:
        _require_table_memory(int(min(n_products, n_genes**2)), 4)
    else:
        _require_table_memory(n_genes, n_genes)
    # A sparse product is faster for modules, and a dense one for the loadings of a twin or a user's matrix.
    if n_products > n_genes**2:
        loadings = loadings.toarray()
    return loadings @ loadings.T


def compute_latent_correlations(adata: AnnData, gene_indices: np.ndarray, group_weights: np.ndarray) -> np.ndarray:
    """Return the correlations that `tl.coexpression` estimates, with the arguments of `compute_copula_correlations`."""
    n_genes = len(gene_indices)
    _require_table_memory(4 * n_genes, n_genes)
    correlations = np.zeros((n_genes, n_genes))
    for group in np.flatnonzero(group_weights).tolist():
        correlations += group_weights[group] * _compute_group_latent_correlations(adata, gene_indices, group)
    return correlations


def _compute_group_latent_correlations(adata: AnnData, gene_indices: np.ndarray, group: int) -> np.ndarray:
    """Return the latent correlations in the group's cell of median library size."""
    model, cells = read_model(adata, gene_indices)
    group_cells = np.flatnonzero(cells.group_codes == group)
    if not len(group_cells):
        raise ValueError(f"`group`={model.group_names[group]!r} has no cells in `adata`. Pass another `group`.")
    median_cell = group_cells[np.argsort(cells.library_sizes[group_cells])[[len(group_cells) // 2]]]

    unique_genes, inverse = np.unique(gene_indices, return_inverse=True)
    group_weights = np.zeros(len(model.group_names))
    group_weights[group] = 1
    copula_correlations = to_dense(compute_copula_correlations(adata, unique_genes, group_weights))
    np.fill_diagonal(copula_correlations, 1)
    copula_correlations = copula_correlations[np.ix_(inverse, inverse)]

    dropout = read_dropout(adata)
    if dropout is None:
        retention = np.ones(1)
    else:
        retention = 1 - compute_true_dropout(adata[median_cell], gene_indices, dropout, is_original=True)[0]
    means, dispersions = model.compute_moments(cells[median_cell])
    coefficients = _compute_hermite_coefficients(means, dispersions, np.maximum(retention, 1e-9))
    terms = (copula_correlations**order * np.outer(row, row) for order, row in enumerate(coefficients, 1))
    return np.clip(sum(terms), -1, 1)


def _compute_hermite_coefficients(means: np.ndarray, dispersions: np.ndarray, retention: np.ndarray) -> np.ndarray:
    """Return the first three Hermite coefficients of each gene's count as a function of its normal score.

    They are divided by the extra-Poisson standard deviation after dropout with this `retention` probability. By
    Mehler's formula, two genes with copula correlation r then have the latent correlation Σₙ rⁿ aₙ bₙ.
    """
    scores = special.ndtri(make_quantile_levels(_N_QUADRATURE_POINTS)).astype(float32)
    grids = np.broadcast_arrays(means, dispersions, scores[:, None])
    counts = compute_quantiles(*(np.ascontiguousarray(grid) for grid in grids))
    polynomials = np.array([scores, (scores**2 - 1) / np.sqrt(2), (scores**3 - 3 * scores) / np.sqrt(6)])
    coefficients = polynomials @ (counts - counts.mean(axis=0)) / len(scores)
    return coefficients / (means * np.sqrt((1 + dispersions) / retention - 1) + 1e-30)


def read_dropout(adata: AnnData, layer: str | None = None) -> Dropout | None:
    """Return the dropout that was applied to `X` or to a layer from `sim.observe`, or None if there was none."""
    encoded_noise = read_simulation(adata).values["noise"]
    if layer is not None:
        is_observation = layer in find_record_keys(adata, "observation")
        encoded_noise = read_record(adata, layer, "observation").params if is_observation else {}
    steps = to_name_list(decode(encoded_noise)) if "json" in encoded_noise else []
    return next((step for step in steps if isinstance(step, Dropout)), None)


def compute_true_dropout(
    adata: AnnData, gene_indices: np.ndarray, dropout: Dropout, *, is_original: bool
) -> np.ndarray:
    """Return each entry's dropout probability, with shape `(n_cells, len(gene_indices))`.

    Parameters
    ----------
    adata
        A simulation.
    gene_indices
        The genes of the columns.
    dropout
        The result of `read_dropout`.
    is_original
        Whether `dropout` is that of `X`, whose parameters refer to the groups by their names at simulation time.
    """
    _require_table_memory(adata.n_obs, 2 * len(gene_indices))
    model, cells = read_model(adata, gene_indices)
    if is_original:
        model = replace(model, group_names=list(get_group_names(adata)))
    return DropoutSampler(dropout, model, cells).compute_dropout_probabilities(cells)

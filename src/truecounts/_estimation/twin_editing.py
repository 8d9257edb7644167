"""Modifications of a twin: injecting fold changes, and removing differences and co-expression.

Every function returns a new model. `log_fold_changes` always has shape `(n_groups, n_genes)`.
"""

from dataclasses import replace

import numpy as np
from scipy import special, stats

from .twin_model import TwinModel


def inject_condition_effects(twin: TwinModel, log_fold_changes: np.ndarray, condition: str) -> TwinModel:
    """Add `log_fold_changes` to the effects of one fitted condition."""
    condition_effects = dict(twin.condition_effects)
    condition_effects[condition] = condition_effects[condition] + log_fold_changes
    return replace(twin, condition_effects=condition_effects)


def inject_trend_effects(twin: TwinModel, log_fold_changes: np.ndarray, trend_name: str) -> TwinModel:
    """Add `log_fold_changes` to the effects of one trend's linear basis function."""
    trends = []
    for trend in twin.trends:
        if trend.name == trend_name:
            effects = [
                np.vstack([group_effects[0] + changes, group_effects[1:]])
                for group_effects, changes in zip(trend.effects, log_fold_changes, strict=True)
            ]
            trend = replace(trend, effects=effects)
        trends.append(trend)
    return replace(twin, trends=trends)


def inject_group_effects(twin: TwinModel, log_fold_changes: np.ndarray, *, record_as_markers: bool) -> TwinModel:
    """Add `log_fold_changes` to the intercepts and, if `record_as_markers`, to the true markers."""
    twin = replace(twin, intercepts=twin.intercepts + log_fold_changes)
    if not record_as_markers:
        return twin
    is_increased = log_fold_changes.max(axis=0) > 0
    previous_changes = 0 if twin.injected_log_fold_changes is None else twin.injected_log_fold_changes
    return replace(
        twin,
        injected_marker_groups=np.where(is_increased, log_fold_changes.argmax(axis=0), twin.injected_marker_groups),
        injected_log_fold_changes=log_fold_changes + previous_changes,
    )


def remove_coexpression(twin: TwinModel, gene_indices: np.ndarray) -> TwinModel:
    """Remove these genes from the copula."""
    components = []
    for component in twin.components:
        is_retained = ~np.isin(component.gene_indices, gene_indices)
        if is_retained.any():
            retained_genes = component.gene_indices[is_retained]
            retained_loadings = component.loadings[:, is_retained]
            components.append(replace(component, gene_indices=retained_genes, loadings=retained_loadings))
    mean_adjustments = twin.mean_adjustments
    if mean_adjustments is not None:
        mean_adjustments = _replace_genes(mean_adjustments, gene_indices, 1)
    return replace(twin, components=components, mean_adjustments=mean_adjustments)


def remove_differences(twin: TwinModel, gene_indices: np.ndarray, proportions: np.ndarray) -> TwinModel:
    """Give these genes the same distribution in all groups and conditions, and no trend.

    `proportions` contains the weight of each group in the pooled distribution.
    """
    intercepts = twin.intercepts[:, gene_indices]
    pooled_intercepts = special.logsumexp(intercepts, b=proportions[:, None], axis=0)
    # A group's variation is weighted by its fraction of the gene's expression.
    weights = proportions[:, None] * np.exp(intercepts - pooled_intercepts)

    def average_groups(values: np.ndarray) -> np.ndarray:
        return _replace_genes(values, gene_indices, (weights * values[..., gene_indices]).sum(axis=-2, keepdims=True))

    def zero_genes(values: np.ndarray) -> np.ndarray:
        return _replace_genes(values, gene_indices, 0)

    donor_model = twin.donor_model
    if donor_model is not None:
        donor_model = replace(
            donor_model,
            gene_stds=average_groups(donor_model.gene_stds),
            loadings=average_groups(donor_model.loadings),
            group_correlations=_replace_genes(donor_model.group_correlations, gene_indices, 1),
        )
    batch_model = twin.batch_model
    if batch_model is not None:
        batch_model = replace(batch_model, effects=average_groups(batch_model.effects))
    injected = twin.injected_log_fold_changes
    return replace(
        remove_coexpression(twin, gene_indices),
        intercepts=_replace_genes(twin.intercepts, gene_indices, pooled_intercepts),
        slopes=zero_genes(twin.slopes),
        dispersions=average_groups(twin.dispersions),
        injected_marker_groups=_replace_genes(twin.injected_marker_groups, gene_indices, -1),
        injected_log_fold_changes=None if injected is None else zero_genes(injected),
        donor_model=donor_model,
        batch_model=batch_model,
        sample_covariates=[replace(item, effects=zero_genes(item.effects)) for item in twin.sample_covariates],
        condition_effects={name: zero_genes(effects) for name, effects in twin.condition_effects.items()},
        trends=[replace(trend, effects=[zero_genes(effects) for effects in trend.effects]) for trend in twin.trends],
    )


def equalize_depths(twin: TwinModel) -> TwinModel:
    """Quantile-normalize each group's depths to the distribution over all cells."""
    pooled = np.concatenate(twin.log_depths)
    log_depths = [
        np.quantile(pooled, (stats.rankdata(values, "ordinal") - 0.5) / len(values)) for values in twin.log_depths
    ]
    return replace(twin, log_depths=log_depths, log_library_factors=None)


def equalize_compositions(twin: TwinModel) -> TwinModel:
    """Give the groups the same proportions in every condition and in every batch."""
    batch_model = twin.batch_model
    if batch_model is not None:
        cell_counts = batch_model.cell_counts
        batch_model = replace(batch_model, cell_counts=stats.contingency.expected_freq(cell_counts))
    return replace(twin, condition_fractions={}, batch_model=batch_model)


def _replace_genes(array: np.ndarray, gene_indices: np.ndarray, values: np.ndarray | float) -> np.ndarray:
    """Return a copy of `array` with `values` at `gene_indices` of its last axis."""
    array = array.copy()
    array[..., gene_indices] = values
    return array

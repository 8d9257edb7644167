"""ESCO's estimators of each group's markers, and of the base means that remain without them."""

from dataclasses import replace

import numpy as np
from scipy import sparse

from truecounts._simulation.params import Params
from truecounts._stats import compute_auroc, compute_column_sums
from truecounts._utils import get_block_row_count, make_slices, thread_map

_MIN_MARKER_AUROC = 0.7
_MIN_CELLS_FOR_MARKERS = 3  # Both inside and outside the group.
_MAX_COMPOSITION_GENES = 500
_RANKING_BLOCK_ENTRIES = 1 << 21


def find_markers(counts: list[sparse.csr_array], depths: list[np.ndarray]) -> list[np.ndarray]:
    """Return for each group the genes whose one-versus-rest AUROC is highest in that group, and above 0.7."""
    n_groups = len(counts)
    if n_groups == 1:
        return [np.empty(0, int)]
    group_sizes = np.array([block.shape[0] for block in counts])
    n_cells = int(group_sizes.sum())
    # A gene's AUROC is at most (1 + detection rate) / 2.
    detection_rates = np.max([block.count_nonzero(axis=0) / block.shape[0] for block in counts], axis=0)
    candidates = np.flatnonzero(detection_rates > 2 * _MIN_MARKER_AUROC - 1)

    size_factors = np.concatenate(depths) * np.repeat(_estimate_composition_factors(counts, depths), group_sizes)
    gene_rows = sparse.vstack([block[:, candidates] for block in counts]).T.tocsr()
    group_indicator = np.repeat(np.eye(n_groups), group_sizes, axis=1)
    blocks = thread_map(
        lambda rows: compute_auroc((gene_rows[rows].toarray() / size_factors).T, group_indicator).T,
        make_slices(len(candidates), get_block_row_count(n_cells, _RANKING_BLOCK_ENTRIES, 1)),
    )
    aurocs = np.vstack([np.empty((0, n_groups)), *blocks])
    aurocs *= np.minimum(group_sizes, n_cells - group_sizes) >= _MIN_CELLS_FOR_MARKERS
    marker_groups = np.where(aurocs.max(axis=1) > _MIN_MARKER_AUROC, aurocs.argmax(axis=1), -1)
    return [candidates[marker_groups == group] for group in range(n_groups)]


def _estimate_composition_factors(counts: list[sparse.csr_array], depths: list[np.ndarray]) -> np.ndarray:
    """Return each group's median ratio to the mean profile, over the most highly expressed genes.

    Strong markers lower every other gene's fraction of the library, which these factors correct.
    """
    totals = np.array([compute_column_sums(block)[0, 0] for block in counts])
    rates = totals / np.array([group_depths.sum() for group_depths in depths])[:, None]
    mean_rates = rates.mean(axis=0)
    n_genes = max(min(_MAX_COMPOSITION_GENES, np.count_nonzero(mean_rates) // 2), 1)
    genes = np.argsort(-mean_rates)[:n_genes]
    ratios = np.median(rates[:, genes] / mean_rates[genes], axis=1)
    return np.where(ratios > 0, ratios, 1)


def fit_marker_effects(
    params: Params, group_means: np.ndarray, proportions: np.ndarray, markers: list[np.ndarray]
) -> tuple[Params, np.ndarray]:
    """Return `params` with the marker parameters estimated, and each gene's base mean.

    Parameters
    ----------
    params
        The parameters to update.
    group_means
        Array of shape `(n_groups, n_genes)`: the true means.
    proportions
        Array of shape `(n_groups,)`: the weight of each group.
    markers
        The result of `find_markers`.
    """
    n_groups, n_genes = group_means.shape
    all_markers = np.concatenate(markers)
    if not len(all_markers):
        return (replace(params, de_prob=0.0) if n_groups > 1 else params), proportions @ group_means

    # Markers take up part of their group's library, so the groups are rescaled to agree on the other genes.
    nonmarker_totals = np.delete(group_means, all_markers, axis=1).sum(axis=1)
    if nonmarker_totals.all():
        group_means = group_means * (proportions @ nonmarker_totals / nonmarker_totals)[:, None]
    base_means = proportions @ group_means
    fold_changes = []
    for group, genes in enumerate(markers):
        other_proportions = np.delete(proportions, group)
        other_means = other_proportions @ np.delete(group_means[:, genes], group, axis=0) / other_proportions.sum()
        base_means[genes] = np.maximum(other_means, np.maximum(1e-4 * group_means[group, genes], 1e-12))
        fold_changes.append(np.maximum(group_means[group, genes] / base_means[genes], 1))

    ranks = (np.argsort(np.argsort(base_means)) + 0.5) / n_genes
    log_fold_changes = np.log(np.concatenate(fold_changes))
    params = replace(
        params,
        de_prob=len(all_markers) / n_genes,
        de_loc=log_fold_changes.mean(),
        de_scale=log_fold_changes.std(),
        marker_ranks=[ranks[genes].tolist() for genes in markers],
        marker_factors=[values.tolist() for values in fold_changes],
    )
    return params, base_means

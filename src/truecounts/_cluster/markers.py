"""The marker genes of the two subtrees of each merge, which label the tree."""

import numpy as np

from truecounts._stats import compute_column_sums, select_top_k, split_indices_by_label
from truecounts._stats.marker_scores import compute_marker_scores

from .cells import Cells
from .tree import Tree

_N_MARKERS = 5


def find_split_markers(tree: Tree, cells: Cells, leaves: np.ndarray, genes: np.ndarray | None) -> np.ndarray:
    """Return the top genes of each subtree against the other, with shape `(n_merges, 2, 5)` and padded with -1.

    Parameters
    ----------
    tree
        The tree to describe.
    cells, leaves
        A sample of cells with their counts, and the leaf of each.
    genes
        The gene that each column of `cells` represents, by default its index.
    """
    genes = np.arange(cells.values.shape[1]) if genes is None else genes
    subtree_cells = dict(enumerate(split_indices_by_label(leaves)))
    subtree_sums: dict[int, np.ndarray] = {}  # A leaf's sums are computed at its first merge, which saves memory.
    markers = np.full((len(tree.merges), 2, _N_MARKERS), -1)
    for merge, pair in enumerate(tree.merges):
        indices = [subtree_cells.pop(subtree, np.empty(0, int)) for subtree in pair]
        parts = [
            subtree_sums.pop(subtree)
            if subtree in subtree_sums
            else compute_column_sums(cells.values[rows], 0, cells.size_factors[rows])
            for subtree, rows in zip(pair, indices, strict=True)
        ]
        subtree_cells[pair[0]] = both = np.concatenate(indices)
        subtree_sums[pair[0]] = parts[0] + parts[1]
        if not all(map(len, indices)):
            continue

        # Only the genes with the largest Poisson effects in either direction are tested.
        labels = np.repeat([0, 1], [len(rows) for rows in indices])
        exposures = np.bincount(labels, cells.size_factors[both])
        first_rates, second_rates = (part[0, 0] / exposure for part, exposure in zip(parts, exposures, strict=True))
        contrasts = (first_rates - second_rates) / (first_rates + second_rates + 1 / exposures.min())
        effects = contrasts**3 * np.sqrt(first_rates + second_rates)
        candidates = np.union1d(select_top_k(effects, 20 * _N_MARKERS), select_top_k(-effects, 20 * _N_MARKERS))
        totals = np.vstack([part[0][:, candidates] for part in parts])
        pooled_sums = subtree_sums[pair[0]][:, :, candidates]
        result = compute_marker_scores(totals, pooled_sums, labels, np.zeros_like(labels), cells.size_factors[both])
        for side, merits in enumerate(np.where(result.zscores > 3, result.zscores * result.log2_fold_changes, 0)):
            top = np.argsort(-merits)[: min(_N_MARKERS, np.count_nonzero(merits))]
            markers[merge, side, : len(top)] = genes[candidates[top]]
    return markers

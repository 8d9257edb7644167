"""The simulation modes with discrete groups. Each draws the log fold change of every gene in every group."""

import copy
import reprlib
from dataclasses import dataclass, field

import newick
import numpy as np

from truecounts._utils.validation import apportion_counts, broadcast_to_groups, check_proportions

from .correlation import compute_symmetric_root, find_nearest_correlation
from .model import Columns
from .params import Params

# A marker that is derived from the means, rather than injected, exceeds every other group by this factor.
_MIN_MARKER_FOLD_CHANGE = 2.0


@dataclass(frozen=True)
class GroupEffects:
    """The differences between cells that a simulation mode draws, in natural logarithms."""

    log_fold_changes: np.ndarray  # Groups x genes, relative to the base means.
    is_de: np.ndarray
    markers: list[np.ndarray]  # The gene indices for each group.
    # If set, these genes are co-expressed in all cells, instead of the markers and the housekeeping genes.
    coexpressed_genes: np.ndarray | None = None
    # A trajectory adds log fold changes for each step that contains a cell.
    step_log_fold_changes: np.ndarray | None = None  # Occupied steps x genes.
    step_indices: np.ndarray | None = None  # Each cell's row of `step_log_fold_changes`.
    obs: Columns = field(default_factory=dict)


def sample_genes(n_genes: int, fraction: float, rng: np.random.Generator) -> np.ndarray:
    """Return the sorted indices of a random `fraction` of the genes."""
    return np.sort(rng.permutation(n_genes)[: round(fraction * n_genes)])


def find_fold_change_markers(log_means: np.ndarray, is_eligible: np.ndarray) -> list[np.ndarray]:
    """Return for each group (row of `log_means`) the eligible genes that are twice as high as in any other group."""
    if len(log_means) == 1:
        return [np.empty(0, int)]
    second_highest, highest = np.sort(log_means, axis=0)[-2:]
    is_marker = is_eligible & (highest - second_highest >= np.log(_MIN_MARKER_FOLD_CHANGE))
    marker_groups = np.where(is_marker, log_means.argmax(axis=0), -1)
    return [np.flatnonzero(marker_groups == group) for group in range(len(log_means))]


def draw_single_effects(params: Params, n_genes: int, rng: np.random.Generator) -> GroupEffects:
    """Return zero effects for one group, with a random set of co-expressed genes."""
    return GroupEffects(
        log_fold_changes=np.zeros((1, n_genes)),
        is_de=np.zeros(n_genes, bool),
        markers=[np.empty(0, int)],
        coexpressed_genes=sample_genes(n_genes, params.coexpressed_prob, rng),
    )


def draw_group_effects(
    params: Params, base_means: np.ndarray, group_names: list[str], rng: np.random.Generator
) -> GroupEffects:
    """Draw the effects of unrelated groups, each of which upregulates a separate set of markers."""
    n_genes = len(base_means)
    uses_ranks = params.marker_ranks is not None and params.n_markers is None
    if uses_ranks:
        markers = _select_markers_at_ranks(params, group_names, base_means)
    else:
        markers = _draw_random_markers(params, group_names, n_genes, rng)
    locations = broadcast_to_groups(params.de_loc, group_names, "de_loc")
    scales = broadcast_to_groups(params.de_scale, group_names, "de_scale")

    log_fold_changes = np.zeros((len(group_names), n_genes))
    for group, genes in enumerate(markers):
        if params.fold_change is not None:
            fold_change = broadcast_to_groups(params.fold_change, group_names, "fold_change")[group]
            log_fold_changes[group, genes] = np.log(fold_change)
        elif uses_ranks and params.marker_factors:
            log_fold_changes[group, genes] = np.log(np.resize(params.marker_factors[group], len(genes)))
        else:
            log_fold_changes[group, genes] = np.abs(rng.normal(locations[group], scales[group], len(genes)))
    # This comes last because the draws above advance `rng`, and so determine the result for a seed.
    if len(group_names) == 1:
        return draw_single_effects(params, n_genes, rng)
    is_de = np.isin(np.arange(n_genes), np.concatenate(markers))
    return GroupEffects(log_fold_changes, is_de, markers)


def _draw_random_markers(
    params: Params, group_names: list[str], n_genes: int, rng: np.random.Generator
) -> list[np.ndarray]:
    """Draw a disjoint set of markers for each group."""
    if params.n_markers is not None:
        marker_counts = broadcast_to_groups(params.n_markers, group_names, "n_markers")
    else:
        requested = 1 / len(group_names) if params.marker_shares is None else params.marker_shares
        proportions = check_proportions(broadcast_to_groups(requested, group_names, "marker_shares"), "marker_shares")
        marker_counts = apportion_counts(round(params.de_prob * n_genes), proportions)
    if marker_counts.sum() > n_genes:
        raise ValueError(
            f"`n_markers`={params.n_markers} requests {marker_counts.sum()} markers in total, but `n_genes`={n_genes}. "
            "Lower `n_markers`."
        )
    return [np.sort(genes) for genes in np.split(rng.permutation(n_genes), np.cumsum(marker_counts))[:-1]]


def _select_markers_at_ranks(params: Params, group_names: list[str], base_means: np.ndarray) -> list[np.ndarray]:
    """Select `de_prob` x `n_genes` markers at the expression ranks of `params.marker_ranks`."""
    n_genes = len(base_means)
    group_ranks = params.marker_ranks or ()
    marker_counts = broadcast_to_groups([len(ranks) for ranks in group_ranks], group_names, "marker_ranks")
    if marker_counts.any():
        marker_counts = apportion_counts(round(params.de_prob * n_genes), marker_counts)
    requested_ranks = np.concatenate(
        [np.resize(ranks, count) for ranks, count in zip(group_ranks, marker_counts, strict=True)]
    )

    # Markers that request the same position move down to the nearest free ones. Sorted positions are distinct
    # exactly if the number of non-markers below each is non-decreasing, which the reversed running minimum ensures.
    order = np.argsort(requested_ranks, kind="stable")
    n_markers_below = np.arange(len(requested_ranks))
    requested_positions = np.minimum((requested_ranks[order] * n_genes).astype(int), n_genes - 1)
    n_others_below = np.minimum.accumulate((requested_positions - n_markers_below)[::-1])[::-1]
    positions = np.empty(len(requested_ranks), int)
    positions[order] = np.maximum(n_others_below, 0) + n_markers_below
    return np.split(np.argsort(base_means)[positions], np.cumsum(marker_counts)[:-1])


def get_edge_length(node: newick.Node) -> float:
    """Return the length of the edge above `node`, or 1 if the tree gives none."""
    # The newick library reports a missing length as 0, but omits it when serializing the node.
    unnamed_leaf = copy.copy(node)
    unnamed_leaf.name = None
    unnamed_leaf.descendants = []
    return node.length if unnamed_leaf.newick else 1.0


def parse_newick(text: str) -> newick.Node:
    """Return the root of the only tree in `text`."""
    if not isinstance(text, str):
        raise ValueError("it must be a string")
    (root,) = newick.loads(text.strip(), strip_comments=True)
    return root


def compute_leaf_correlation(text: str) -> tuple[list[str], np.ndarray]:
    """Return the leaf names of a Newick tree, and the correlation of the leaves under Brownian motion."""
    try:
        root = parse_newick(text)
        leaves = root.get_leaves()
        names = [leaf.unquoted_name for leaf in leaves]
        if len(leaves) < 2 or not all(names) or len(set(names)) < len(names):
            raise ValueError("it needs at least two leaves, with unique names")
        leaf_indices = {id(leaf): index for index, leaf in enumerate(leaves)}
        shared_path_lengths = np.zeros((len(leaves), len(leaves)))
        for node in root.walk():
            length = get_edge_length(node)
            if not 0 <= length < np.inf:
                raise ValueError(f"edge lengths must be finite and non-negative, not {length}")
            descendants = [leaf_indices[id(leaf)] for leaf in node.get_leaves()]
            shared_path_lengths[np.ix_(descendants, descendants)] += 0 if node is root else length
        depths = np.diag(shared_path_lengths)
        if not depths.all():
            raise ValueError("every leaf must have a positive distance from the root")
    except (ValueError, IndexError, AssertionError, RecursionError) as error:
        raise ValueError(
            f"`tree`={reprlib.repr(text)} is not one valid Newick tree, such as '(a:1,(b:0.5,c:0.5):0.5);': {error}."
        ) from None
    return names, shared_path_lengths / np.sqrt(np.outer(depths, depths))


def draw_tree_effects(
    params: Params, n_genes: int, leaf_names: list[str], leaf_correlation: np.ndarray, rng: np.random.Generator
) -> GroupEffects:
    """Draw the effects of groups whose similarity increases with their shared path from the root.

    Parameters
    ----------
    params, n_genes
        The parameters of the simulation, and its number of genes.
    leaf_names, leaf_correlation
        The result of `compute_leaf_correlation`, with shapes `(n_leaves,)` and `(n_leaves, n_leaves)`.
    rng
        The generator for the differential genes and their effects.
    """
    de_genes = sample_genes(n_genes, params.de_prob, rng)
    eigenvalues, eigenvectors = np.linalg.eigh(find_nearest_correlation(np.sqrt(leaf_correlation)))
    correlation_root = compute_symmetric_root(eigenvalues, eigenvectors)
    locations = params.tree_loc + correlation_root @ rng.normal(size=(len(leaf_names), len(de_genes)))
    scales = broadcast_to_groups(params.de_scale, leaf_names, "de_scale")
    log_fold_changes = np.zeros((len(leaf_names), n_genes))
    log_fold_changes[:, de_genes] = np.abs(rng.normal(locations, scales[:, None]))

    # A leaf's markers are the genes that exceed the second highest leaf by the largest margin.
    highest_leaves = log_fold_changes.argmax(axis=0)
    second_highest, highest = np.sort(log_fold_changes, axis=0)[-2:]
    margins = highest - second_highest
    markers = []
    for leaf, name in enumerate(leaf_names):
        candidates = de_genes[highest_leaves[de_genes] == leaf]
        if params.n_markers is None:
            n_markers = round(params.tree_marker_prob * len(candidates))
        else:
            n_markers = broadcast_to_groups(params.n_markers, leaf_names, "n_markers")[leaf]
        if n_markers > len(candidates):
            raise ValueError(
                f"`n_markers`={n_markers}, but only {len(candidates)} genes are highest in {name!r}. Raise `de_prob`."
            )
        genes = np.sort(candidates[np.argsort(-margins[candidates])[:n_markers]])
        markers.append(genes)
        if params.fold_change is None:
            factor = broadcast_to_groups(params.tree_marker_factor, leaf_names, "tree_marker_factor")[leaf]
            log_fold_changes[leaf, genes] += np.log(factor)
        else:
            fold_change = broadcast_to_groups(params.fold_change, leaf_names, "fold_change")[leaf]
            other_leaf_means = np.exp(np.delete(log_fold_changes[:, genes], leaf, axis=0)).mean(axis=0)
            log_fold_changes[leaf, genes] = np.log(other_leaf_means * fold_change)
    return GroupEffects(log_fold_changes, np.isin(np.arange(n_genes), de_genes), markers)

"""The recursive step of the clustering, and the assignment of any cells to the leaves that it finds."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import special

from truecounts._integration import Alignment, find_corrected_batches
from truecounts._stats import relabel_by_size, sample_indices, split_indices_by_label
from truecounts._stats.graph import find_nearest_neighbors
from truecounts._utils import thread_map

from .cells import Cells
from .consensus import build_consensus_tree, compute_support, find_consensus_leaves, run_partitions
from .discriminant import Discriminant, refine_labels
from .embedder import Embedder, compute_principal_axes
from .outliers import compute_memberships, fit_outlier_axes
from .representations import Representations
from .split_tests import SplitTest, compute_split_pvalues
from .tree import Tree
from .unimodality_test import SIGNIFICANCE_LEVEL

_MIN_CHILD_CELLS = 20


class NodeSize(NamedTuple):
    """The limits that determine the cost of a node."""

    rank: int  # Of each representation.
    max_fit_cells: int  # For the gene selection and PCA.
    max_graph_cells: int
    max_leaves: int


ROOT_SIZE = NodeSize(rank=50, max_fit_cells=12_000, max_graph_cells=6000, max_leaves=80)
# A smaller node suffices below the root, since the recursion continues wherever a node is too small.
CHILD_SIZE = NodeSize(rank=24, max_fit_cells=6000, max_graph_cells=3000, max_leaves=24)
# Heights are about the fraction of runs that make a split.
_STABLE_HEIGHT = 0.78
_MAJORITY_HEIGHT = 0.6
_DECISIVE_PVALUE = 1e-5
_N_ALTERNATIVES = 4
# Clusters that were fitted to the same cells look better separated than they are. This calibrates simulated counts.
_TEMPERATURE = 2

# `fit_count_representations` or `fit_embedding_representation`.
RepresentationFitter = Callable[[Cells, int, np.random.Generator, bool], Representations]


class Node(NamedTuple):
    """A set of cells that is split into clusters."""

    embedder: Embedder
    discriminant: Discriminant  # From the joint embedding to the clusters.
    tree: Tree  # Over the clusters.
    support: np.ndarray  # Of each merge.
    pvalues: np.ndarray
    children: list["Node | None"]  # None for a cluster that is a leaf.
    first_leaves: np.ndarray  # The first leaf of each cluster, and then the number of leaves.


class NodeFit(NamedTuple):
    """A node, and the cells that its runs partitioned."""

    node: Node
    graph_embedding: np.ndarray
    graph_labels: np.ndarray  # Their clusters.
    runs: np.ndarray
    has_structure: bool

    def predict_runs(self, embedding: np.ndarray) -> np.ndarray:
        """Return the runs of each cell's nearest neighbor among the graph's cells in its cluster, if there are any."""
        nearest = np.empty(len(embedding), np.intp)
        for label, indices in enumerate(split_indices_by_label(self.node.discriminant.predict(embedding))):
            if len(indices):
                candidates = np.flatnonzero((self.graph_labels == label) | (label not in self.graph_labels))
                neighbors = find_nearest_neighbors(self.graph_embedding[candidates], embedding[indices], 1)
                nearest[indices] = candidates[neighbors[:, 0]]
        return self.runs[nearest]


def _sample_graph_cells(components: np.ndarray, is_rare: np.ndarray, size: int, rng: np.random.Generator) -> np.ndarray:
    """Return at most `size` increasing indices, sampled by leverage so that small types are overrepresented."""
    leverages = components**2 @ (1 / (components.var(axis=0) + 1e-20)) + 1e-20
    leverages[is_rare] += 20 * leverages.mean()  # This includes nearly all of them.
    return np.sort(np.argsort(rng.exponential(size=len(components)) / leverages)[:size])


def _select_splits(tree: Tree, pvalues: np.ndarray, *, is_root: bool, is_crowded: bool) -> np.ndarray:
    """Return the mask of the merges that separate a node's clusters."""
    # Weak structure gives a low tree, which must still be cut.
    root_height = tree.heights.max(initial=0)
    is_stable = tree.heights > (_STABLE_HEIGHT if root_height > _STABLE_HEIGHT else 0.85 * root_height)
    has_majority = tree.heights > _MAJORITY_HEIGHT
    if is_root:  # The lowest resolutions merge many small types, whose splits must stay in the default level.
        return is_stable | (has_majority & (pvalues < _DECISIVE_PVALUE))
    # Cuts through a continuum are left to the last node, so that they never lie above a significant split.
    is_significant = pvalues < SIGNIFICANCE_LEVEL
    return is_significant if is_crowded else is_significant | is_stable | has_majority


def fit_node(
    cells: Cells,
    fit_representations: RepresentationFitter,
    rng: np.random.Generator,
    *,
    is_root: bool,
    max_depth: int,
    corrected_batches: np.ndarray | None,
) -> NodeFit | None:
    """Split `cells` into clusters by consensus, and split each cluster in the same way.

    Parameters
    ----------
    cells
        The node's cells among those that shape the tree.
    fit_representations
        Fits the representations of counts or of a user's embedding, and tests for structure.
    rng
        The node's own generator.
    is_root
        The root is fitted even without structure, and its clusters are the default level. Below the root, the
        recursion continues only from a crowded node, in which half of the possible splits are significant.
    max_depth
        The number of further levels of nodes.
    corrected_batches
        The batches whose differences among `cells` were shown to be batch effects in a wider set of cells, if any.

    Returns
    -------
    The fitted node, or None if a node below the root has no structure.
    """
    size = ROOT_SIZE if is_root else CHILD_SIZE

    # Embed the cells with genes and components of their own.
    sample = sample_indices(cells.n_cells, size.max_fit_cells, rng)
    representations = fit_representations(cells.take(sample).mask_batches(corrected_batches), size.rank, rng, is_root)
    if representations.is_noise and not is_root:
        return None
    unaligned_scores = representations.transform(cells)
    if is_root and representations.is_from_counts and cells.n_cells > size.max_graph_cells:
        outlier_axes, coordinates = fit_outlier_axes(
            cells, unaligned_scores, compute_principal_axes(unaligned_scores), rng
        )
        is_noise = representations.is_noise and outlier_axes is None
        representations = representations._replace(outlier_axes=outlier_axes, is_noise=is_noise)
        unaligned_scores = np.hstack([unaligned_scores, coordinates])
    alignment = Alignment.fit(unaligned_scores, cells.batches, rng, corrected_batches)
    scores = alignment.transform(unaligned_scores, cells.batches)
    embedder = Embedder.fit(representations, alignment, scores[sample])
    embedding = embedder.embed(scores)
    components = embedder.compute_components(scores)

    # Take the consensus of a sample, and extend it to the other cells by their nearest neighbors.
    is_rare = compute_memberships(representations.split_scores(scores)[1]).sum(axis=1) > 0
    graph_cells = _sample_graph_cells(components, is_rare, size.max_graph_cells, rng)
    graph_embedding = embedding[graph_cells]
    graph_runs = runs = run_partitions(embedder.make_graph_spaces(scores[graph_cells]), rng)
    leaves = find_consensus_leaves(runs, graph_embedding, size.max_leaves)
    if len(graph_cells) < cells.n_cells:
        nearest = find_nearest_neighbors(graph_embedding, embedding, 1)[:, 0]
        leaves = refine_labels(embedding, np.unique(leaves[nearest], return_inverse=True)[1], max_iter=3)
        runs = runs[nearest]
    tree = build_consensus_tree(runs, embedding, leaves)

    # Test the splits, and cut the tree.
    pvalues = np.ones(len(tree.merges))
    if not representations.is_noise:
        pvalues = compute_split_pvalues(
            tree, leaves, SplitTest(components, np.ones(cells.n_cells), int(rng.integers(2**63)))
        )
    is_crowded = 2 * int(np.sum(pvalues < SIGNIFICANCE_LEVEL)) >= size.max_leaves
    cell_subtrees = tree.cut(_select_splits(tree, pvalues, is_root=is_root, is_crowded=is_crowded))[leaves]
    labels = relabel_by_size(cell_subtrees)  # The largest cluster starts first, which balances the threads.
    subtrees = cell_subtrees[np.unique(labels, return_index=True)[1]]

    # Assign the cells by LDA, which also assigns those outside `cells`, and drop any cluster that it empties.
    discriminant = Discriminant.fit(embedding, refine_labels(embedding, labels, max_iter=2))
    if representations.outlier_axes is not None:  # From here on, its training cells are treated like any other.
        indices = representations.outlier_axes.training_indices
        embedding[indices] = embedder.transform(cells.take(indices))
    retained, labels = np.unique(discriminant.predict(embedding), return_inverse=True)
    discriminant = Discriminant(discriminant.coefficients[:, retained], discriminant.intercepts[retained])
    cluster_tree, merges = tree.prune(subtrees[retained])

    # Descend.
    has_structure = not representations.is_noise
    if not representations.is_from_counts:
        has_structure = bool((pvalues * len(pvalues) < SIGNIFICANCE_LEVEL).any())
    descends = max_depth > 0 and (has_structure if is_root else is_crowded)

    def fit_child(job: tuple[np.ndarray, np.random.Generator]) -> Node | None:
        indices, child_rng = job
        if not descends or len(indices) < _MIN_CHILD_CELLS:
            return None
        fit = fit_node(
            cells.take(indices),
            fit_representations,
            child_rng,
            is_root=False,
            max_depth=max_depth - 1,
            corrected_batches=find_corrected_batches(
                unaligned_scores[indices], scores[indices], cells.batches[indices]
            ),
        )
        return None if fit is None or len(fit.node.children) == 1 else fit.node

    children = thread_map(fit_child, zip(split_indices_by_label(labels), rng.spawn(len(retained)), strict=True))
    first_leaves = np.cumsum([0, *(1 if child is None else child.first_leaves[-1] for child in children)])
    support = compute_support(tree, runs, leaves)[merges]
    node = Node(embedder, discriminant, cluster_tree, support, pvalues[merges], children, first_leaves)
    return NodeFit(node, graph_embedding, labels[graph_cells], graph_runs, has_structure)


class Assignment(NamedTuple):
    """Each cell's leaf, and where else it may belong. An alternative leaf represents a cluster of one of its nodes."""

    leaves: np.ndarray
    alternatives: np.ndarray  # Shape `(n_cells, _N_ALTERNATIVES)`.
    probabilities: np.ndarray  # Of the alternatives. They sum to the probability that the leaf is wrong.


def assign_cells(node: Node, cells: Cells, embedding: np.ndarray) -> Assignment:
    """Route `cells` from `node` down to a leaf, given their joint `embedding` at that node."""
    posteriors = special.softmax(node.discriminant.compute_logits(embedding) / _TEMPERATURE, axis=1).astype(np.float32)
    labels = posteriors.argmax(axis=1)
    leaves = node.first_leaves[labels]
    n_clusters = len(node.children)

    # The candidates are the node's other clusters, and then the alternatives within the cell's cluster.
    candidates = np.tile(np.pad(node.first_leaves[:-1], (0, _N_ALTERNATIVES)), (cells.n_cells, 1))
    probabilities = np.pad(posteriors, ((0, 0), (0, _N_ALTERNATIVES)))
    probabilities[np.arange(cells.n_cells), labels] = 0
    for label, indices in enumerate(split_indices_by_label(labels)):
        child = node.children[label]
        if child is not None and len(indices):
            child_cells = cells.take(indices)
            below = assign_cells(child, child_cells, child.embedder.transform(child_cells))
            leaves[indices] += below.leaves
            candidates[indices, n_clusters:] = node.first_leaves[label] + below.alternatives
            probabilities[indices, n_clusters:] = posteriors[indices, label, None] * below.probabilities

    top = np.argsort(-probabilities, axis=1, kind="stable")[:, :_N_ALTERNATIVES]
    top_probabilities = np.take_along_axis(probabilities, top, axis=1)
    top_probabilities *= (probabilities.sum(axis=1) / (top_probabilities.sum(axis=1) + 1e-30))[:, None]
    return Assignment(leaves, np.take_along_axis(candidates, top, axis=1), top_probabilities)

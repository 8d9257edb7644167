"""The sparse design matrix and the effects whose product is the log of the expected counts."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import sparse

from truecounts._stats import make_csr, multiply_sparse_dense
from truecounts._stats.fast_math import float32
from truecounts._utils import make_slices, thread_map

from .model import get_block_size


class _DesignEntry(NamedTuple):
    """One entry in every row of the design matrix. Both arrays have shape `(n_cells,)`."""

    terms: np.ndarray
    weights: np.ndarray


class TermBlock(NamedTuple):
    """The arguments of one call to `DesignBuilder.add_terms`."""

    effects: np.ndarray
    rows: np.ndarray
    weights: np.ndarray | int = 1


class DesignBuilder:
    """An accumulator of model terms: blocks of effects, and each cell's weights on them.

    Term 0 has an effect of 1 on every gene, so a cell's weight on it is the logarithm of its scale factor.
    """

    def __init__(self, n_genes: int) -> None:
        self.n_genes = n_genes
        self._effect_blocks: list[np.ndarray] = [np.ones((1, n_genes))]
        self._entries: list[_DesignEntry] = []

    @property
    def n_terms(self) -> int:
        """The number of terms added so far, including term 0."""
        return sum(len(block) for block in self._effect_blocks)

    def add_terms(self, effects: np.ndarray, rows: np.ndarray, weights: np.ndarray | int = 1) -> None:
        """Append a block of terms.

        Parameters
        ----------
        effects
            Array of shape `(n_block_terms, n_genes)`: the effects on the log means.
        rows
            The rows of `effects` that apply to each cell, with shape `(n_cells,)` or `(n_cells, n_terms_per_cell)`.
        weights
            The cell's weight on each of those rows, broadcastable to the shape of `rows`.
        """
        rows, weights = np.broadcast_arrays(rows, weights)
        terms = self.n_terms + np.atleast_2d(rows.T)
        self._entries.extend(map(_DesignEntry, terms, np.atleast_2d(weights.T)))
        self._effect_blocks.append(effects)

    def stack_effects(self) -> np.ndarray:
        """Return the float32 effects of all terms, with shape `(n_terms, n_genes)`."""
        return np.concatenate(self._effect_blocks, dtype=float32)

    def build_design(self, log_scales: np.ndarray) -> sparse.csr_array:
        """Return the design of shape `(n_cells, n_terms)`, with `log_scales` as the weights on term 0."""
        scale_entry = _DesignEntry(np.zeros(len(log_scales), int), log_scales)
        return _assemble_design([scale_entry, *self._entries], self.n_terms)

    def build_normalized_design(self, effects: np.ndarray, library_sizes: np.ndarray) -> sparse.csr_array:
        """Return the design in which each cell's expected counts sum to its library size.

        Totals are computed once per distinct combination of terms, so cells with the same terms need the same weights.
        """
        combinations = np.zeros(len(library_sizes), int)
        for entry in self._entries:
            _, first_cells, combinations = np.unique(
                combinations * len(effects) + entry.terms, return_index=True, return_inverse=True
            )
        unscaled_design = _assemble_design(self._entries, self.n_terms)[first_cells]
        return self.build_design(np.log(library_sizes) - compute_log_totals(unscaled_design, effects)[combinations])


def _assemble_design(entries: Sequence[_DesignEntry], n_terms: int) -> sparse.csr_array:
    """Return the CSR matrix of `entries`, which must be in increasing order of terms."""
    indices = np.column_stack([entry.terms for entry in entries]).astype(np.int32)
    data = np.column_stack([entry.weights for entry in entries]).astype(float32)
    indptr = np.arange(len(data) + 1) * len(entries)
    design = make_csr(data.ravel(), indices.ravel(), indptr, (len(data), n_terms))
    design.eliminate_zeros()
    return design


def compute_log_totals(design: sparse.csr_array, effects: np.ndarray) -> np.ndarray:
    """Return the logarithm of each cell's expected total count."""

    def process_block(rows: slice) -> np.ndarray:
        log_means = multiply_sparse_dense(design[rows], effects)
        # SciPy's logsumexp rounds differently between versions, which would change the counts that a seed gives.
        row_maxima = log_means.max(axis=1, keepdims=True)
        log_means -= row_maxima
        return row_maxima[:, 0] + np.log(np.exp(log_means, out=log_means).sum(axis=1))

    blocks = make_slices(design.shape[0], get_block_size(effects.shape[1]))
    return np.concatenate(thread_map(process_block, blocks), dtype=float)

"""The cells that one step of the clustering works on."""

from collections.abc import Callable
from typing import NamedTuple, Self

import numpy as np
from scipy import sparse

from truecounts._stats import sum_rows, take_columns
from truecounts._utils import make_slices, thread_map


class Cells(NamedTuple):
    """Cells in memory, with their nuisance variables."""

    values: sparse.csr_array  # Counts, or the coordinates of a user's embedding.
    size_factors: np.ndarray  # Positive, and on a scale that all cells of the dataset share.
    batches: np.ndarray  # Codes that all cells of the dataset share.

    @classmethod
    def from_block(
        cls, block: sparse.csr_array, batches: np.ndarray, gene_weights: np.ndarray | None, genes: np.ndarray | None
    ) -> Self:
        """Return the columns `genes` of a block of counts, or a block of an embedding if `gene_weights` is None."""
        size_factors = (
            np.ones(len(batches)) if gene_weights is None else np.maximum(sum_rows(block, gene_weights), 1e-12)
        )
        return cls(block if genes is None else take_columns(block, genes), size_factors, batches)

    @property
    def n_cells(self) -> int:
        """The number of cells."""
        return len(self.batches)

    def mask_batches(self, batches: np.ndarray | None) -> "Cells":
        """Return the cells with a code of -1 for each batch that is not in `batches`."""
        return self._replace(
            batches=np.where(np.isin(self.batches, [] if batches is None else batches), self.batches, -1)
        )

    def take(self, indices: np.ndarray) -> "Cells":
        """Return the cells at the distinct `indices`, without a copy if that is all cells in order."""
        if len(indices) == self.n_cells and (np.diff(indices) > 0).all():
            return self
        return Cells(self.values[indices], self.size_factors[indices], self.batches[indices])

    def map_blocks(self, function: Callable[["Cells", slice], np.ndarray]) -> list[np.ndarray]:
        """Return `function(block, rows)` for consecutive blocks of cells, computed by a thread pool."""
        return thread_map(
            lambda rows: function(self.take(np.arange(rows.start, rows.stop)), rows), make_slices(self.n_cells, 4096)
        )

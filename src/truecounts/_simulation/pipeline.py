"""The simulation pipeline: sample an experiment's counts, in memory or lazily, and store the ground truth."""

import zlib
from collections.abc import Mapping
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse

from truecounts._io import BlockMatrix
from truecounts._io.archive import encode
from truecounts._stats import CSRBuilder, stack_rows
from truecounts._stats.fast_math import draw_keys, float32
from truecounts._utils import (
    chunk_imap,
    derive_rng,
    describe_rng,
    import_dask_array,
    make_slices,
    require_memory,
    thread_imap,
    track_progress,
)

from .copula import Copula
from .experiment import Experiment
from .ground_truth import SPARSE_TYPE, TRUE_COUNTS, write_truth
from .model import Cells, Columns, ExpressionModel, get_block_size
from .noise import Noise, NoiseSampler, build_noise_sampler

if TYPE_CHECKING:
    from dask.array import Array as DaskArray

_BLOCKS_PER_CHUNK = 64  # About 30 million entries, or 100 MB of counts.
_N_CHECKSUM_CELLS = 8

# Approximate memory use.
_BYTES_PER_NONZERO = 8
_BYTES_PER_CELL = 300
_BYTES_PER_GENE = 1000
_BYTES_PER_EFFECT = 64
_N_DENSITY_CELLS = 16  # The sample from which the number of nonzero counts is estimated.
_CAPACITY_FACTOR = 1.2  # The margin on that estimate.
_ALLOCATOR_HINT_BYTES = 30 << 20  # glibc adapts its mmap threshold to sizes up to 32 MB.


def run_simulation(
    experiment: Experiment,
    *,
    noise: Noise,
    mode: str,
    group_key: str | None,
    arguments: Mapping[str, object],
    seed: int,
    lazy: bool,
) -> AnnData:
    """Draw the true and the observed counts of an experiment, and return them with the ground truth.

    Parameters
    ----------
    experiment
        The model and the cells to sample.
    noise, lazy
        As in `sim.groups`.
    mode, arguments
        The name of the simulator and its keyword arguments, which are stored for `sim.redraw`.
    group_key
        The `obs` column for the groups, or None to omit it.
    seed
        The simulation's seed.
    """
    model = experiment.model
    cells = experiment.cells
    noise_sampler, var_columns = build_noise_sampler(noise, model, cells, seed, copula=experiment.copula)
    noise_keys = draw_keys(derive_rng(seed, "noise"), len(cells))
    sampler = _BlockSampler(model, experiment.copula, noise_sampler)
    if lazy:
        true_counts = _draw_lazily(_BlockSampler(model, experiment.copula, None), cells, noise_keys)
        observed_counts = _draw_lazily(sampler, cells, noise_keys)
    else:
        true_counts, observed_counts = _draw_in_memory(sampler, cells, noise_keys)

    obs_columns: Columns = {}
    if group_key is not None:
        obs_columns[group_key] = pd.Categorical.from_codes(cells.group_codes, model.group_names)
    obs_columns |= experiment.obs
    if noise_sampler is not None:
        obs_columns |= noise_sampler.compute_truth_columns(cells, noise_keys)
    adata = AnnData(
        observed_counts,
        obs=pd.DataFrame(obs_columns, index=[f"cell{index}" for index in range(len(cells))]),
        var=experiment.var.assign(**var_columns),
        layers={TRUE_COUNTS: true_counts},
        obsm=dict(experiment.obsm),
    )

    # A new NumPy version may draw other values from the same seed. `redraw` detects that from this checksum.
    first_block = sampler.draw_block(cells, noise_keys, slice(0, _N_CHECKSUM_CELLS))
    provenance = {
        "seed": describe_rng(seed),
        "mode": mode,
        "label": group_key,
        "noise": encode(None if noise_sampler is None else noise_sampler.resolved_noise),
        "numpy": np.__version__,
        "checksum": zlib.crc32(first_block.observed.toarray()),
    }
    write_truth(adata, experiment, arguments=encode(arguments), provenance=provenance)
    return adata


def check_simulation_size(*, n_cells: int = 1, n_genes: int = 1, n_terms: int = 1) -> None:
    """Raise MemoryError if the model and annotations of a simulation cannot fit in memory, even without counts."""
    n_bytes = _BYTES_PER_CELL * n_cells + (_BYTES_PER_GENE + _BYTES_PER_EFFECT * n_terms) * n_genes
    require_memory(n_bytes, f"Describing {n_cells:,} cells x {n_genes:,} genes", "Lower `n_cells` or `n_genes`.")


class _CountBlock(NamedTuple):
    """The counts of a block of cells, before and after noise."""

    true: sparse.csr_array
    observed: sparse.csr_array


class _BlockSampler:
    """The samplers that all blocks share. It is not a dataclass or tuple, which dask would traverse."""

    def __init__(self, model: ExpressionModel, copula: Copula, noise_sampler: NoiseSampler | None) -> None:
        self.model = model
        self._copula = copula
        self._noise_sampler = noise_sampler

    def draw_block(self, cells: Cells, noise_keys: np.ndarray, rows: slice) -> _CountBlock:
        """Draw the counts of `cells[rows]`."""
        block_cells = cells[rows]
        counts = self.model.draw_counts(block_cells, self._copula)
        if self._noise_sampler is None:
            return _CountBlock(counts, counts)
        return _CountBlock(counts, self._noise_sampler.apply(counts, block_cells, noise_keys[rows]))


def _draw_in_memory(
    sampler: _BlockSampler, cells: Cells, noise_keys: np.ndarray
) -> tuple[sparse.csr_matrix, sparse.csr_matrix]:
    """Return the true and the observed counts of all cells."""
    n_genes = sampler.model.n_genes
    density = sampler.model.compute_detection_probabilities(cells.select_representatives(_N_DENSITY_CELLS)).mean()
    expected_nnz = len(cells) * n_genes * float(density)
    require_memory(
        2 * _BYTES_PER_NONZERO * expected_nnz,
        f"Simulating {len(cells):,} cells x {n_genes:,} genes",
        "Lower `n_cells` or `n_genes`, or pass `lazy=True` and write the result to disk.",
    )
    row_slices = make_slices(len(cells), get_block_size(n_genes))
    blocks = thread_imap(partial(sampler.draw_block, cells, noise_keys), row_slices)
    # After a large array is freed, glibc retains freed memory, which avoids page faults for each block's arrays.
    np.empty(_ALLOCATOR_HINT_BYTES, np.uint8)
    capacity = int(_CAPACITY_FACTOR * expected_nnz)
    true_builder = CSRBuilder(capacity, float32)
    observed_builder = CSRBuilder(capacity, float32)
    for block in track_progress(blocks, "Simulating", len(row_slices)):
        true_builder.append(block.true)
        observed_builder.append(block.observed)
    return SPARSE_TYPE(true_builder.finish(n_genes)), SPARSE_TYPE(observed_builder.finish(n_genes))


def _draw_chunk(sampler: _BlockSampler, cells: Cells, noise_keys: np.ndarray) -> sparse.csr_matrix:
    """Return the observed counts of one dask chunk."""
    row_slices = make_slices(len(cells), get_block_size(sampler.model.n_genes))
    blocks = chunk_imap(partial(sampler.draw_block, cells, noise_keys), row_slices)
    return SPARSE_TYPE(stack_rows([block.observed for block in blocks]))


def _draw_lazily(sampler: _BlockSampler, cells: Cells, noise_keys: np.ndarray) -> "DaskArray":
    """Return the observed counts of all cells as a dask array."""
    dask_array = import_dask_array()
    from dask import delayed

    n_genes = sampler.model.n_genes
    delayed_sampler = delayed(sampler, traverse=False)
    meta = SPARSE_TYPE((0, n_genes), dtype=float32)
    chunks = []
    for rows in make_slices(len(cells), get_block_size(n_genes) * _BLOCKS_PER_CHUNK):
        # Binding the cells in a partial prevents dask from traversing the dataclass.
        draw_chunk = delayed(partial(_draw_chunk, cells=cells[rows], noise_keys=noise_keys[rows]), traverse=False)
        shape = (rows.stop - rows.start, n_genes)
        chunks.append(dask_array.from_delayed(draw_chunk(delayed_sampler), shape, meta=meta))
    return dask_array.concatenate(chunks)


def apply_noise(
    true_counts: BlockMatrix, noise_sampler: NoiseSampler, cells: Cells, noise_keys: np.ndarray
) -> "sparse.csr_array | sparse.csr_matrix | DaskArray":
    """Return a new observation of stored true counts, which is lazy if they are.

    Parameters
    ----------
    true_counts
        The true counts, with shape `(n_cells, n_genes)`.
    noise_sampler
        The noise to apply.
    cells
        The cells of `true_counts`.
    noise_keys
        Array of shape `(n_cells,)`: the key of each cell's random sequence.
    """
    observe_block = partial(_observe_block, noise_sampler)
    cell_arrays = (noise_keys, cells.design, cells.group_codes, cells.library_sizes)
    if true_counts.is_dask:
        meta = true_counts.sparse_type((0, true_counts.shape[1]), dtype=float32)
        return true_counts.stack_lazy(observe_block, *cell_arrays, like=meta)
    return true_counts.sparse_type(true_counts.stack(observe_block, *cell_arrays, description="Observing"))


def _observe_block(
    noise_sampler: NoiseSampler,
    counts: sparse.csr_array,
    noise_keys: np.ndarray,
    design: sparse.csr_array,
    group_codes: np.ndarray,
    library_sizes: np.ndarray,
) -> sparse.csr_array:
    """Validate a block of stored true counts, and apply the noise to it."""
    if not np.array_equal(counts.data, np.abs(np.rint(counts.data))):
        raise ValueError(
            f"layers[{TRUE_COUNTS!r}] contains negative or non-integer values. Run `tc.sim.redraw` to restore it."
        )
    cells = Cells(design, group_codes, library_sizes)
    return noise_sampler.apply(counts.astype(float32, copy=False), cells, noise_keys)

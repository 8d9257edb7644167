"""Technical noise that sets counts to zero, with a probability that is logistic in their log mean."""

from dataclasses import dataclass, replace

import numpy as np
from scipy import optimize, sparse

from truecounts._io.archive import register_kind
from truecounts._stats import drop_zeros, multiply_sparse_dense, replace_data
from truecounts._stats.fast_math import float32, generate_bits, to_uniform
from truecounts._utils import check_choice, kernel, ordered_kernel
from truecounts._utils.validation import FINITE, FRACTION, PerGroup, broadcast_to_groups, check_fields

from .model import Cells, ExpressionModel

# This many entries, from evenly spaced cells, determine the zero fraction to about 0.001.
_CALIBRATION_ENTRIES = 1 << 21
_MIN_CALIBRATION_CELLS = 64
_LOG_MEAN_GRID = np.linspace(-40, 40, 8001)
_MAX_EXPONENT = 60.0  # Avoids float32 overflow.


@register_kind("Dropout", keys=["mid", "shape", "corrected", "zero_share"])
@dataclass(frozen=True)
class Dropout:
    """Set each count to zero with probability 1 / (1 + exp(-shape (log mean - mid))).

    The mean is the entry's expected count, scaled to the median library size.

    Parameters
    ----------
    mid
        The log mean at which half are dropped: one number, a sequence in the groups' order or a mapping by name.
    shape
        The slope, in the same formats.
    corrected
        Interpret the logistic function as the probability of any zero, and drop only the part of it that exceeds
        the probability of a sampling zero, exp(-mean).
    zero_share
        Solve for the `mid` that gives this overall fraction of zeros. Differences in `mid` between groups are kept.

    Examples
    --------
    >>> import truecounts as tc
    >>> adata = tc.sim.single(n_cells=200, n_genes=1000, noise=tc.sim.Dropout(zero_share=0.9), rng=0)
    >>> round(1 - adata.X.nnz / (200 * 1000), 2)
    0.9
    """

    mid: PerGroup = 1.0
    shape: PerGroup = -1.0
    corrected: bool = False
    zero_share: float | None = None

    def __post_init__(self) -> None:
        check_fields(self, FINITE, "mid shape", allow_collections=True)
        check_fields(self, FRACTION, "zero_share")
        check_choice(self.corrected, [False, True], "corrected")


def compute_retention_probability(
    log_means: np.ndarray, mid: np.ndarray | float, shape: np.ndarray | float, *, corrected: bool
) -> np.ndarray:
    """Return the probability that a count is not dropped.

    Parameters
    ----------
    log_means
        The log expected counts, scaled to the median library size.
    mid, shape, corrected
        The parameters of `Dropout`. Arrays must broadcast against `log_means`.
    """
    retention = 1 / (1 + np.exp(np.minimum(shape * (log_means - mid), _MAX_EXPONENT)))
    if not corrected:
        return retention
    # Equation 13 of the ESCO supplement.
    poisson_detection = -np.expm1(-np.exp(np.clip(log_means, -_MAX_EXPONENT, _MAX_EXPONENT)))
    return np.minimum(retention / poisson_detection, 1)


@ordered_kernel
def _add_nonzero_log_means(
    design_data: np.ndarray,
    design_indices: np.ndarray,
    design_indptr: np.ndarray,
    effects: np.ndarray,
    indices: np.ndarray,
    indptr: np.ndarray,
    log_means: np.ndarray,
) -> None:
    """Add `design @ effects` at the stored entries of the CSR structure `indices`, `indptr` to `log_means`."""
    for cell in range(len(design_indptr) - 1):
        for design_entry in range(design_indptr[cell], design_indptr[cell + 1]):
            weight = design_data[design_entry]
            term_effects = effects[design_indices[design_entry]]
            for entry in range(np.uint64(indptr[cell]), np.uint64(indptr[cell + 1])):
                log_means[entry] += weight * term_effects[np.uint32(indices[entry])]


@kernel
def _drop_entries(
    data: np.ndarray, indices: np.ndarray, indptr: np.ndarray, rng_keys: np.ndarray, retention: np.ndarray
) -> None:
    """Overwrite each entry of `retention` with the value in `data` with that probability, and otherwise with zero."""
    for cell in range(len(rng_keys)):
        key = rng_keys[cell]
        for entry in range(np.uint64(indptr[cell]), np.uint64(indptr[cell + 1])):
            bits = generate_bits(key, np.int64(indices[entry]))
            retention[entry] = data[entry] * float32(to_uniform(bits, 40) < retention[entry])


def _expand_to_entries(cell_values: np.ndarray, indptr: np.ndarray) -> np.ndarray:
    """Repeat each cell's value for its stored entries, or return a scalar if all values are equal."""
    return np.repeat(cell_values, np.diff(indptr)) if np.ptp(cell_values) else cell_values[0]


class DropoutSampler:
    """A sampler that applies `Dropout` noise under one model. In `noise`, `zero_share` is resolved to `mid`."""

    def __init__(self, noise: Dropout, model: ExpressionModel, cells: Cells) -> None:
        self._model = model
        self._corrected = bool(noise.corrected)
        self._mids = broadcast_to_groups(noise.mid, model.group_names, "mid").astype(float32)
        self._shapes = broadcast_to_groups(noise.shape, model.group_names, "shape").astype(float32)
        if noise.zero_share is not None:
            self._mids += self._solve_mid_shift(noise.zero_share, cells)
            mid = self._mids.tolist() if np.ptp(self._mids) else self._mids[0]
            noise = replace(noise, mid=mid, zero_share=None)
        self.noise = noise

    def _compute_log_scale_factors(self, cells: Cells) -> np.ndarray:
        """Return the log factor that scales each cell to the median library size."""
        return np.log(self._model.median_library_size / cells.library_sizes).astype(float32)

    def _compute_scaled_log_means(self, cells: Cells) -> np.ndarray:
        """Return each entry's log mean at the median library size."""
        log_means = multiply_sparse_dense(cells.design, self._model.effects)
        log_means += self._compute_log_scale_factors(cells)[:, None]
        return log_means

    def _solve_mid_shift(self, zero_fraction: float, cells: Cells) -> float:
        """Return the shift of all groups' `mid` that makes the expected fraction of zeros equal `zero_fraction`."""
        cells = cells.select_representatives(max(_CALIBRATION_ENTRIES // self._model.n_genes, _MIN_CALIBRATION_CELLS))
        grid = _LOG_MEAN_GRID
        grid_positions = (self._compute_scaled_log_means(cells) - grid[0]) / (grid[1] - grid[0])
        grid_indices = np.clip(np.rint(grid_positions), 0, len(grid) - 1).astype(int)
        bins = grid_indices + len(grid) * cells.group_codes[:, None]
        detection = self._model.compute_detection_probabilities(cells)
        detected_fractions = np.bincount(bins.ravel(), detection.ravel(), len(self._mids) * len(grid)) / bins.size

        def compute_zero_fraction(shift: float) -> float:
            mids = self._mids[:, None] + shift
            retention = compute_retention_probability(grid, mids, self._shapes[:, None], corrected=self._corrected)
            return float(1 - detected_fractions @ retention.ravel())

        max_shift = 2 * grid[-1] + float(np.abs(self._mids).max())
        min_fraction, max_fraction = sorted([compute_zero_fraction(-max_shift), compute_zero_fraction(max_shift)])
        if not min_fraction < zero_fraction < max_fraction:
            raise ValueError(
                f"`zero_share`={zero_fraction} is unattainable: for these true counts, dropout gives more than "
                f"{min_fraction:.3f} and less than {max_fraction:.3f}. For fewer true zeros, raise `library_loc`."
            )
        return optimize.brentq(
            lambda shift: compute_zero_fraction(shift) - zero_fraction, -max_shift, max_shift, xtol=1e-4
        )

    def compute_dropout_probabilities(self, cells: Cells) -> np.ndarray:
        """Return each entry's probability of being dropped, with shape `(n_cells, n_genes)`."""
        log_means = self._compute_scaled_log_means(cells)
        mids = self._mids[cells.group_codes, None]
        shapes = self._shapes[cells.group_codes, None]
        return 1 - compute_retention_probability(log_means, mids, shapes, corrected=self._corrected)

    def apply(self, counts: sparse.csr_array, cells: Cells, rng_keys: np.ndarray) -> sparse.csr_array:
        """Return the counts of a block of cells after dropout."""
        design = cells.design
        log_means = np.zeros(counts.nnz, float32)
        _add_nonzero_log_means(
            design.data, design.indices, design.indptr, self._model.effects, counts.indices, counts.indptr, log_means
        )
        log_means += _expand_to_entries(self._compute_log_scale_factors(cells), counts.indptr)
        mids = _expand_to_entries(self._mids[cells.group_codes], counts.indptr)
        shapes = _expand_to_entries(self._shapes[cells.group_codes], counts.indptr)
        values = compute_retention_probability(log_means, mids, shapes, corrected=self._corrected)
        _drop_entries(counts.data, counts.indices, counts.indptr, rng_keys, values)
        return drop_zeros(replace_data(counts, values))

"""Sequencing depth: size factors that a few genes cannot dominate, and log expression that is centered for depth.

A cell's size factor is a weighted total of its counts, in which a gene's weight is the inverse of its Fano factor.
That is the generalized least squares estimate of depth. A gene that takes most of the molecules in some cells, such as
hemoglobin or insulin, has a large Fano factor and almost no weight. The total is linear in the counts, so thinning a
cell scales its expected size factor by the same fraction.

The mean of `log1p(count / size_factor)` rises with depth, by Jensen's inequality, so shallow cells of one type resemble
each other. `ExpectedLogExpression` tabulates that mean, which leaves residuals whose mean does not depend on depth.
"""

from typing import NamedTuple, Self

import numpy as np
from scipy import sparse

from .moments import compute_column_sums
from .pca import LowRank

_N_KNOTS = 12  # The expected value is smooth in log depth, and is interpolated linearly between this many knots.
_TYPICAL_DISPERSION = 0.1  # Of a gene within one cell type.
_LOG_NODES, _LOG_NODE_SPACING = np.linspace(-24, 3, 28, retstep=True)  # The trapezoidal rule is accurate to 1e-3.


def sum_depth_moments(counts: sparse.csr_array, totals: np.ndarray) -> np.ndarray:
    """Return each gene's sum of `count` and of `count**2 / total`, with shape `(2, n_genes)`.

    Cells whose entry of `totals` is zero are left out. The sums add over blocks of cells.
    """
    inverse_totals = np.divide(1, totals, out=np.zeros(len(totals)), where=totals > 0)
    return compute_column_sums(counts, 0, totals, inverse_totals)[1:, 0]


def compute_fano_factors(depth_moments: np.ndarray, n_cells: int, total_depth: float | None = None) -> np.ndarray:
    """Return each gene's variance over Poisson's, from the `sum_depth_moments` of `n_cells` nonempty cells.

    It is Pearson's chi-squared statistic per cell, for counts that are proportional to the cell totals.
    `total_depth` is the sum of those totals, which is needed if they are not the row sums of the same genes.
    """
    gene_totals, scaled_squares = depth_moments
    if total_depth is None:
        total_depth = gene_totals.sum()
    chi_squared = scaled_squares * total_depth / np.where(gene_totals > 0, gene_totals, np.inf) - gene_totals
    return chi_squared / n_cells


def compute_gene_weights(fano_factors: np.ndarray) -> np.ndarray:
    """Return each gene's weight in the size factors."""
    return 1 / np.maximum(fano_factors, 1)


class ExpectedLogExpression(NamedTuple):
    """The expected value of `log1p(count / size_factor)` for each gene, as a function of the size factor."""

    log_knots: np.ndarray  # Log size factors.
    table: np.ndarray  # Shape `(n_knots, n_genes)`.

    @classmethod
    def fit(cls, counts: sparse.csr_array, size_factors: np.ndarray, genes: np.ndarray) -> Self:
        """Tabulate it for `genes`, as negative binomial counts with a mean of size factor times overall rate.

        By Frullani's integral, log(1 + x) is the integral over log t of exp(-t) (1 - exp(-t x)). Its expectation
        therefore needs only the Laplace transform of the count, which has a closed form at any mean.
        """
        rates = compute_column_sums(counts)[0, 0, genes] / size_factors.sum()
        log_knots = np.linspace(np.log(size_factors.min()), np.log(size_factors.max()) + 1e-3, _N_KNOTS)
        knots = np.exp(log_knots)[:, None]
        nodes = np.exp(_LOG_NODES)
        arguments = -knots * np.expm1(-nodes / knots)
        # The value is a smooth function of log1p(rate), so it is computed on a grid of rates too.
        log_rates = np.log1p(rates)
        grid = np.linspace(0, np.sqrt(log_rates.max() + 1e-9), 100) ** 2
        log_transforms = (
            -np.log1p(_TYPICAL_DISPERSION * np.expm1(grid)[:, None] * arguments[:, None]) / _TYPICAL_DISPERSION
        )
        grid_values = -np.expm1(log_transforms) @ np.exp(-nodes) * _LOG_NODE_SPACING
        return cls(log_knots, np.array([np.interp(log_rates, grid, values) for values in grid_values], np.float32))

    def predict(self, size_factors: np.ndarray) -> LowRank:
        """Return the expected values of cells with these positive size factors, with shape `(n_cells, n_genes)`."""
        knot_indices = np.arange(len(self.log_knots), dtype=np.float32)
        positions = np.interp(np.log(size_factors), self.log_knots, knot_indices).astype(np.float32)
        return LowRank(np.maximum(1 - np.abs(positions[:, None] - knot_indices), 0), self.table)

"""Sums of products of residuals within strata of cells, and their null distribution.

Under the null hypothesis, the values of each gene are exchangeable among the cells of a stratum. The cumulants of a
sum of products under such permutations follow from the moments of the two genes, so the test assumes no distribution
and draws no permutations.
"""

from dataclasses import dataclass
from functools import partial

import numpy as np

from truecounts._stats import Moments, compute_column_sums, compute_moments_from_sums, stack_rows
from truecounts._utils import kernel, require_memory, thread_map

from .blocks import BlockReader, CellBlock, sum_over_batches
from .pairwise import build_symmetric_matrices
from .significance import convert_to_zscores

_BYTES_PER_STRATUM_AND_GENE = 160  # About 20 float64 arrays of strata x genes are in memory at once.
_MIN_VARIANCE = 1e-12  # float32 resolves no smaller variance of a sum, and dividing by one could overflow.


@dataclass(frozen=True)
class Strata:
    """A partition of the cells. A gene's expected value is its mean in the stratum times the cell's size factor."""

    codes: np.ndarray  # Each cell's stratum, negative for an excluded cell.
    size_factors: np.ndarray  # Their mean is 1 in each stratum.

    def count_cells(self) -> np.ndarray:
        """Return the number of cells in each stratum, with shape `(n_strata, 1)`."""
        return np.bincount(self.codes[self.codes >= 0])[:, None]

    def sum_cells(self, values: np.ndarray) -> np.ndarray:
        """Return the sum of the cells' `values` in each stratum, with shape `(n_strata, 1)`."""
        cell_mask = self.codes >= 0
        return np.bincount(self.codes[cell_mask], values[cell_mask])[:, None]


@dataclass(frozen=True)
class ResidualProducts:
    """Sums over cells of the products of weighted residuals, and their cumulants under permutation."""

    sums: np.ndarray  # Genes x genes.
    # Shape `(3, n_strata, n_genes)`. The 2nd, 3rd and 4th cumulant of a pair are the inner products of its two columns.
    cumulant_factors: np.ndarray
    fourth_power_sums: np.ndarray  # For each gene.
    squared_product_sums: np.ndarray | None  # Genes x genes, for the sandwich variance.

    def compute_variances(self, rows: slice, columns: slice) -> np.ndarray:
        """Return the null variances of a tile of `sums`. They are zero if two genes never vary in the same stratum."""
        return self.cumulant_factors[0, :, rows].T @ self.cumulant_factors[0, :, columns]

    def compute_zscores(self, sums: np.ndarray, rows: slice, columns: slice) -> np.ndarray:
        """Return the z-scores of `sums`, under the null distributions of the tile `[rows, columns]`."""
        variances, third_cumulants, fourth_cumulants = (
            factors[:, rows].T @ factors[:, columns] for factors in self.cumulant_factors
        )
        precisions = np.divide(1, variances, out=np.zeros_like(variances), where=variances > _MIN_VARIANCE)
        inverse_stds = np.sqrt(precisions)
        return convert_to_zscores(
            sums * inverse_stds,
            skewness=third_cumulants * precisions * inverse_stds,
            kurtosis=fourth_cumulants * precisions * precisions,
        )


def _sum_batch_moments(n_strata: int, batch: list[CellBlock]) -> np.ndarray:
    values = stack_rows([block.values for block in batch])
    strata = np.concatenate([block.strata for block in batch])
    size_factors = np.concatenate([block.size_factors for block in batch])
    return compute_column_sums(values, strata, size_factors, n_groups=n_strata)


def compute_stratum_moments(
    matrix: BlockReader, columns: np.ndarray, strata: Strata, *, center: bool = True
) -> Moments:
    """Return the means and sums of squared residuals, strata x genes, from one pass over `matrix[:, columns]`.

    With `center=False`, the means are fixed at zero.
    """
    n_strata = len(strata.count_cells())
    require_memory(
        n_strata * len(columns) * _BYTES_PER_STRATUM_AND_GENE,
        f"Correlating {len(columns):,} genes within {n_strata:,} strata of cells",
        "Pass fewer genes in `mask_var`, or fewer labels in `groupby` and `batch_key`.",
    )
    sums = sum_over_batches(matrix, partial(_sum_batch_moments, n_strata), columns, strata.codes, strata.size_factors)
    if not center:
        value_sums, _, sums_of_squares = sums
        return Moments(0 * value_sums, sums_of_squares)
    cell_mask = strata.codes >= 0
    return compute_moments_from_sums(sums, strata.codes[cell_mask], strata.size_factors[cell_mask])


@kernel
def _fill_residuals(
    data: np.ndarray,
    indices: np.ndarray,
    indptr: np.ndarray,
    strata: np.ndarray,
    size_factors: np.ndarray,
    means: np.ndarray,
    weights: np.ndarray,
    residuals: np.ndarray,
) -> None:
    """Write the weighted residuals of a CSR block into the dense array `residuals`."""
    for cell in range(len(strata)):
        stratum_means = means[strata[cell]]
        stratum_weights = weights[strata[cell]]
        row = residuals[cell]
        size_factor = size_factors[cell]
        for gene in range(len(row)):
            row[gene] = -stratum_weights[gene] * size_factor * stratum_means[gene]
        for entry in range(indptr[cell], indptr[cell + 1]):
            column = np.uint32(indices[entry])
            row[column] = stratum_weights[column] * (data[entry] - size_factor * stratum_means[column])


@kernel
def _accumulate_powers(
    residuals: np.ndarray, strata: np.ndarray, third_power_sums: np.ndarray, fourth_power_sums: np.ndarray
) -> None:
    """Add the third and fourth powers of each cell's residuals to the rows of its stratum."""
    for cell in range(len(strata)):
        row = residuals[cell]
        third_powers = third_power_sums[strata[cell]]
        fourth_powers = fourth_power_sums[strata[cell]]
        for gene in range(len(row)):
            value = np.float64(row[gene])
            third_powers[gene] += value * value * value
            fourth_powers[gene] += value * value * value * value


def _compute_gram_matrix(values: np.ndarray) -> np.ndarray:
    def compute_tile(rows: slice, columns: slice) -> tuple[np.ndarray]:
        return (values[:, rows].T @ values[:, columns],)

    return build_symmetric_matrices(compute_tile, values.shape[1], n_matrices=1)[0]


@dataclass(frozen=True)
class _ResidualSums:
    """Sums over a set of cells, which can be added to those of another set."""

    products: np.ndarray  # Genes x genes.
    third_powers: np.ndarray  # Strata x genes.
    fourth_powers: np.ndarray  # Strata x genes.
    squared_products: np.ndarray | None  # Genes x genes.

    def __add__(self, other: "_ResidualSums") -> "_ResidualSums":
        squared_products = None
        if self.squared_products is not None and other.squared_products is not None:
            squared_products = self.squared_products + other.squared_products
        return _ResidualSums(
            self.products + other.products,
            self.third_powers + other.third_powers,
            self.fourth_powers + other.fourth_powers,
            squared_products,
        )


def _sum_batch_residuals(
    means: np.ndarray, weights: np.ndarray, sandwich: bool, batch: list[CellBlock]
) -> _ResidualSums:
    offsets = np.cumsum([0, *(len(block.strata) for block in batch)])
    residuals = np.empty((offsets[-1], means.shape[1]), np.float32)

    def fill_block(index: int) -> None:
        values, strata, size_factors = batch[index]
        rows = residuals[offsets[index] : offsets[index + 1]]
        _fill_residuals(values.data, values.indices, values.indptr, strata, size_factors, means, weights, rows)

    thread_map(fill_block, range(len(batch)))
    third_powers, fourth_powers = np.zeros((2, *means.shape))
    _accumulate_powers(residuals, np.concatenate([block.strata for block in batch]), third_powers, fourth_powers)
    products = _compute_gram_matrix(residuals)
    squared_products = _compute_gram_matrix(np.square(residuals, out=residuals)) if sandwich else None
    return _ResidualSums(products, third_powers, fourth_powers, squared_products)


def compute_residual_products(
    matrix: BlockReader,
    columns: np.ndarray,
    strata: Strata,
    moments: Moments,
    weights: np.ndarray,
    *,
    sandwich: bool = False,
) -> ResidualProducts:
    """Sum the products of the weighted residuals of all pairs of genes, in one pass over `matrix[:, columns]`.

    Parameters
    ----------
    matrix, columns, strata
        The arguments that were passed to `compute_stratum_moments`.
    moments
        Its result.
    weights
        Array that broadcasts to `(n_strata, n_genes)`. It should scale the residuals to about unit variance, because
        they are multiplied in float32.
    sandwich
        Whether to also sum the squared products, for a variance estimate that is valid for correlated genes.
    """
    weights = weights * (moments.sums_of_squares > 0)
    sum_batch = partial(
        _sum_batch_residuals, np.ascontiguousarray(moments.means), np.ascontiguousarray(weights), sandwich
    )
    sums = sum_over_batches(matrix, sum_batch, columns, strata.codes, strata.size_factors)
    n_cells = strata.count_cells()
    second_powers = weights**2 * moments.sums_of_squares
    # The second and third cumulants are exact. The fourth is the leading term in the number of cells.
    cumulant_factors = [
        second_powers / np.sqrt(np.maximum(n_cells - 1, 1)),
        sums.third_powers * np.sqrt(n_cells / np.maximum((n_cells - 1) * (n_cells - 2), 1)),
        (sums.fourth_powers - 3 * second_powers**2 / n_cells) / np.sqrt(n_cells),
    ]
    return ResidualProducts(
        sums=sums.products,
        cumulant_factors=np.array(cumulant_factors, np.float32),
        fourth_power_sums=sums.fourth_powers.sum(axis=0),
        squared_product_sums=sums.squared_products,
    )

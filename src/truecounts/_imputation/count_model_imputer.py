"""The imputer for the count model, and the other predictions that are made from a stored model."""

import warnings
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple

import numpy as np
from scipy import sparse, special
from sklearn.exceptions import ConvergenceWarning

from truecounts._count_model.batch_effects import estimate_batch_effects
from truecounts._count_model.model import CellEmbedding, CountModel, compute_depth_corrections
from truecounts._count_model.tables import (
    DISPERSIONS,
    tabulate_expected_count,
    tabulate_expected_rate,
    tabulate_log_zero_probability,
    tabulate_rate_quantile,
)
from truecounts._io.annotations import Covariates, Labels, check_label_count
from truecounts._io.count_matrix import CountMatrix
from truecounts._io.records import Record
from truecounts._stats import broadcast_to_data
from truecounts._utils import limit_blas_threads

from .layer_writer import CellArrays

_MAX_FLAT_OFFSET_RANGE = 1e-3  # Offsets that differ by less are equal up to rounding.


class CountModelOptions(NamedTuple):
    """The validated options of `impute_pblr(method="count_model")` and of `denoise`."""

    covariates: Covariates
    min_value: float | None  # The smallest imputed count, or `None` to denoise.
    batches: Labels | None = None  # The batches whose effects are removed.


@dataclass(frozen=True)
class CountModelImputer:
    """An imputer that evaluates a `CountModel`.

    Its cell arrays are the fields of `CellEmbedding` and, for denoising under dropout, each cell's depth correction.
    """

    stores_cell_arrays: ClassVar[bool] = True

    model: CountModel
    min_value: float | None  # The smallest imputed count, or `None` to denoise.
    zero_table: np.ndarray  # The lookup table of the estimates at zeros.

    @classmethod
    def fit(
        cls, counts: CountMatrix, groups: np.ndarray, options: CountModelOptions, rng: np.random.Generator
    ) -> tuple["CountModelImputer", CellArrays]:
        """Fit a count model to `counts`, with `groups` as each cell's integer label."""
        check_label_count(groups.max() + 1, "groupby")
        covariates = options.covariates
        if options.batches is not None:
            covariates = covariates._replace(
                categorical=np.column_stack([covariates.categorical, options.batches.codes])
            )
        model, cells = CountModel.fit(counts, groups, covariates, rng)
        if not model.converged:
            warnings.warn(
                f"The count model did not converge on {counts.source.name} (n_iter={model.n_iter}), so some estimates "
                "may be inaccurate. Check for cells or genes with extreme counts, and remove them.",
                ConvergenceWarning,
                stacklevel=4,  # This method, `run_imputation`, the public function, and its caller.
            )
        imputer = cls.from_model(model, options.min_value)
        cell_arrays = imputer.make_cell_arrays(cells, counts.depth)
        if options.batches is None:
            return imputer, cell_arrays

        def predict(block: sparse.csr_array, indices: np.ndarray) -> np.ndarray:
            return imputer.predict(block, *(values[indices] for values in cell_arrays.values()))

        batch_effects = estimate_batch_effects(model, cells, counts, predict, rng)
        return replace(imputer, model=replace(model, batch_effects=batch_effects)), cell_arrays

    @classmethod
    @limit_blas_threads()
    def from_model(cls, model: CountModel, min_value: float | None) -> "CountModelImputer":
        """Return an imputer of expected counts of at least `min_value`, or of expected rates if that is `None`."""
        if min_value is None:
            return cls(model, min_value, tabulate_expected_rate(model.dropout_parameters))
        return cls(model, min_value, tabulate_expected_count(model.dropout_parameters))

    @classmethod
    def from_record(cls, record: Record) -> tuple["CountModelImputer", CellArrays]:
        """Return the imputer that computed the layer of `record`."""
        model = CountModel.from_dict(record.values, predict_only=True)
        cell_arrays = CellEmbedding.from_dict(record.cell_arrays).to_dict()
        if "scale" in record.cell_arrays:
            cell_arrays["scale"] = record.cell_arrays["scale"]
        return cls.from_model(model, record.params.get("min_value")), cell_arrays

    def make_cell_arrays(self, cells: CellEmbedding, totals: np.ndarray) -> CellArrays:
        """Return the arguments of `predict` under their stored keys, given each cell's total count."""
        cell_arrays = cells.to_dict()
        if self.min_value is None and self.model.has_dropout:
            cell_arrays["scale"] = compute_depth_corrections(cells, totals)
        return cell_arrays

    def select_genes(self, columns: np.ndarray) -> "CountModelImputer":
        """Return an imputer for blocks that contain only these columns of the input."""
        return replace(self, model=self.model.select_genes(columns))

    def find_fillable_genes(self, *cell_arrays: np.ndarray) -> np.ndarray:
        """Return a mask that includes every gene with a nonzero estimate at a zero of these cells."""
        return self.model.find_fillable_genes(CellEmbedding(*cell_arrays[:3]), self.zero_table, self.min_value or 0.0)

    def predict(self, block: sparse.csr_array, /, *cell_arrays: np.ndarray) -> np.ndarray:
        """Return the estimated counts of a block of cells. With a `min_value`, only those at zeros are valid."""
        coordinates, dropout_indices, offset_rows, *depth_corrections = cell_arrays
        cells = CellEmbedding(coordinates, dropout_indices, offset_rows)
        counts = block if self.min_value is None else None  # Imputation keeps the nonzero counts.
        values = self.model.predict(counts, cells, self.zero_table, self.min_value or 0.0)
        if depth_corrections:
            values *= depth_corrections[0][:, None]
        return self.model.remove_batch_effects(values, cells)

    def to_dict(self) -> dict[str, Any]:
        """Return the imputer's entries of `uns[key]`."""
        return self.model.to_dict()

    def get_var_columns(self) -> dict[str, np.ndarray]:
        """Return the mask of the genes that have neither loadings nor differences between labels."""
        return {"flat": self.model.is_flat & (np.ptp(self.model.offsets, axis=0) < _MAX_FLAT_OFFSET_RANGE)}

    def describe_fit(self) -> str:
        """Return a summary for the log."""
        return f"rank {self.model.rank}, {'with' if self.model.has_dropout else 'no'} dropout"


@dataclass(frozen=True)
class RateQuantilePredictor:
    """A predictor of one quantile of each rate's posterior. Its cell arrays are the fields of `CellEmbedding`."""

    model: CountModel
    probability: float
    zero_table: np.ndarray

    @classmethod
    def from_record(
        cls, record: Record, columns: np.ndarray, probability: float
    ) -> tuple["RateQuantilePredictor", CellArrays]:
        """Return the predictor of the `probability` quantile for these columns of the input of `record`."""
        model = CountModel.from_dict(record.values, predict_only=True).select_genes(columns)
        model = model.inflate_dispersions().disable_depth_scaling()
        predictor = cls(model, probability, tabulate_rate_quantile(model.dropout_parameters, probability))
        return predictor, CellEmbedding.from_dict(record.cell_arrays).to_dict()

    def predict(self, block: sparse.csr_array, /, *cell_arrays: np.ndarray) -> np.ndarray:
        """Return the quantiles for a block of cells."""
        cells = CellEmbedding(*cell_arrays)
        values = self.model.predict(block, cells, self.zero_table)
        # At a nonzero count, the prediction is the mean of a gamma posterior, which is scaled to its quantile here.
        dispersions = DISPERSIONS[self.model.genes.lookup_indices[block.indices]]
        shapes, inverse = np.unique(block.data + 1 / dispersions, return_inverse=True)
        quantile_to_mean = special.gammaincinv(shapes, self.probability) / shapes
        rows = broadcast_to_data(block, np.arange(len(values)))
        values[rows, block.indices] *= quantile_to_mean[inverse]
        return self.model.remove_batch_effects(values, cells)


def predict_zero_fractions(record: Record, cell_indices: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """Return the expected fraction of zeros among the cells at `cell_indices`, for these columns of the input."""
    # Unlike its imputed value, a flat gene's probability of a zero is not proportional to depth.
    model = CountModel.from_dict(record.values, predict_only=True).select_genes(columns).disable_depth_scaling()
    cells = CellEmbedding(*(values[cell_indices] for values in CellEmbedding.from_dict(record.cell_arrays)))
    zero_probabilities = np.exp(tabulate_log_zero_probability(model.dropout_parameters))
    return model.predict(None, cells, zero_probabilities).mean(axis=0)

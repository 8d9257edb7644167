"""The linear model of the reference samples: conditions, sample-level covariates and batches."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import pandas as pd

from truecounts._io.archive import register_kind
from truecounts._stats import make_indicator_matrix

from .reference_data import SampleTable

# In samples. It resolves columns that are collinear in one group's samples, and hardly biases any other.
_RIDGE_PENALTY = 0.01


@register_kind("SampleCovariate", keys=["name", "values", "basis", "effects"])
@dataclass(frozen=True)
class SampleCovariate:
    """A term `basis @ effects` in the log means, from a covariate that is constant within each sample."""

    name: str
    values: list[float] | list[str]  # For each reference sample.
    basis: np.ndarray  # Reference samples x columns, centered.
    effects: np.ndarray  # Groups x columns x genes.

    def compute_log_fold_changes(self) -> np.ndarray:
        """Return the term's range over the reference samples, with shape `(n_groups, n_genes)`."""
        return np.array([np.ptp(np.einsum("sc,cg->sg", self.basis, effects), axis=0) for effects in self.effects])


def build_covariate_basis(values: np.ndarray) -> np.ndarray:
    """Return samples x columns of centered values: a standardized number, or indicators of all labels but the first."""
    if values.dtype.kind == "f":
        return ((values - values.mean()) / (values.std() or 1))[:, None]
    indicators = make_indicator_matrix(pd.factorize(values)[0]).toarray()[:, 1:].astype(float)
    return indicators - indicators.mean(axis=0)


class Projection(NamedTuple):
    """Weighted least squares on the conditions and on further columns, as linear maps of the samples' values.

    The weights are the same for all genes, so one matrix product fits all of them.
    """

    condition_map: np.ndarray  # Conditions x samples: the weighted means, which ignore the columns.
    coefficient_map: np.ndarray  # Coefficients x samples: one for each condition, and then one for each column.
    column_hat_matrix: np.ndarray  # Samples x samples: the fit that the columns add to that of the conditions alone.
    variance_fractions: np.ndarray  # For each sample, the fraction of its residual variance that the columns leave.

    @classmethod
    def fit(cls, condition_codes: np.ndarray, columns: np.ndarray, weights: np.ndarray) -> Self:
        """Return the projection for samples x `columns`, and the samples' non-negative `weights`."""
        indicators = make_indicator_matrix(condition_codes).toarray().astype(float)
        design = np.hstack([indicators, columns])
        penalties = np.repeat([1e-12, _RIDGE_PENALTY], [indicators.shape[1], columns.shape[1]])
        weighted_design = design.T * weights
        coefficient_map = np.linalg.solve(weighted_design @ design + np.diag(penalties), weighted_design)
        condition_map = indicators.T * weights / (weights @ indicators + 1e-12)[:, None]
        condition_hat_matrix = indicators @ condition_map
        column_hat_matrix = design @ coefficient_map - condition_hat_matrix
        variance_fractions = 1 - np.diag(column_hat_matrix) / np.maximum(1 - np.diag(condition_hat_matrix), 1e-6)
        return cls(condition_map, coefficient_map, column_hat_matrix, variance_fractions.clip(1e-6, 1))

    def remove_columns(self, values: np.ndarray) -> np.ndarray:
        """Subtract the fit of the columns from samples x genes, and restore the variance that fitting removes."""
        return (values - self.column_hat_matrix @ values) / np.sqrt(self.variance_fractions)[:, None]


def stack_columns(covariate_bases: Sequence[np.ndarray], batch_sizes: np.ndarray) -> np.ndarray:
    """Return samples x columns: the covariates, and then each sample's fractions in two or more batches."""
    batch_fractions = batch_sizes / np.maximum(batch_sizes.sum(axis=1, keepdims=True), 1e-9)
    return np.hstack([*covariate_bases, batch_fractions if batch_sizes.shape[1] > 1 else batch_fractions[:, :0]])


def check_confounding(samples: SampleTable, covariate_bases: Mapping[str, np.ndarray]) -> None:
    """Raise ValueError if the effects of the conditions, the batches and the covariates cannot be separated."""
    sample_codes, batch_codes = np.nonzero(samples.batch_sizes)
    design = make_indicator_matrix(np.column_stack([samples.condition_codes[sample_codes], batch_codes])).toarray()
    expected_rank = design.shape[1] - 1  # Both sets of indicators sum to 1.
    if np.linalg.matrix_rank(design) < expected_rank:
        raise ValueError(
            f"`batch_key` is confounded with `condition_key`: no batches connect all of {samples.condition_names}, so "
            "their effects cannot be separated. Omit `batch_key`, or pass the batches as `sample_key`."
        )
    for name, basis in covariate_bases.items():
        design = np.hstack([design, basis[sample_codes]])
        expected_rank += max(basis.shape[1], 1)
        if np.linalg.matrix_rank(design) < expected_rank:
            raise ValueError(
                f"`covariates`: obs[{name!r}] is constant, or confounded with `condition_key`, `batch_key` or an "
                "earlier covariate, so its effect cannot be estimated. Omit it."
            )

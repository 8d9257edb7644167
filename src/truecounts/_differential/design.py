"""The samples of a study, and the design matrix that compares two of their conditions.

A sample is one donor (a value of `sample_key`) under one condition.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import pandas as pd
from anndata import AnnData

from truecounts._io import ColumnKeys, Labels, read_column, read_labels, to_name_list
from truecounts._stats.glm import DesignMatrix

_MIN_REPLICATES = 2
_MAX_VALUES_PER_DONOR = 50  # A numeric column with more values in one donor describes cells, not samples.
_COLLINEARITY_TOLERANCE = 1e-5  # The root mean square of a standardized column's residuals.


class UntestableError(ValueError):
    """The samples do not allow a comparison. The message is a clause that gives the cause."""


class Comparison(NamedTuple):
    """The samples and the model of one test."""

    samples: np.ndarray  # Indices into the study's samples.
    arm_samples: np.ndarray  # Those of `samples` that belong to the compared conditions.
    donors: np.ndarray  # Consecutive codes, one for each of `samples`.
    design: DesignMatrix
    unit: float  # The change in the condition that corresponds to 1 in the tested column.
    is_paired: bool


@dataclass(frozen=True)
class Study:
    """The annotations of the samples. Every array has one element for each sample."""

    donors: Labels
    conditions: np.ndarray  # Indices into `levels`, or the values of a numeric condition.
    levels: list[str]  # The reference comes first. It is empty for a numeric condition.
    condition_key: str = "condition"
    covariates: Mapping[str, np.ndarray] = field(default_factory=dict)  # Integer codes, or floats if numeric.

    @property
    def tested_names(self) -> list[str]:
        """The name of each comparison: a level other than the reference, or the numeric column."""
        return self.levels[1:] or [self.condition_key]

    def make_comparison(self, index: int, is_available: np.ndarray) -> Comparison:
        """Return the comparison `tested_names[index]` among the samples in the mask, or raise `UntestableError`.

        It is paired if at least half of the compared samples are from donors who have several of them. Otherwise the
        samples are treated as independent, which is conservative for a donor who is in both arms.
        """
        donors = self.donors.codes
        is_compared = is_available & np.isin(self.conditions, [0, index + 1]) if self.levels else is_available
        self._check_replicates(index, is_compared)
        is_repeated = is_compared & (np.bincount(donors, is_compared)[donors] > 1)
        is_paired = len(set(donors[is_repeated])) >= _MIN_REPLICATES and 2 * is_repeated.sum() >= is_compared.sum()
        # Samples of other conditions inform the dispersions and the covariates, if they fit the type of the design.
        has_several_samples = np.bincount(donors, is_available)[donors] > 1
        is_used = has_several_samples if is_paired else is_compared | ~has_several_samples
        samples = np.flatnonzero(is_available & is_used)

        conditions = self.conditions[samples]
        factors = [values[samples] for values in self.covariates.values()]
        if self.levels:
            tested = (conditions == index + 1).astype(float)
            factors.append(np.where(tested, 0, conditions))
            unit = 1.0
        else:
            unit = float(conditions.std())
            tested = (conditions - conditions.mean()) / unit
        pairing = [donors[samples]] if is_paired else []
        nuisance = _make_nuisance_design(len(samples), pairing + factors)
        if not _is_independent(tested, nuisance):
            raise UntestableError(self._describe_confounding(samples, tested, pairing))
        design = DesignMatrix(nuisance.blocks, np.column_stack([nuisance.columns, tested]))
        if design.degrees_of_freedom < 1:
            raise UntestableError(
                f"{len(samples)} samples leave no replicate after fitting {self.condition_key!r} and the covariates "
                f"{list(self.covariates)}"
            )
        donor_codes = np.unique(donors[samples], return_inverse=True)[1]
        return Comparison(samples, samples[is_compared[samples]], donor_codes, design, unit, is_paired)

    def _check_replicates(self, index: int, is_compared: np.ndarray) -> None:
        conditions = self.conditions[is_compared]
        if self.levels:
            for code in (0, index + 1):
                n_samples = np.sum(conditions == code)
                if n_samples < _MIN_REPLICATES:
                    raise UntestableError(
                        f"{self.levels[code]!r} has {n_samples} sample(s), and needs {_MIN_REPLICATES} replicates"
                    )
            return
        n_varying = len(conditions) - np.unique(conditions, return_counts=True)[1].max(initial=0)
        n_donors = len(set(self.donors.codes[is_compared]))
        if min(n_varying, n_donors) < _MIN_REPLICATES:
            raise UntestableError(
                f"{n_varying} sample(s) of {n_donors} donor(s) differ from the most frequent value of "
                f"{self.condition_key!r}, and a slope needs {_MIN_REPLICATES} replicates"
            )

    def _describe_confounding(self, samples: np.ndarray, tested: np.ndarray, pairing: list[np.ndarray]) -> str:
        """Name the covariates that each determine the condition, or else all of them."""
        keys = [
            key
            for key, values in self.covariates.items()
            if not _is_independent(tested, _make_nuisance_design(len(samples), [*pairing, values[samples]]))
        ]
        return f"{self.condition_key!r} is confounded with the covariates {keys or list(self.covariates)}"


def _is_independent(column: np.ndarray, design: DesignMatrix) -> bool:
    return bool(np.sqrt(np.mean(design.compute_residuals(column[:, None]) ** 2)) > _COLLINEARITY_TOLERANCE)


def _make_nuisance_design(n_samples: int, variables: list[np.ndarray]) -> DesignMatrix:
    """Return a design of full rank that spans `variables`. The factor with the most levels provides the blocks."""
    factors = [np.unique(values, return_inverse=True)[1] for values in variables if values.dtype.kind != "f"]
    blocks, *factors = sorted([*factors, np.zeros(n_samples, int)], key=np.max, reverse=True)
    columns = [(codes == code).astype(float) for codes in factors for code in range(1, codes.max() + 1)]
    columns += [
        (values - values.mean()) / values.std() for values in variables if values.dtype.kind == "f" and np.ptp(values)
    ]
    design = DesignMatrix(blocks, np.empty((n_samples, 0)))
    for column in columns:
        if _is_independent(column, design):
            design = DesignMatrix(blocks, np.column_stack([design.columns, column]))
    return design


def _read_numbers(adata: AnnData, key: str, parameter: str) -> np.ndarray | None:
    """Return `obs[key]` as floats, or None if it contains labels or booleans."""
    column = read_column(adata, "obs", key, parameter)
    if not pd.api.types.is_numeric_dtype(column) or pd.api.types.is_bool_dtype(column):
        return None
    values = column.to_numpy(float)
    if not np.isfinite(values).all():
        raise ValueError(f"`{parameter}`: obs[{key!r}] has infinite values. Replace them, or drop those cells.")
    return values


def _read_conditions(adata: AnnData, condition_key: str, reference: object) -> tuple[np.ndarray, list[str]]:
    """Return each cell's condition, and the levels, as in `Study`."""
    numbers = _read_numbers(adata, condition_key, "condition_key")
    if numbers is not None and reference is None:
        return numbers, []
    codes, names = read_labels(adata, condition_key, "condition_key")
    if len(names) < 2:
        raise ValueError(f"`condition_key`: obs[{condition_key!r}] has only {names}, so there is nothing to compare.")
    reference_code = 0
    if numbers is not None and not isinstance(reference, str) and (numbers == reference).any():
        reference_code = codes[numbers == reference][0]
    elif reference is not None:
        if str(reference) not in names:
            raise ValueError(f"`reference`={reference!r} is not in obs[{condition_key!r}]. Pass one of {names}.")
        reference_code = names.index(str(reference))
    order = np.argsort(np.arange(len(names)) != reference_code, kind="stable")
    return np.argsort(order)[codes], [names[code] for code in order]


def read_study(
    adata: AnnData, condition_key: str, sample_key: ColumnKeys, covariates: ColumnKeys | None, reference: object
) -> tuple[Study, np.ndarray]:
    """Validate the design, and return the study and each cell's sample. The parameters are the public ones."""
    conditions, levels = _read_conditions(adata, condition_key, reference)
    donors = read_labels(adata, sample_key, "sample_key")
    values, value_codes = np.unique(conditions, return_inverse=True)
    _, first_cells, cell_samples = np.unique(
        donors.codes * len(values) + value_codes, return_index=True, return_inverse=True
    )
    sample_donors = donors.codes[first_cells]
    max_values = np.bincount(sample_donors).max(initial=0)
    if not levels and max_values > _MAX_VALUES_PER_DONOR:
        raise ValueError(
            f"`condition_key`: obs[{condition_key!r}] has up to {max_values:,} values within one value of "
            f"{sample_key!r}, so it describes cells and not samples. Bin it, or pass its mean in each sample."
        )

    sample_covariates = {}
    for key in to_name_list(covariates):
        numbers = _read_numbers(adata, key, "covariates")
        cell_values = read_labels(adata, key, "covariates").codes if numbers is None else numbers
        sample_covariates[key] = cell_values[first_cells]
        differing_cells = np.flatnonzero(cell_values != sample_covariates[key][cell_samples])
        if len(differing_cells):
            donor = donors.names[donors.codes[differing_cells[0]]]
            raise ValueError(
                f"`covariates`: obs[{key!r}] varies within the sample {donor!r} of {sample_key!r}. A covariate needs "
                "one value for each sample: pass its mean, or leave it out."
            )

    study = Study(
        Labels(sample_donors, donors.names), conditions[first_cells], levels, condition_key, sample_covariates
    )
    _check_study(study, sample_key)
    return study, cell_samples


def _check_study(study: Study, sample_key: ColumnKeys) -> None:
    """Raise `ValueError` if no comparison is possible even with all samples."""
    errors = []
    for index in range(len(study.tested_names)):
        try:
            study.make_comparison(index, np.ones(len(study.conditions), bool))
        except UntestableError as error:
            errors.append(error)
    if len(errors) == len(study.tested_names):
        advice = "`sample_key` must name the biological replicates, of which each condition needs several"
        if study.covariates:
            advice += ", and `covariates` must leave replicates that differ in the condition alone"
        raise ValueError(
            f"Cannot compare `condition_key`={study.condition_key!r} with `sample_key`={sample_key!r}: {errors[0]}. "
            f"{advice}."
        )

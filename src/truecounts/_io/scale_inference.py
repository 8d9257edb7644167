"""Infer from a sample of cells which transform was applied to the counts.

`infer_scale` inverts each candidate transform, and accepts the one under which the cells have integer counts (see
`scale_factors`). If there is none, it treats the values as fractional counts or as continuous, unless their
distribution shows that this would be wrong (see `scale_diagnostics`).

The message of each `ValueError` is a clause about the matrix, which `read_counts` completes with the matrix's name.
"""

from functools import partial
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse

from truecounts._stats import broadcast_to_data, count_detections, replace_data, sum_rows

from .scale_diagnostics import diagnose_irreversible_transform, is_corrected_counts
from .scale_factors import (
    EXACT_FIT_ERROR,
    MAX_LOG_VALUE,
    ScaleFactorEstimator,
    compute_quantization_errors,
    estimate_integer_factors,
    estimate_rare_gene_factors,
    make_constant_factors,
)
from .scales import Scale

_CANDIDATE_SCALES = ("linear", "log1p", "log2p1", "log10p1", "arcsinh", "sqrt")
_TOTAL_RTOL = 1e-3  # Totals that agree to this tolerance were normalized to one target.
_MIN_CELLS_WITH_EQUAL_TOTALS = 3

# The fractions of cells with integer counts at which a candidate fits fully, and at which it fits partially.
_FULL_FIT_FRACTION = 0.95
_PARTIAL_FIT_FRACTION = 0.3
_MIN_EXACT_CELLS = 2  # A single cell that fits exactly is not evidence of a scale.
# A cell that detects this many genes is informative: some of its counts are small enough to reveal its scale factor.
_MIN_INFORMATIVE_GENES = 100

_MAX_RARE_DETECTION_RATE = 0.2  # A gene that is detected this rarely usually has a count of 1.
_FALLBACK_QUANTILE = 0.05  # Without rare genes, this quantile of all nonzero values represents one count.
# The rare genes give per-cell scale factors if they have enough values, and most of those are close to the factor.
_MIN_RARE_VALUES_PER_CELL = 10
_MAX_SINGLETON_LOG_RATIO = 0.3
_MIN_RARE_SINGLETON_FRACTION = 0.6


class InferredScale(NamedTuple):
    """A scale, and the function that estimates the scale factors of a block of cells on it."""

    scale: Scale
    estimate_factors: ScaleFactorEstimator


class _CandidateFit(NamedTuple):
    """A summary of how well one candidate scale yields integer counts in the sample."""

    name: str
    fit_fraction: float
    failed_cells: np.ndarray  # The rows of the sample for which no scale factor yields integers.
    n_exact_cells: int
    n_exact_informative_cells: int
    has_informative_failure: bool
    has_cells_on_other_scale: bool  # Whether a cell that does not fit this candidate fits another exactly.

    @property
    def fits_all_cells(self) -> bool:
        """Whether nearly all cells fit, and none of the others is evidence against the candidate."""
        has_counterexample = self.has_cells_on_other_scale or self.has_informative_failure
        return self.fit_fraction >= _FULL_FIT_FRACTION and not has_counterexample

    @property
    def fits_some_cells(self) -> bool:
        """Whether too many cells fit for a coincidence."""
        return self.fit_fraction >= _PARTIAL_FIT_FRACTION


def _has_equal_expm1_totals(sample: sparse.csr_array) -> bool:
    """Return whether the cells were normalized to one total and then transformed by `log1p`."""
    totals = sum_rows(replace_data(sample, np.expm1(sample.data)))
    totals = totals[totals > 0]
    return bool(np.ptp(totals) < _TOTAL_RTOL * totals.max() and len(totals) >= _MIN_CELLS_WITH_EQUAL_TOTALS)


def _test_candidates(sample: sparse.csr_array, names: list[str]) -> pd.DataFrame:
    """Return the quantization errors, with a row for each testable cell and a column for each candidate."""
    errors = pd.DataFrame({name: compute_quantization_errors(sample, Scale(name)) for name in names})
    errors = errors.dropna(how="all")
    if "sqrt" in errors and "linear" in errors:  # The squares of integers are integers too.
        errors.loc[np.isfinite(errors["linear"]), "sqrt"] = np.inf
    return errors


def _compute_fit_fractions(errors: pd.DataFrame) -> pd.Series:
    """Return for each candidate the fraction of its tested cells that fit, counting at least half of all as tested."""
    n_tested = errors.notna().sum().clip(lower=len(errors) / 2)
    return (np.isfinite(errors).sum() / n_tested).fillna(0)


def _select_candidate(errors: pd.DataFrame) -> str:
    """Return the candidate that fits most cells.

    Several may fit fully, since `log1p` is almost linear for small values. The smallest mean error then decides.
    """
    fit_fractions = _compute_fit_fractions(errors)
    finalists = fit_fractions.index[fit_fractions >= min(fit_fractions.max(), _FULL_FIT_FRACTION)]
    mean_errors = errors[np.isfinite(errors)].mean()
    return mean_errors[finalists].fillna(np.inf).idxmin()


def _summarize_fit(sample: sparse.csr_array, errors: pd.DataFrame, name: str) -> _CandidateFit:
    is_informative = np.diff(sample.indptr)[errors.index] >= _MIN_INFORMATIVE_GENES
    is_exact = errors < EXACT_FIT_ERROR
    has_failed = np.isinf(errors[name])
    # An informative cell that has no testable value under this candidate also counts against it.
    contradicts_candidate = has_failed | (errors[name].isna() & is_informative)
    return _CandidateFit(
        name=name,
        fit_fraction=_compute_fit_fractions(errors)[name],
        failed_cells=errors.index[has_failed].to_numpy(),
        n_exact_cells=is_exact[name].sum(),
        n_exact_informative_cells=(is_exact[name] & is_informative).sum(),
        has_informative_failure=(has_failed & is_informative).any(),
        has_cells_on_other_scale=(contradicts_candidate & is_exact.any(axis=1)).any(),
    )


def _make_mixed_scales_error(fit: _CandidateFit) -> ValueError:
    return ValueError(
        f"it contains cells on different scales. Some are counts with `input_scale={fit.name!r}` and others are not, "
        "as after concatenating objects that were processed differently."
    )


def _fit_integer_counts(sample: sparse.csr_array, names: list[str], *, may_be_log: bool) -> _CandidateFit:
    """Return the fit of the best of the candidates `names`, which is not logarithmic unless `may_be_log`."""
    errors = _test_candidates(sample, names)
    fit = _summarize_fit(sample, errors, _select_candidate(errors))
    if may_be_log or not Scale(fit.name).is_logarithmic:
        return fit
    # If some cells are logarithms, the values that are too large for that belong to cells on another scale.
    if fit.fits_some_cells and fit.n_exact_cells >= _MIN_EXACT_CELLS:
        raise _make_mixed_scales_error(fit)
    return _summarize_fit(sample, errors, "linear")


def _fit_non_integer_scale(sample: sparse.csr_array, name: str, *, may_be_counts: bool) -> InferredScale:
    """Return the scale with the transform `name` for values that have no integer counts.

    In fractional counts, the rarely detected genes are still concentrated at one count, which gives each cell's scale
    factor. Continuous values get one factor for all cells. With `may_be_counts`, the values may be unnormalized.
    """
    values = Scale(name).inverse_transform(sample.data)
    is_rare_gene = count_detections(sample) <= _MAX_RARE_DETECTION_RATE * sample.shape[0]
    is_rare_value = is_rare_gene[sample.indices]
    if not is_rare_value.any():
        scale_factor = float(np.quantile(values, _FALLBACK_QUANTILE))
        return InferredScale(Scale(name, "continuous"), partial(make_constant_factors, scale_factor))

    rare_values = values[is_rare_value]
    n_detected = broadcast_to_data(sample, np.diff(sample.indptr))[is_rare_value]
    if may_be_counts and is_corrected_counts(rare_values, n_detected):
        return InferredScale(Scale("counts", "fractional"), partial(make_constant_factors, 1.0))

    fractional_scale = Scale(name, "fractional")
    estimate_factors = partial(estimate_rare_gene_factors, fractional_scale, is_rare_gene)
    rare_counts = rare_values / broadcast_to_data(sample, estimate_factors(sample).scale_factors)[is_rare_value]
    is_singleton = np.abs(np.log(rare_counts)) < _MAX_SINGLETON_LOG_RATIO
    has_enough_values = len(rare_values) >= _MIN_RARE_VALUES_PER_CELL * sample.shape[0]
    if has_enough_values and is_singleton.mean() > _MIN_RARE_SINGLETON_FRACTION:
        return InferredScale(fractional_scale, estimate_factors)

    scale_factor = float(np.quantile(rare_values, 0.5))
    return InferredScale(Scale(name, "continuous"), partial(make_constant_factors, scale_factor))


def _choose_non_integer_transform(fit: _CandidateFit, log_hint: str | None) -> str:
    if log_hint:
        return log_hint
    return fit.name if fit.fits_some_cells and fit.name != "sqrt" else "linear"


def _has_mixed_scales(fit: _CandidateFit, *, is_corrected: bool) -> bool:
    """Return whether some cells are counts on the scale of `fit`, and others are evidently not."""
    has_exact_cells = fit.n_exact_informative_cells >= _MIN_EXACT_CELLS
    if fit.has_cells_on_other_scale:
        return has_exact_cells or fit.fits_some_cells
    return has_exact_cells and fit.has_informative_failure and not is_corrected


def _check_non_integer_scale(failed_sample: sparse.csr_array, fit: _CandidateFit, *, is_fractional: bool) -> None:
    """Raise `ValueError` if the values are neither fractional counts nor continuous expression.

    Parameters
    ----------
    failed_sample
        The cells that have no integer counts.
    fit
        The best attempt to recover integer counts.
    is_fractional
        Whether `failed_sample` resembles fractional counts under the transform of `fit`.
    """
    diagnosis = diagnose_irreversible_transform(failed_sample)
    # A correction may leave some cells unchanged, which explains a partial fit.
    is_corrected = is_fractional and diagnosis is None
    if _has_mixed_scales(fit, is_corrected=is_corrected):
        raise _make_mixed_scales_error(fit)
    if fit.fits_some_cells and not is_corrected:
        raise ValueError(
            f"it resembles normalized counts, but integer counts can be recovered in only {fit.fit_fraction:.0%} of "
            "the sampled cells, as happens with few genes or after rounding. To treat the values as continuous, set "
            "`input_scale`."
        )
    if diagnosis is not None:
        raise ValueError(diagnosis)


def infer_scale(sample: sparse.csr_array, max_value: float, input_scale: str, log_hint: str | None) -> InferredScale:
    """Infer the scale of a matrix that does not contain raw counts.

    Parameters
    ----------
    sample
        The stored values of a sample of cells, of shape `(n_sampled, n_genes)`.
    max_value
        The maximum of the full matrix.
    input_scale
        The user's choice of transform, or "auto".
    log_hint
        The log scale that `uns["log1p"]` names, if any. That entry may be stale, so the values take precedence.
    """
    is_auto = input_scale == "auto"
    may_be_log = max_value <= MAX_LOG_VALUE
    if not may_be_log:
        if Scale(input_scale).is_logarithmic:
            raise ValueError(
                f"its maximum of {max_value:g} is too large for `input_scale={input_scale!r}`. "
                "Set `input_scale` to 'auto' or 'linear'."
            )
        log_hint = None
    elif not log_hint and _has_equal_expm1_totals(sample):
        log_hint = "log1p"

    # First try to recover integer counts. The hint is listed first, so that it wins ties.
    candidates = [log_hint or "linear", *_CANDIDATE_SCALES] if is_auto else [input_scale]
    fit = _fit_integer_counts(sample, candidates, may_be_log=may_be_log)
    if fit.fits_all_cells:
        scale = Scale(fit.name)
        return InferredScale(scale, partial(estimate_integer_factors, scale))

    # Otherwise treat the values as fractional counts or as continuous.
    failed_sample = sample[fit.failed_cells] if len(fit.failed_cells) else sample
    if not is_auto:
        return _fit_non_integer_scale(failed_sample, input_scale, may_be_counts=False)
    name = _choose_non_integer_transform(fit, log_hint)
    inferred = _fit_non_integer_scale(failed_sample, name, may_be_counts=name == "linear")

    # The user did not request that, so reject it if the values contradict it or leave the transform ambiguous.
    is_fractional = inferred.scale.content == "fractional" and name == fit.name
    _check_non_integer_scale(failed_sample, fit, is_fractional=is_fractional)
    is_transform_known = bool(log_hint) or fit.fits_some_cells or not inferred.scale.is_normalized
    if may_be_log and not is_transform_known:
        raise ValueError(
            f"no supported inverse transform yields integer counts, and its maximum of {max_value:.3g} is consistent "
            "with logarithms of unknown base. Set `input_scale` to 'log1p', 'log2p1' or, if the values are not "
            "logarithms, 'linear'."
        )
    return inferred

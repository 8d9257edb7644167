"""Joint estimation of ESCO's biological coefficient of variation (BCV) and dropout, since both explain zeros.

For any dropout parameters, a gene's observed mean determines its true mean. The parameters are chosen by least squares
so that the predicted variances and detection rates match the observed ones at every level of expression.
"""

import warnings
from typing import NamedTuple

import numpy as np
from scipy import optimize, sparse, special

from truecounts._simulation.baseline import make_quantile_levels
from truecounts._simulation.dropout import Dropout, compute_retention_probability
from truecounts._stats import compute_gene_moments
from truecounts._stats.negative_binomial import compute_detection_probability

_N_SIZE_FACTOR_POINTS = 7
_N_DISPERSION_POINTS = 7
_N_MEAN_POINTS = 120
_N_EXPRESSION_BINS = 15

# A gene's variance in a group is used only if it has this total count, and the group has this many cells.
_MIN_GENE_TOTAL = 30
_MIN_GROUP_CELLS = 10
_DETECTION_WEIGHT = 30.0  # The weight of the overall detection rate relative to one bin, which makes it a constraint.

# Dropout is retained only if it halves the cost, and removes a non-negligible fraction of the counts.
_MAX_DROPOUT_COST_RATIO = 0.5
_MIN_DROPPED_FRACTION = 0.01

_MIN_BIOLOGICAL_VARIANCE_RATIO = 0.5  # Relative to the technical variance, for a gene's dispersion to be measurable.
_MIN_OVERDISPERSED_GENES = 10
_MIN_BCV_DF = 3.0  # With fewer degrees of freedom, the dispersions have no mean.
_MAX_BCV_DF = 1000.0  # Larger values are indistinguishable.

# The parameter vector is the common BCV and its trend, optionally followed by the dropout's mid and shape.
_INITIAL_PARAMETERS = np.array([0.3, 0.5, 0.5, -1.5])
_LOWER_BOUNDS = np.array([0, 0, -20, -6])
_UPPER_BOUNDS = np.array([10, 100, 30, -0.05])
_TOLERANCE = 1e-4
_MAX_EVALUATIONS = 40


class BCVFit(NamedTuple):
    """The result of `fit_bcv_and_dropout`."""

    common: float
    trend: float
    degrees_of_freedom: float
    dropout: Dropout | None
    true_means: np.ndarray  # Groups x genes, before dropout and at the median depth.
    library_noise: np.ndarray  # For each group, the relative variance that sampling adds to a cell's total count.


class _PredictedMoments(NamedTuple):
    """The moments that a parameter vector implies. Each has shape groups x genes."""

    true_means: np.ndarray
    detection_rates: np.ndarray
    variances: np.ndarray
    biological_variances: np.ndarray  # The part of `variances` that is due to the BCV.


def _compute_moments(counts: sparse.csr_array, size_factors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each gene's mean at size factor 1, and its unbiased variance about mean x size factor."""
    n_cells = len(size_factors)
    means, variances = compute_gene_moments(counts, size_factors)
    return means, variances * n_cells / max(n_cells - 1, 1)


class _MomentMatcher:
    """The least-squares problem of matching predicted to observed moments."""

    def __init__(self, counts: list[sparse.csr_array], size_factors: list[np.ndarray], proportions: np.ndarray) -> None:
        moments = [_compute_moments(block, factors) for block, factors in zip(counts, size_factors, strict=True)]
        self.means, self.variances = np.stack(moments, axis=1)
        self._detection_rates = np.array([block.count_nonzero(axis=0) / block.shape[0] for block in counts])
        self._proportions = proportions
        self._log_means = np.log(np.maximum(self.means, 1e-9))
        max_log_mean = self._log_means.max()
        self._log_mean_grid = np.linspace(min(max_log_mean, 0) - 12, max_log_mean + 8, _N_MEAN_POINTS)

        # Each group's size factors are represented by a few quantiles, rescaled to have the exact mean.
        self._mean_size_factors = np.array([factors.mean() for factors in size_factors])
        self.mean_square_size_factors = np.array([(factors**2).mean() for factors in size_factors])
        levels = make_quantile_levels(_N_SIZE_FACTOR_POINTS)
        self._size_factor_points = np.array([np.quantile(factors, levels) for factors in size_factors])
        self._size_factor_points *= (self._mean_size_factors / self._size_factor_points.mean(axis=1))[:, None]

        exposures = np.array([factors.sum() if len(factors) >= _MIN_GROUP_CELLS else 0 for factors in size_factors])
        self.is_used = (self.means * exposures[:, None] >= _MIN_GENE_TOTAL) & (self.variances > 0)
        used_log_means = self._log_means[self.is_used]
        inner_edges = np.histogram_bin_edges(used_log_means, _N_EXPRESSION_BINS)[1:-1]
        _, self._bins = np.unique(np.digitize(used_log_means, inner_edges), return_inverse=True)

    def predict_moments(self, parameters: np.ndarray, degrees_of_freedom: float) -> _PredictedMoments:
        """Tabulate the moments on a grid of true means, and interpolate them at each gene's observed mean."""
        bcv_common, bcv_trend, *dropout_parameters = parameters
        grid = self._log_mean_grid
        if dropout_parameters:
            mid, shape = dropout_parameters
            retention = compute_retention_probability(grid, mid, shape, corrected=True)
        else:
            retention = np.ones(len(grid))
        true_means = np.exp(grid)
        observed_log_means = np.log(retention) + grid
        chi_squares = special.chdtri(degrees_of_freedom, make_quantile_levels(_N_DISPERSION_POINTS))
        dispersion_factors = degrees_of_freedom / chi_squares

        group_moments = []
        for group, size_factors in enumerate(self._size_factor_points):
            mean_square = self.mean_square_size_factors[group]
            means = np.outer(true_means, size_factors)[:, :, None]  # Grid x size factors x dispersion factors.
            dispersions = (bcv_common + bcv_trend / np.sqrt(means)) ** 2 * dispersion_factors
            detection_rates = retention * compute_detection_probability(means, dispersions).mean(axis=(1, 2))
            poisson_variances = retention * true_means * self._mean_size_factors[group]
            dropout_variances = retention * (1 - retention) * true_means**2 * mean_square
            biological_variances = retention * (dispersions * means**2).mean(axis=(1, 2))
            biological_variances = biological_variances * mean_square / (size_factors**2).mean()
            variances = poisson_variances + dropout_variances + biological_variances
            group_moments.append(
                [
                    np.exp(np.interp(self._log_means[group], observed_log_means, np.log(table + 1e-300)))
                    for table in (true_means, detection_rates, variances, biological_variances)
                ]
            )
        return _PredictedMoments(*(np.stack(group_moments, axis=1) * (self.means > 0)))

    def compute_residuals(self, parameters: np.ndarray, degrees_of_freedom: float) -> np.ndarray:
        """Return weighted log ratios of observed to predicted moments, by expression bin and for all detections."""
        predicted = self.predict_moments(parameters, degrees_of_freedom)
        bin_sizes = np.bincount(self._bins)
        bin_weights = np.sqrt(bin_sizes / (bin_sizes + 20))

        def compute_bin_residuals(observed: np.ndarray, expected: np.ndarray) -> np.ndarray:
            ratios = observed[self.is_used] / expected[self.is_used]
            return np.log(np.bincount(self._bins, ratios) / bin_sizes) * bin_weights

        observed_detections = (self._proportions @ self._detection_rates).sum()
        predicted_detections = (self._proportions @ predicted.detection_rates).sum()
        return np.concatenate(
            [
                compute_bin_residuals(self._detection_rates, predicted.detection_rates),
                compute_bin_residuals(self.variances, predicted.variances),
                [_DETECTION_WEIGHT * np.log(observed_detections / predicted_detections)],
            ]
        )

    def solve(self, initial_parameters: np.ndarray, degrees_of_freedom: float) -> optimize.OptimizeResult:
        """Minimize the residuals. The model includes dropout if `initial_parameters` has four entries."""
        n_parameters = len(initial_parameters)
        return optimize.least_squares(
            self.compute_residuals,
            initial_parameters,
            bounds=(_LOWER_BOUNDS[:n_parameters], _UPPER_BOUNDS[:n_parameters]),
            args=(degrees_of_freedom,),
            ftol=_TOLERANCE,
            xtol=_TOLERANCE,
            max_nfev=_MAX_EVALUATIONS,
        )


def fit_bcv_and_dropout(
    counts: list[sparse.csr_array], size_factors: list[np.ndarray], proportions: np.ndarray
) -> BCVFit:
    """Fit the BCV with and without dropout, and return the fit with dropout only if it is clearly better.

    Parameters
    ----------
    counts
        For each group, a matrix of shape `(n_cells, n_genes)`.
    size_factors
        For each group, its cells' depths divided by the overall median depth.
    proportions
        Array of shape `(n_groups,)`: the weight of each group.
    """
    matcher = _MomentMatcher(counts, size_factors, proportions)
    half_variances = _compute_split_half_variances(counts, size_factors, matcher.means)
    null_result, null_df = _fit_model(matcher, _INITIAL_PARAMETERS[:2], half_variances)
    dropout_result, dropout_df = _fit_model(matcher, _INITIAL_PARAMETERS, half_variances)

    true_means = matcher.predict_moments(dropout_result.x, _MAX_BCV_DF).true_means
    dropped_fraction = 1 - (proportions @ matcher.means).sum() / (proportions @ true_means).sum()
    has_dropout = (
        matcher.is_used.any()
        and dropout_result.cost < _MAX_DROPOUT_COST_RATIO * null_result.cost
        and dropped_fraction > _MIN_DROPPED_FRACTION
    )
    result = dropout_result if has_dropout else null_result
    degrees_of_freedom = dropout_df if has_dropout else null_df
    if not result.success:
        # Imported here because simulation does not otherwise load scikit-learn.
        from sklearn.exceptions import ConvergenceWarning

        warnings.warn(
            f"The fit of the BCV and the dropout did not converge in {_MAX_EVALUATIONS} evaluations, so `bcv_common`, "
            "`bcv_trend` and `noise` may be inaccurate. Use more cells or genes, or fit a twin with `tc.sim.fit`.",
            ConvergenceWarning,
            stacklevel=4,
        )

    predicted = matcher.predict_moments(result.x, degrees_of_freedom)
    mean_square_totals = matcher.means.sum(axis=1) ** 2 * matcher.mean_square_size_factors
    return BCVFit(
        common=result.x[0],
        trend=result.x[1],
        degrees_of_freedom=degrees_of_freedom,
        dropout=Dropout(mid=result.x[2], shape=result.x[3], corrected=True) if has_dropout else None,
        true_means=predicted.true_means,
        library_noise=predicted.variances.sum(axis=1) / mean_square_totals,
    )


def _fit_model(
    matcher: _MomentMatcher, initial_parameters: np.ndarray, half_variances: np.ndarray
) -> tuple[optimize.OptimizeResult, float]:
    """Fit the parameters, estimate the BCV's degrees of freedom given them, and refit with that estimate."""
    parameters = matcher.solve(initial_parameters, _MAX_BCV_DF).x
    degrees_of_freedom = _estimate_degrees_of_freedom(matcher, parameters, half_variances)
    return matcher.solve(parameters, degrees_of_freedom), degrees_of_freedom


def _compute_split_half_variances(
    counts: list[sparse.csr_array], size_factors: list[np.ndarray], group_means: np.ndarray
) -> np.ndarray:
    """Return the variances of the even and the odd cells, with shape `(2, n_groups, n_genes)`."""
    half_variances = np.zeros((2, *group_means.shape))
    for group, (block, factors) in enumerate(zip(counts, size_factors, strict=True)):
        if len(factors) < _MIN_GROUP_CELLS:
            continue
        for half in range(2):
            means, variances = _compute_moments(block[half::2], factors[half::2])
            # Rescaling to the whole group's mean keeps sampling error in the means from separating the halves.
            half_variances[half, group] = variances * group_means[group] / np.maximum(means, 1e-12)
    return half_variances


def _estimate_degrees_of_freedom(matcher: _MomentMatcher, parameters: np.ndarray, half_variances: np.ndarray) -> float:
    """Solve var(log dispersion) = trigamma(df / 2) for the degrees of freedom.

    The variance is estimated as the covariance between two halves of the cells, which sampling noise does not inflate.
    """
    predicted = matcher.predict_moments(parameters, _MAX_BCV_DF)
    biological_variances = predicted.biological_variances
    technical_variances = predicted.variances - biological_variances
    is_overdispersed = matcher.is_used & (biological_variances > _MIN_BIOLOGICAL_VARIANCE_RATIO * technical_variances)
    if is_overdispersed.sum() < _MIN_OVERDISPERSED_GENES:
        return _MAX_BCV_DF
    log_dispersion_ratios = []
    for variances in half_variances:
        ratios = 1 + (variances - predicted.variances)[is_overdispersed] / biological_variances[is_overdispersed]
        log_dispersion_ratios.append(np.log(np.maximum(ratios, 0.05)))
    candidates = np.geomspace(_MIN_BCV_DF, _MAX_BCV_DF, 200)[::-1]
    return float(np.interp(np.cov(log_dispersion_ratios)[0, 1], special.polygamma(1, candidates / 2), candidates))

"""ESCO's estimators of the distributions of base means and of library sizes."""

from dataclasses import replace
from typing import Literal

import numpy as np
from scipy import stats

from truecounts._simulation.baseline import make_quantile_levels
from truecounts._simulation.params import Params

_CENSORED_FRACTION = 0.1  # In each tail.
_OUTLIER_MADS = 2
# The quantiles of the base means have no such limit, because the few largest make up much of a library.
_MAX_LIBRARY_QUANTILES = 1000

LibraryDistribution = Literal["density", "lognormal", "normal"]


def fit_base_means(params: Params, base_means: np.ndarray) -> Params:
    """Return `params` with the gamma distribution, the outliers and the quantiles of `base_means`."""
    log_means = np.log(base_means[base_means > 0])
    robust_std = stats.median_abs_deviation(log_means, scale="normal")
    is_outlier = base_means > np.exp(np.median(log_means) + _OUTLIER_MADS * robust_std) * (1 + 1e-9)
    inliers = base_means[~is_outlier]
    if is_outlier.any():
        median_mean = np.median(inliers) or np.exp(np.median(log_means))
        log_factors = np.log(base_means[is_outlier] / median_mean)
        params = replace(params, outlier_loc=log_factors.mean(), outlier_scale=log_factors.std())
    shape, rate = _fit_censored_gamma(inliers)
    return replace(
        params,
        mean_shape=shape,
        mean_rate=rate,
        outlier_prob=is_outlier.mean(),
        mean_quantiles=np.sort(base_means).tolist(),
    )


def _fit_censored_gamma(means: np.ndarray) -> tuple[float, float]:
    """Return the shape and the rate of a gamma distribution, fitted with both tails censored.

    Winsorizing the tails instead would make the fitted distribution too narrow.
    """
    lower, upper = np.quantile(means, [_CENSORED_FRACTION, 1 - _CENSORED_FRACTION])
    lower = max(lower, means[means > 0].min())
    uncensored = means[(means > lower) & (means < upper)]
    moment_shape = means.mean() ** 2 / max(means.var(), 1e-4 * means.mean() ** 2)
    if len(np.unique(uncensored)) < 2:
        return moment_shape, moment_shape / means.mean()
    data = stats.CensoredData(
        uncensored, left=np.full((means <= lower).sum(), lower), right=np.full((means >= upper).sum(), upper)
    )
    shape, _, scale = stats.gamma.fit(data, moment_shape, floc=0, scale=means.mean() / moment_shape)
    return shape, 1 / scale


def fit_library_sizes(
    params: Params, library_sizes: list[np.ndarray], noise_variances: np.ndarray, distribution: LibraryDistribution
) -> Params:
    """Return `params` with the distribution of each group's library sizes.

    Parameters
    ----------
    params
        The parameters to update.
    library_sizes
        For each group, an array of shape `(n_cells,)`.
    noise_variances
        Array of shape `(n_groups,)`: the relative variance that sampling adds to `library_sizes`, which is subtracted.
    distribution
        The `library_sizes` argument of `sim.estimate`.
    """
    is_normal = distribution == "normal"
    group_values = library_sizes if is_normal else [np.log(sizes) for sizes in library_sizes]
    locations = np.array([values.mean() for values in group_values])
    variances = np.array([values.var() for values in group_values])
    if is_normal:
        noise_variances = noise_variances * locations**2
    scales = np.sqrt(np.maximum(variances - noise_variances, 0))

    quantiles = None
    if distribution == "density" and scales.any():
        scores = np.concatenate([stats.zscore(group_values[group]) for group in np.flatnonzero(scales)])
        quantiles = np.quantile(scores, make_quantile_levels(min(len(scores), _MAX_LIBRARY_QUANTILES))).tolist()
    has_groups = len(library_sizes) > 1
    return replace(
        params,
        library_distribution="normal" if is_normal else "lognormal",
        library_loc=locations.tolist() if has_groups else locations[0],
        library_scale=scales.tolist() if has_groups else scales[0],
        library_quantiles=quantiles,
    )

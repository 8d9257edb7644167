"""The baseline of a simulation: gene means, dispersion factors and library sizes."""

from collections.abc import Sequence

import numpy as np

from truecounts._stats.fast_math import float32
from truecounts._utils.validation import broadcast_to_groups

from .model import MIN_MEAN
from .params import Params

MAX_LIBRARY_SIZE = 1e14  # Keeps counts below the limit of the analysis functions, and far from overflow.
_MAX_DISPERSION_FACTOR = 1e4


def make_quantile_levels(n_levels: int) -> np.ndarray:
    """Return the midpoints of `n_levels` equal intervals of [0, 1]."""
    return (np.arange(n_levels) + 0.5) / n_levels


def _draw_from_quantiles(quantiles: Sequence[float], size: int, rng: np.random.Generator) -> np.ndarray:
    """Return shuffled, evenly spaced quantiles. With independent draws, their sum would depend on the seed."""
    return rng.permutation(np.interp(make_quantile_levels(size), make_quantile_levels(len(quantiles)), quantiles))


def draw_base_means(params: Params, n_genes: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Draw each gene's base mean, and return the means with a mask of the expression outliers."""
    if params.mean_quantiles is not None:
        means = _draw_from_quantiles(params.mean_quantiles, n_genes, rng)
        is_outlier = means > np.quantile(means, 1 - params.outlier_prob)
    else:
        means = rng.gamma(params.mean_shape, 1 / params.mean_rate, n_genes)
        is_outlier = rng.random(n_genes) < params.outlier_prob
        means[is_outlier] = np.median(means) * rng.lognormal(params.outlier_loc, params.outlier_scale, is_outlier.sum())
    if not np.isfinite(means).all():
        raise ValueError(
            f"`outlier_loc`={params.outlier_loc}, `outlier_scale`={params.outlier_scale} and "
            f"`mean_rate`={params.mean_rate} give infinite means. The first two are on a log scale."
        )
    return np.maximum(means, MIN_MEAN * means.max() or 1), is_outlier


def draw_dispersion_factors(params: Params, n_genes: int, rng: np.random.Generator) -> np.ndarray:
    """Draw each gene's scaled inverse chi-squared factor on the dispersion, with shape `(1, n_genes)`."""
    factors = np.ones((1, n_genes), float32)
    if np.isfinite(params.bcv_df):
        factors[0] = np.minimum(params.bcv_df / rng.chisquare(params.bcv_df, n_genes), _MAX_DISPERSION_FACTOR)
    return factors


def draw_library_sizes(
    params: Params, group_names: list[str], group_codes: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Draw each cell's library size from the distribution of its group."""
    n_cells = len(group_codes)
    if params.library_quantiles is None:
        scores = rng.normal(size=n_cells)
    else:
        scores = _draw_from_quantiles(params.library_quantiles, n_cells, rng)
    locations = broadcast_to_groups(params.library_loc, group_names, "library_loc")
    scales = broadcast_to_groups(params.library_scale, group_names, "library_scale")
    if params.library_distribution == "normal" and locations.min() <= 0:
        raise ValueError(f"`library_loc`={params.library_loc} must be positive if `library_distribution` is 'normal'.")
    values = locations[group_codes] + scales[group_codes] * scores
    with np.errstate(over="ignore"):
        library_sizes = np.exp(values) if params.library_distribution == "lognormal" else np.abs(values)
    if library_sizes.max() > MAX_LIBRARY_SIZE:
        raise ValueError(
            f"`library_loc`={params.library_loc} and `library_scale`={params.library_scale} give library sizes up to "
            f"{library_sizes.max():.3g}, above the limit of {MAX_LIBRARY_SIZE:g}. They are on a log scale unless "
            "`library_distribution` is 'normal'."
        )
    return np.maximum(library_sizes, MIN_MEAN)


def select_housekeeping_genes(base_means: np.ndarray, is_de: np.ndarray, fraction: float) -> np.ndarray:
    """Return the most highly expressed `fraction` of the non-differential genes, in decreasing order of expression."""
    candidates = np.flatnonzero(~is_de)
    return candidates[np.argsort(-base_means[candidates])[: round(fraction * len(candidates))]]

"""Smooth terms in the log means, as functions of covariates and of spatial position."""

import math
import warnings
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from scipy import sparse, stats
from scipy.spatial.distance import cdist
from sklearn.exceptions import ConvergenceWarning

from truecounts._count_model.likelihood import initialize_design, make_cell_parameters
from truecounts._count_model.newton import TOLERANCE
from truecounts._count_model.optimizer import Optimizer
from truecounts._io.archive import register_kind
from truecounts._stats import count_detections, take_columns
from truecounts._utils import limit_blas_threads

from .reference_data import ReferenceGroups

_MAX_COVARIATE_KNOTS = 8
_MAX_SPATIAL_KNOTS = 80
_MIN_CELLS_PER_KNOT = 4
_MAX_PERCENTILE_CELLS = 300


@register_kind("Trend", keys=["name", "values", "bases", "effects"])
@dataclass(frozen=True)
class Trend:
    """A smooth term `basis @ effects` in the log means. Each list has one entry per group.

    The first basis function is linear, and increases by 1 over the range of all cells.
    """

    name: str
    values: list[np.ndarray]  # Reference cells x dimensions: the covariate, or the positions.
    bases: list[np.ndarray]  # Reference cells x basis functions.
    effects: list[np.ndarray]  # Basis functions x genes.

    def compute_log_fold_changes(self) -> np.ndarray:
        """Return the term's range from the 5th to the 95th percentile of cells, with shape `(n_groups, n_genes)`."""
        log_fold_changes = []
        for basis, effects in zip(self.bases, self.effects, strict=True):
            stride = math.ceil(len(basis) / _MAX_PERCENTILE_CELLS)
            with limit_blas_threads():  # The product's rounding depends on the number of BLAS threads.
                terms = basis[::stride] @ effects
            log_fold_changes.append(np.ptp(np.percentile(terms, [5, 95], axis=0), axis=0))
        return np.array(log_fold_changes)


def fit_trends(
    reference: ReferenceGroups, covariates: Mapping[str, np.ndarray], rng: np.random.Generator
) -> list[Trend]:
    """Fit a trend for each entry of `covariates` (input cells x dimensions), jointly within each group."""
    trends = [Trend(name, reference.split_by_group(values), [], []) for name, values in covariates.items()]
    if not trends:
        return trends
    for group, (counts, depths) in enumerate(zip(reference.counts, reference.depths, strict=True)):
        bases = [_build_smooth_basis(trend.values[group]) for trend in trends]
        joint_effects = _fit_basis_effects(counts, depths, np.hstack(bases), rng)
        boundaries = np.cumsum([basis.shape[1] for basis in bases])[:-1]
        for trend, basis, effects in zip(trends, bases, np.split(joint_effects, boundaries), strict=True):
            # The linear function has no fitted effect. It carries the changes that `Twin.with_fold_change` injects.
            pooled_values = np.concatenate(trend.values)[:, 0]
            linear = (trend.values[group][:, :1] - pooled_values.mean()) / (np.ptp(pooled_values) or 1)
            trend.bases.append(np.hstack([linear, basis]).astype(np.float32))
            trend.effects.append(np.pad(effects, ((1, 0), (0, 0))))
    return trends


def _build_smooth_basis(values: np.ndarray) -> np.ndarray:
    """Return the unit-variance principal components of Gaussian radial basis functions, smoothest first."""
    n_cells, n_dimensions = values.shape
    if n_dimensions == 1:
        values = stats.rankdata(values, axis=0)
    max_knots = _MAX_COVARIATE_KNOTS if n_dimensions == 1 else _MAX_SPATIAL_KNOTS
    n_knots = min(max_knots, n_cells // _MIN_CELLS_PER_KNOT)

    # The knots are chosen by farthest-point sampling.
    knots = [0]
    distances = cdist(values[:1], values)[0]
    while len(knots) < n_knots and distances.any():
        knots.append(int(distances.argmax()))
        distances = np.minimum(distances, cdist(values[knots[-1:]], values)[0])
    if len(knots) == 1:
        return np.empty((n_cells, 0))

    bandwidth = np.median(np.sort(cdist(values[knots], values[knots]), axis=1)[:, 1])
    radial_basis = np.exp(-cdist(values, values[knots], "sqeuclidean") / (2 * bandwidth**2))
    left, singular_values, _ = np.linalg.svd(radial_basis - radial_basis.mean(axis=0), full_matrices=False)
    return left[:, singular_values > 1e-4 * singular_values[0]] * np.sqrt(n_cells)


def _fit_basis_effects(
    counts: sparse.csr_array, depth: np.ndarray, basis: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Return basis functions x genes of effects from the count model.

    Its empirical Bayes priors choose the smoothness of each gene, and leave genes without a trend at zero.
    """
    detected_genes = np.flatnonzero(count_detections(counts))
    effects = np.zeros((basis.shape[1], counts.shape[1]), np.float32)
    if basis.size:
        cells = make_cell_parameters(initialize_design(depth, basis, 0), np.zeros(len(depth)))
        optimizer = Optimizer(take_columns(counts, detected_genes), cells, None, rng, free_depth=False)
        converged = optimizer.run_until_converged(TOLERANCE)
        if optimizer.finalize_genes(optimizer.genes) or not converged:
            message = f"The fit along `covariates` and `spatial_key` did not converge in {optimizer.n_iter} iterations."
            warnings.warn(message, ConvergenceWarning, stacklevel=2)
        effects[:, detected_genes] = optimizer.genes.parameters.loadings.T
    return effects

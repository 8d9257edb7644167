"""The sample-level model of genes or of cell types: a negative binomial regression of the samples' totals.

    Var(total) = fano_factor * mean + dispersion * mean**2

The first term is the sampling of cells and molecules, which the cells within samples measure. Only the second term,
the variation between donors, has to be learned from the few replicates.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from truecounts._stats.glm import Regression
from truecounts._utils import get_block_row_count, make_slices, thread_map

from .design import Comparison
from .dispersion import DispersionProfile, apply_priors, estimate_priors, make_grid
from .normalization import SizeFactors, compute_initial_weights, compute_reference_weights

_BLOCK_ENTRIES = 1 << 16  # The temporary arrays of a block fit in the cache.
_MIN_BLOCK_FEATURES = 128
_N_REFERENCE_FEATURES = 1000
_MIN_MEAN = np.float32(1e-25)  # The mean of an excluded sample, which then adds nothing to the likelihood.


@dataclass(frozen=True)
class SampleModel:
    """The data of one comparison in one group, and its size factors."""

    totals: np.ndarray  # All of the study's samples x all features. Only blocks of it are copied.
    fano_factors: np.ndarray  # For all features.
    features: np.ndarray  # The indices of the tested features, of which there are at least two.
    means: np.ndarray  # The mean total of each tested feature.
    comparison: Comparison
    size_factors: SizeFactors

    @classmethod
    def fit(cls, totals: np.ndarray, fano_factors: np.ndarray, features: np.ndarray, comparison: Comparison) -> Self:
        """Estimate the size factors, by a preliminary fit of the features with the most counts."""
        means = totals[comparison.samples].mean(axis=0, dtype=float)
        scaled_means = (means / fano_factors)[features]
        reference = features[scaled_means >= np.sort(scaled_means)[-_N_REFERENCE_FEATURES:][0]]
        reference_totals = totals[np.ix_(comparison.samples, reference)].astype(float)

        def make_size_factors(reference_weights: np.ndarray) -> SizeFactors:
            weights = np.zeros(len(means))
            weights[reference] = reference_weights
            return SizeFactors(reference_totals @ reference_weights, weights)

        initial_weights = compute_initial_weights(reference_totals, fano_factors[reference])
        model = cls(totals, fano_factors, reference, means[reference], comparison, make_size_factors(initial_weights))
        log_likelihoods = model.fit_profile().interpolate(model.grid).log_likelihoods
        priors = estimate_priors(log_likelihoods, model.grid, model.means)
        dispersions = np.exp(apply_priors(log_likelihoods, priors) @ model.grid)
        regression, log_means = model.make_regression(np.arange(len(reference)))
        fit = regression.fit(log_means, dispersions)
        weights = compute_reference_weights(model.means, fano_factors[reference], dispersions, fit)
        return replace(model, features=features, means=means[features], size_factors=make_size_factors(weights))

    @property
    def grid(self) -> np.ndarray:
        """The log dispersions over which the posteriors are computed."""
        return make_grid(self.comparison.design.degrees_of_freedom)

    def make_regression(
        self, indices: np.ndarray, is_excluded: np.ndarray | None = None
    ) -> tuple[Regression, np.ndarray]:
        """Return the regression of `features[indices]`, and initial log means that contain the size factors.

        `is_excluded` is a mask of shape `(n_samples, len(indices))` of the totals to leave out.
        """
        features = self.features[indices]
        totals = self.totals[np.ix_(self.comparison.samples, features)]
        size_factors = self.size_factors.exclude_features(totals, features)
        counts = totals / self.fano_factors[features]
        if is_excluded is not None:
            size_factors[is_excluded] = 0
            counts[is_excluded] = 0
        fractions = (size_factors / size_factors.sum(axis=0)).astype(np.float32)
        # One count is spread over the samples (Haldane's correction), so that an arm of zeros has a finite effect.
        counts += fractions
        log_means = np.log(fractions * counts.sum(axis=0) + _MIN_MEAN)
        return Regression(np.ascontiguousarray(counts, np.float32), self.comparison.design), log_means

    def map_blocks(self, function: Callable[[np.ndarray], tuple[np.ndarray, ...]]) -> list[np.ndarray]:
        """Call `function` on blocks of indices into `features`, and concatenate each of its results."""
        block_size = get_block_row_count(len(self.comparison.samples), _BLOCK_ENTRIES, _MIN_BLOCK_FEATURES)
        blocks = [np.arange(block.start, block.stop) for block in make_slices(len(self.features), block_size)]
        return [np.concatenate(parts) for parts in zip(*thread_map(function, blocks), strict=True)]

    def fit_profile(self) -> DispersionProfile:
        """Fit all tested features at each dispersion."""
        return DispersionProfile(*self.map_blocks(lambda block: DispersionProfile.fit(*self.make_regression(block))))

"""P-values and confidence intervals of a sample-level model, which no single donor can make significant."""

from functools import partial
from typing import NamedTuple

import numpy as np
from scipy import special

from truecounts._stats import make_indicator_matrix
from truecounts._stats.glm import GLMFit, Regression

from .dispersion import DispersionProfile, apply_priors, average_pvalues, find_critical_roots, to_zscores
from .sample_model import SampleModel

_LEVEL = 0.05  # Of the confidence intervals, of the features whose donors are examined, and of the outlier test.
# A z-score is at most this linear function of the z-score without the most influential donor. Homogeneous data rarely
# reach that bound, even with two donors in each arm.
_MAX_ZSCORE_INTERCEPT = 1.0
_MAX_ZSCORE_SLOPE = 1.5


class Estimates(NamedTuple):
    """The results of the features. Effects are natural logarithms, for one unit of the tested column."""

    pvalues: np.ndarray
    effects: np.ndarray
    lower_bounds: np.ndarray
    upper_bounds: np.ndarray


class _Posterior:
    """The fit of a block of features, averaged over their dispersions.

    Parameters
    ----------
    regression, log_means
        From `SampleModel.make_regression`.
    profile, priors
        The fits and the prior probabilities on `grid`.
    grid
        The log dispersions.
    """

    def __init__(
        self,
        regression: Regression,
        log_means: np.ndarray,
        profile: DispersionProfile,
        priors: np.ndarray,
        grid: np.ndarray,
    ) -> None:
        self.regression = regression
        self.profile = profile
        self.probabilities = apply_priors(profile.log_likelihoods.astype(float), priors)  # float64 for small p-values.
        self.dispersions = np.exp(self.probabilities @ grid)
        self.fit = regression.fit(log_means, self.dispersions)
        self.null_fit = regression.drop_tested_column().fit(log_means, self.dispersions)
        self.inflation = np.maximum(self._estimate_inflation(self.fit), self._estimate_inflation(self.null_fit))
        self.pvalues = average_pvalues(profile.roots / self.inflation, self.probabilities)

    def _estimate_inflation(self, fit: GLMFit) -> np.ndarray:
        """Return a column of the factors by which a right tail that is heavier than the model's inflates the roots.

        The likelihood matches the deviance to its expectation, but the variance of an effect follows Pearson's
        statistic. Without this correction, log-normal donors make the test liberal at any number of samples.
        """
        means = np.exp(fit.log_means)
        pearson = ((self.regression.counts - means) ** 2 / (means * (1 + self.dispersions * means))).sum(axis=0)
        expected = np.maximum(fit.deviances, self.regression.design.degrees_of_freedom)
        return np.sqrt(np.maximum(pearson / expected, 1))[:, None]

    def find_influential_donors(self, donors: np.ndarray) -> np.ndarray:
        """Return the donor who contributes most to each feature's score statistic, from each sample's donor."""
        means = np.exp(self.null_fit.log_means)
        scores = self.regression.design.contrast * (self.regression.counts - means) / (1 + self.dispersions * means)
        return (make_indicator_matrix(donors).T @ scores * np.sign(self.fit.effects)).argmax(axis=0)

    def compute_estimates(self, pvalues: np.ndarray, *, with_bounds: bool) -> Estimates:
        """Return profile likelihood intervals that allow for the uncertain dispersion, and agree with `pvalues`."""
        if not with_bounds:
            return Estimates(pvalues, self.fit.effects, *np.full((2, len(pvalues)), np.nan))
        # How a root depends on the dispersion is known at an effect of zero, unless the estimate is too close to that.
        roots = np.sqrt(np.maximum(self.null_fit.deviances - self.fit.deviances, 0))[:, None]
        scales = np.where(
            roots > 1,
            np.abs(self.profile.roots) / np.maximum(roots, 1),
            self.fit.standard_errors[:, None] / np.abs(self.profile.standard_errors),
        )
        critical_roots = find_critical_roots(scales / self.inflation, self.probabilities, _LEVEL)
        is_capped = pvalues > self.pvalues
        capped_roots = roots[is_capped, 0] * to_zscores(_LEVEL) / to_zscores(pvalues[is_capped])
        critical_roots[is_capped] = np.maximum(critical_roots[is_capped], capped_roots)
        bounds = (
            self.regression.find_profile_bounds(self.fit, self.dispersions, sign * critical_roots) for sign in (-1, 1)
        )
        return Estimates(pvalues, self.fit.effects, *bounds)


def _test_block(
    model: SampleModel, profile: DispersionProfile, priors: np.ndarray, with_bounds: bool, indices: np.ndarray
) -> Estimates:
    """Test `model.features[indices]`, and test the significant ones again without their most influential donor."""
    grid = model.grid
    profile = DispersionProfile(*(values[indices] for values in profile)).interpolate(grid)
    priors = priors[indices]
    full = _Posterior(*model.make_regression(indices), profile, priors, grid)
    candidates = np.flatnonzero(full.pvalues < _LEVEL)
    if not len(candidates):
        return full.compute_estimates(full.pvalues, with_bounds=with_bounds)

    donors = model.comparison.donors
    is_excluded = donors[:, None] == full.find_influential_donors(donors)[candidates]
    regression, log_means = model.make_regression(indices[candidates], is_excluded)
    reduced_profile = DispersionProfile.fit(regression, log_means).interpolate(grid)
    reduced = _Posterior(regression, log_means, reduced_profile, priors[candidates], grid)

    max_zscores = _MAX_ZSCORE_INTERCEPT + _MAX_ZSCORE_SLOPE * to_zscores(reduced.pvalues)
    pvalues = full.pvalues.copy()
    pvalues[candidates] = np.maximum(pvalues[candidates], 2 * special.ndtr(-max_zscores))
    estimates = full.compute_estimates(pvalues, with_bounds=with_bounds)

    # An outlier is a donor whose deviance the other donors' dispersion does not explain, by Bonferroni's correction.
    donor_deviances = np.maximum(profile.deviances[candidates] - reduced_profile.deviances, 0)
    donor_df = is_excluded.sum(axis=0)[:, None] - model.comparison.is_paired
    donor_pvalues = np.vecdot(reduced.probabilities, special.chdtrc(donor_df, donor_deviances))
    is_outlier = (donor_pvalues < _LEVEL / (donors.max() + 1)) & (reduced.pvalues > full.pvalues[candidates])
    if is_outlier.any():
        reduced_estimates = reduced.compute_estimates(reduced.pvalues, with_bounds=with_bounds)
        for values, reduced_values in zip(estimates, reduced_estimates, strict=True):
            values[candidates[is_outlier]] = reduced_values[is_outlier]
    return estimates


def run_tests(
    model: SampleModel, profile: DispersionProfile, priors: np.ndarray, *, with_bounds: bool = True
) -> Estimates:
    """Test all features of `model`, given its `profile` and the `priors` on its grid."""
    return Estimates(*model.map_blocks(partial(_test_block, model, profile, priors, with_bounds)))

"""Differential abundance: the sample-level test, with cell types as its features and cells as its counts."""

import numpy as np

from .design import Study, UntestableError
from .dispersion import estimate_priors
from .inference import Estimates, run_tests
from .sample_model import SampleModel


def make_abundance_model(cell_counts: np.ndarray, study: Study, index: int) -> SampleModel:
    """Return the model of the comparison `index`, from `cell_counts` of shape `(n_samples, n_groups)`.

    A group without cells in the compared conditions is not tested. `UntestableError` is raised if fewer than two
    groups remain, or if the design does not allow the comparison.
    """
    comparison = study.make_comparison(index, cell_counts.sum(axis=1) > 0)
    groups = np.flatnonzero(cell_counts[comparison.arm_samples].any(axis=0))
    if len(groups) < 2:
        raise UntestableError("all cells are in one group")
    return SampleModel.fit(cell_counts.astype(np.float32), np.ones(cell_counts.shape[1]), groups, comparison)


def run_abundance_tests(model: SampleModel, *, with_bounds: bool = True) -> Estimates:
    """Return the estimates of the groups of `model`."""
    profile = model.fit_profile()
    priors = estimate_priors(profile.interpolate(model.grid).log_likelihoods, model.grid, model.means)
    return run_tests(model, profile, priors, with_bounds=with_bounds)

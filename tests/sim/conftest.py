"""Reference datasets and twins that several test modules share. Tests must not modify them."""

from functools import cache, partial

import numpy as np
import pytest
from anndata import AnnData

import truecounts as tc


@pytest.fixture(scope="session")
def simulate_reference():
    """Return a factory of two groups with markers, a shared module, and a module that only group B has."""
    params = tc.sim.Params(library_loc=7.5, library_scale=0.4, bcv_common=0.6, bcv_trend=0, n_markers=10, fold_change=6)
    modules = [tc.sim.Module(40, 0.5), tc.sim.Module(30, 0.6, 0.5, "B")]
    sizes = {"T/NK": 500, "B": 400}
    return partial(tc.sim.groups, n_genes=300, sizes=sizes, params=params, coexpression=modules, noise=None)


@pytest.fixture(scope="session")
def reference(simulate_reference):
    return simulate_reference(rng=0)


@pytest.fixture(scope="session")
def twin(reference):
    return tc.sim.fit(reference, groupby="group")


@pytest.fixture(scope="session")
def get_pilot():
    """Return a cached factory of pilot studies with 2,400 cells, drawn with NumPy alone.

    The log means have a standard deviation of 0.3 between samples, and the treatment triples the first 20 genes.
    """

    @cache
    def simulate_pilot(paired=False, n_samples=12):
        rng = np.random.default_rng(0)
        samples = np.arange(2400) * n_samples // 2400
        donors = samples % (n_samples // 2) if paired else samples
        is_treated = samples >= n_samples // 2
        cell_types = np.arange(2400) % 2
        donor_effects = rng.normal(0, 0.27, (n_samples, 300))[donors]
        sample_effects = rng.normal(0, 0.13, (n_samples, 300))[samples]
        log_profiles = rng.normal(1, 0.5, (2, 300))[cell_types]
        fold_changes = np.where(is_treated[:, None] & (np.arange(300) < 20), 3, 1)
        means = np.exp(donor_effects + sample_effects + log_profiles) * fold_changes
        adata = AnnData(rng.poisson(means * rng.gamma(5, 0.2, means.shape)).astype(np.float32))
        adata.obs = adata.obs.assign(donor=donors, arm=np.where(is_treated, "treated", "control"), cell_type=cell_types)
        return adata

    return simulate_pilot


@pytest.fixture(scope="session")
def get_pilot_twin(get_pilot):
    """Return a cached factory of the twins of those pilot studies."""

    @cache
    def fit_pilot(paired=False, n_samples=12):
        pilot = get_pilot(paired, n_samples)
        return tc.sim.fit(pilot, groupby="cell_type", sample_key="donor", condition_key="arm")

    return fit_pilot

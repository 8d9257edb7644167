import numpy as np
import pytest
from scipy import special

import truecounts as tc
from truecounts.sim import Dropout


@pytest.mark.parametrize("corrected", [False, True])
def test_dropout_follows_logistic_function_of_each_group(corrected):
    mids = np.array([0, 1, 2])
    shapes = np.array([-1, -2, -0.5])
    noise = Dropout([0, 1, 2], {"group1": -1, "group2": -2, "group3": -0.5}, corrected)
    adata = tc.sim.groups(1500, 1000, noise=noise, rng=0)
    library_sizes = adata.obs["library_size"].to_numpy()[:, None]
    group_codes = adata.obs["group"].cat.codes.to_numpy()[:, None]
    means = tc.get.true_means(adata).to_numpy(float) * np.median(library_sizes) / library_sizes
    expected = special.expit(shapes[group_codes] * (np.log(means) - mids[group_codes]))
    if corrected:
        expected = np.clip((expected - np.exp(-means)) / -np.expm1(-means), 0, 1)
    assert np.abs(tc.get.true_dropout(adata).to_numpy() - expected).max() < 1e-4

    true_counts = adata.layers["true_counts"].toarray()
    observed = adata.X.toarray()
    assert ((observed == true_counts) | (observed == 0)).all()
    probabilities = expected[true_counts > 0]
    is_dropped = observed[true_counts > 0] == 0
    for quintile in np.array_split(np.argsort(probabilities), 5):
        assert is_dropped[quintile].mean() == pytest.approx(probabilities[quintile].mean(), abs=0.008)


@pytest.mark.parametrize("noise", [Dropout(zero_share=0.6), Dropout([0, 1, 2], -2, True, zero_share=0.97)])
def test_zero_fraction_matches_target(noise):
    adata = tc.sim.groups(1500, 2000, noise=noise, rng=0)
    assert 1 - adata.X.nnz / np.prod(adata.shape) == pytest.approx(noise.zero_share, abs=0.003)

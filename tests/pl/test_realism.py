import anndata
import numpy as np
import pytest
from plot_helpers import SPECIAL_LABELS, render_texts

import truecounts as tc


def test_realism_shows_a_shift_in_depth():
    reference = tc.sim.single(30, 100, noise=None, rng=0)
    simulations = {"identical": reference, SPECIAL_LABELS[0]: anndata.AnnData(reference.X * 10)}
    depth_ax = tc.pl.realism(reference, simulations, show=False)[4]
    reference_bins, identical_bins, deeper_bins = (patch.get_data().values for patch in depth_ax.patches)
    np.testing.assert_array_equal(reference_bins, identical_bins)
    assert reference_bins.sum() == pytest.approx(1)
    assert np.flatnonzero(reference_bins).max() < np.flatnonzero(deeper_bins).min()
    assert SPECIAL_LABELS[0] in render_texts(depth_ax.figure)

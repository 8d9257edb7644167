import numpy as np
import pytest
from sklearn.exceptions import ConvergenceWarning

import truecounts as tc
from truecounts.sim import Dropout, Params

RELATIVE_TOLERANCES = {
    "mean_shape": 0.12,
    "outlier_prob": 0.25,
    "outlier_loc": 0.1,
    "library_loc": 0.005,
    "library_scale": 0.08,
    "bcv_common": 0.1,
    "bcv_trend": 0.1,
    "bcv_df": 0.3,
}


def compute_zero_fraction(adata):
    return 1 - adata.X.nnz / np.prod(adata.shape)


def compute_depths(adata):
    return np.ravel(adata.X.sum(axis=1))


@pytest.mark.parametrize(
    "truth",
    [Params(), Params(mean_shape=2, bcv_common=0.4, bcv_trend=0.5, bcv_df=15, library_loc=10, library_scale=0.5)],
)
def test_known_parameters_are_recovered(truth):
    estimates = [
        tc.sim.estimate(tc.sim.single(600, 2000, params=truth, coexpression=False, noise=None, rng=seed))
        for seed in range(4)
    ]
    assert all(estimate.noise is None for estimate in estimates)
    for name, tolerance in RELATIVE_TOLERANCES.items():
        mean_estimate = np.mean([getattr(estimate.params, name) for estimate in estimates])
        assert mean_estimate == pytest.approx(getattr(truth, name), rel=tolerance), name


def test_markers_fold_changes_and_correlations_are_recovered():
    params = Params(mean_shape=8, outlier_prob=0, library_loc=[9, 9.5], n_markers=[20, 30], fold_change=[4, 8])
    matrices = {"group1": 0.5 + 0.5 * np.eye(20), "housekeeping": 0.3 + 0.7 * np.eye(35)}
    reference = tc.sim.groups(n_genes=400, sizes=[300, 500], params=params, coexpression=matrices, noise=None, rng=0)
    estimate = tc.sim.estimate(reference, groupby="group")
    assert estimate.proportions == {"group1": 0.375, "group2": 0.625}
    assert estimate.params.library_loc == pytest.approx((9, 9.5), abs=0.04)

    simulated = tc.sim.groups(params=estimate, rng=1)
    markers = tc.get.true_markers(simulated).groupby("group", observed=True)
    assert markers.size().tolist() == [20, 30]
    assert markers["fold_change"].median().tolist() == pytest.approx([4, 8], rel=0.06)
    housekeeping = simulated.var.query("~is_de").nlargest(30, "base_mean").index
    for genes, expected in ((markers.get_group("group1")["gene"], 0.5), (housekeeping, 0.3)):
        correlations = tc.get.true_coexpression(simulated, genes, group="group1").to_numpy()
        assert np.median(correlations) == pytest.approx(expected, abs=0.07)


@pytest.mark.parametrize("noise", [Dropout(), Dropout(3, -0.5), Dropout(0, -1.5, corrected=True)])
def test_zero_fraction_and_depth_are_reproduced_under_dropout(noise):
    reference = tc.sim.groups(500, 1000, noise=noise, rng=0)
    estimate = tc.sim.estimate(reference, groupby="group")
    simulated = tc.sim.groups(params=estimate, rng=1)
    assert estimate.noise.corrected
    assert compute_zero_fraction(simulated) == pytest.approx(compute_zero_fraction(reference), abs=0.006)
    assert np.median(compute_depths(simulated)) == pytest.approx(np.median(compute_depths(reference)), rel=0.03)


@pytest.mark.parametrize("simulate", [tc.sim.single, tc.sim.groups, tc.sim.tree, tc.sim.trajectory])
@pytest.mark.parametrize(
    ("n_genes", "options"), [(90, {"groupby": "group"}), (700, {"means": "gamma", "library_sizes": "normal"})]
)
def test_every_simulator_accepts_estimate_at_another_size(reference, simulate, n_genes, options):
    subset = reference[:200]
    adata = simulate(400, n_genes, params=tc.sim.estimate(subset, **options), rng=0)
    assert compute_depths(adata).mean() == pytest.approx(compute_depths(subset).mean(), rel=0.1)


def test_saved_estimate_gives_same_counts(reference, tmp_path):
    estimate = tc.sim.estimate(reference, groupby="group")
    estimate.save(tmp_path / "estimate")
    expected = tc.sim.groups(50, params=estimate, rng=0)
    actual = tc.sim.groups(50, params=tc.sim.Estimate.load(tmp_path / "estimate"), rng=0)
    assert (actual.X != expected.X).nnz == 0
    assert (tc.sim.redraw(expected).X != expected.X).nnz == 0
    with pytest.raises(ValueError, match="not a saved Twin"):
        tc.sim.Twin.load(tmp_path / "estimate")


def test_unconverged_bcv_fit_warns(reference, monkeypatch):
    monkeypatch.setattr("truecounts._estimation.bcv_fit._MAX_EVALUATIONS", 1)
    with pytest.warns(ConvergenceWarning, match="BCV"):
        tc.sim.estimate(reference[:200])

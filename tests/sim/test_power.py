import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from scipy import stats
from synthetic_studies import make_cells_from_counts

import truecounts as tc

GRID = {"n_samples": [5, 10], "cells_per_sample": 300, "depth": 1000}


def run_t_test(counts, samples):
    log_expression = np.log(counts.div(counts.sum(axis=1), axis=0) + 1e-6)
    control = log_expression[samples["condition"] == "control"]
    treated = log_expression[samples["condition"] == "treated"]
    return stats.ttest_ind(control, treated).pvalue


def test_power_matches_cell_level_simulation(get_pilot_twin):
    gene_names = [str(gene) for gene in range(100, 160)]
    twin = get_pilot_twin().without_differences(["0"])
    table = tc.sim.power(
        twin, n_samples=8, cells_per_sample=40, fold_change=1.8, genes=gene_names, group="1", n_repeats=40
    )

    twin = twin.without_differences([str(gene) for gene in range(20)])
    twin = twin.with_fold_change(gene_names, np.resize([1.8, 1 / 1.8], 60), condition="treated")
    recalls = []
    for seed in range(25):
        adata = twin.sample(640, n_samples=8, rng=seed)
        result = tc.tl.compare_expression(adata[adata.obs["group"] == "1"], "condition", sample_key="donor")
        recalls.append(np.isin(gene_names, result["gene"][result["fdr"] < 0.05]).mean())
    assert table["power_low"].item() < table["power"].item() < table["power_high"].item()
    assert table["power"].item() == pytest.approx(np.mean(recalls), abs=0.07)


def test_pairing_increases_power(get_pilot_twin):
    twin = get_pilot_twin(True)
    unpaired = tc.sim.power(twin, paired=False, **GRID)
    paired = tc.sim.power(twin, paired=True, **GRID)
    assert (paired["power"] - unpaired["power"]).min() > 0.1


def test_unpaired_pilot_implies_no_correlation_unless_variation_states_it(get_pilot_twin):
    options = {"n_samples": 8, "cells_per_sample": 300, "fold_change": 1.7, "n_repeats": 8}
    unpaired, paired = (
        tc.sim.power(get_pilot_twin(), paired=paired, **options)["power"].item() for paired in (False, True)
    )
    assert paired < unpaired + 0.08
    variation = tc.sim.Variation(genes=0.3, donor=0.8)
    assert tc.sim.power(get_pilot_twin(), paired=True, variation=variation, **options)["power"].item() > paired + 0.1


def test_interval_covers_the_variation_between_seeds(get_pilot_twin):
    options = {
        "n_samples": 8,
        "cells_per_sample": 30,
        "variation": tc.sim.Variation(),
        "fold_change": 1.6,
        "n_repeats": 5,
    }
    table = pd.concat(tc.sim.power(get_pilot_twin(), rng=seed, **options) for seed in range(12))
    assert 0.2 < table["power"].mean() < 0.9
    assert ((table["power_low"] < table["power"].mean()) & (table["power"].mean() < table["power_high"])).sum() >= 9


def test_abundance_power_matches_independent_studies():
    sizes = {"A": 160, "B": 120, "C": 80, "D": 40}
    twin = tc.sim.fit(tc.sim.groups(sizes=sizes, n_genes=50, noise=None, rng=0), groupby="group")
    design = {"n_samples": 5, "cells_per_sample": 200, "fold_change": 2.2, "n_repeats": 60}
    table = tc.sim.power(twin, outcome="abundance", group="C", variation=tc.sim.Variation(composition=0.3), **design)

    rng = np.random.default_rng(0)
    is_found = []
    for _ in range(60):
        weights = list(sizes.values()) * rng.lognormal(0, 0.3, (10, 4))
        weights[5:, 2] *= 2.2
        adata = make_cells_from_counts(rng.multinomial(200, weights / weights.sum(axis=1, keepdims=True)))
        result = tc.tl.compare_abundance(adata, "arm", sample_key="donor", groupby="cell_type")
        is_found.append(result.set_index("group").loc["2", "fdr"] < 0.05)
    assert 0.3 < np.mean(is_found) < 0.9
    assert table["power"].item() == pytest.approx(np.mean(is_found), abs=0.25)
    assert table["fdr"].item() < 0.15


def test_user_supplied_test_and_costs(get_pilot_twin):
    costs = {"sample": 100, "cell": 0.1, "molecule": 1e-5}
    table = tc.sim.power(get_pilot_twin(), test=run_t_test, costs=costs, n_repeats=60, **GRID)
    assert table["cost"].tolist() == pytest.approx([1330, 2660])
    assert table["power"].is_monotonic_increasing
    assert table["fdr"].max() < 0.12
    power_panel, fdr_panel = tc.pl.power(table, x="cost", show=False)
    np.testing.assert_array_equal(power_panel.lines[0].get_ydata(), table["power"])
    assert list(fdr_panel.lines[-1].get_ydata()) == [0.05, 0.05]
    plt.close("all")


def test_minimal_design_has_almost_no_power(get_pilot_twin):
    assert tc.sim.power(get_pilot_twin(), n_samples=2, cells_per_sample=1, group="0")["power"].item() < 0.05


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"n_samples": 1}, "no replicate"),
        ({"outcome": "size"}, "outcome"),
        ({"outcome": "abundance", "genes": ["0"]}, "`genes` has no effect"),
        ({"test": lambda counts, samples: [0.5]}, "`test` must return a p-value for each"),
        ({"test": lambda counts, samples: np.full(counts.shape[1], 2.0)}, "`test` must return p-values from 0 to 1"),
    ],
)
def test_invalid_arguments_raise(get_pilot_twin, options, message):
    with pytest.raises(ValueError, match=message):
        tc.sim.power(get_pilot_twin(), **options)

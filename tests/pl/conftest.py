import matplotlib.pyplot as plt
import pytest
from plot_helpers import run_analysis

import truecounts as tc


@pytest.fixture(autouse=True)
def _use_headless_backend():
    plt.switch_backend("agg")
    yield
    plt.close("all")


@pytest.fixture(scope="session")
def analyzed_adata():
    return run_analysis(tc.sim.groups(240, 300, params=tc.sim.Params(fold_change=5), rng=0))


@pytest.fixture
def adata(analyzed_adata):
    return analyzed_adata.copy()

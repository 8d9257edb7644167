import numpy as np
import pytest
from scipy import sparse, stats

from truecounts._simulation.copula import Copula
from truecounts._simulation.model import Cells, ExpressionModel
from truecounts._stats.fast_math import draw_keys


@pytest.mark.parametrize("adjustment", [1, 3])
@pytest.mark.parametrize("dispersion", [1e-3, 2])
def test_counts_are_the_quantiles_of_all_entries(dispersion, adjustment):
    """The screen for zeros drops no nonzero count, also near the Poisson limit, where its bound is tightest."""
    n_cells, n_genes = 200, 1000
    means = np.geomspace(1e-3, 30, n_genes)
    model = ExpressionModel(
        group_names=["all"],
        effects=np.log(means, dtype=np.float32)[None],
        dispersion_factors=np.full((1, n_genes), dispersion, np.float32),
        bcv=np.array([1, 0], np.float32),
        median_library_size=1,
        mean_adjustments=None if adjustment == 1 else np.full((1, n_genes), adjustment, np.float32),
    )
    design = sparse.csr_array(np.ones((n_cells, 1), np.float32))
    cells = Cells(design, np.zeros(n_cells, int), np.ones(n_cells), draw_keys(np.random.default_rng(0), n_cells))
    copula = Copula([], 1, n_genes)
    probabilities = stats.norm.cdf(copula.draw_scores(cells.rng_keys, cells.group_codes, None).astype(float))
    expected = stats.nbinom.ppf(probabilities, 1 / dispersion, 1 / (1 + dispersion * adjustment * means))

    actual = model.draw_counts(cells, copula)
    assert actual.data.all()
    assert np.count_nonzero(actual.toarray() != expected) <= 3  # A float32 probability can round across a step.

import pytest
from synthetic import to_dense

import truecounts as tc


def test_doublets_and_ambient_counts_match_stored_truth():
    options = {"n_cells": 5000, "n_genes": 200, "noise": [tc.sim.Ambient(0.1), tc.sim.Doublets(0.2)], "rng": 0}
    adata = tc.sim.groups(**options)
    is_doublet = adata.obs["doublet"].to_numpy()
    ambient_fractions = adata.obs["ambient_share"].to_numpy()
    library_sizes = adata.obs["library_size"].to_numpy()
    ambient_totals = library_sizes * ambient_fractions / (1 - ambient_fractions)
    added_counts = to_dense(adata.X - adata.layers["true_counts"])
    assert added_counts.min() == 0
    assert is_doublet.mean() == pytest.approx(0.2, abs=0.03)
    assert added_counts[~is_doublet].sum() == pytest.approx(ambient_totals[~is_doublet].sum(), rel=0.01)
    assert added_counts[is_doublet].sum(axis=1).mean() == pytest.approx(1.11 * library_sizes.mean(), rel=0.07)
    assert (adata.obs["doublet_group"].notna() == is_doublet).all()
    assert (tc.sim.groups(**options, lazy=True).X.compute() != tc.sim.redraw(adata).X).nnz == 0

    tc.sim.observe(adata, noise=[tc.sim.Doublets(1.0), tc.sim.Dropout()], rng=0)
    assert adata.obs["observed_doublet"].all()
    assert tc.get.true_dropout(adata, "gene0", layer="observed").shape == (adata.n_obs, 1)

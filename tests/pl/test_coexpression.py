import numpy as np
import pytest
from plot_helpers import GENES

import truecounts as tc


def get_gene_labels(ax):
    return [label.get_text() for label in ax.get_yticklabels()]


def test_coexpression_selects_the_module_of_the_tested_group():
    modules = [tc.sim.Module(8, 0.8, group="group1"), tc.sim.Module(8, 0.9, group="group2")]
    adata = tc.sim.groups(2400, 100, coexpression=modules, params=tc.sim.Params(mean_shape=3), noise=None, rng=0)
    tc.tl.coexpression(adata, groupby="group", group="group1")
    truth_ax, estimate_ax = tc.pl.coexpression(adata, n_genes=8, show=False)
    genes = get_gene_labels(truth_ax)
    assert set(genes) == set(adata.var_names[:8])
    estimates = estimate_ax.images[0].get_array()
    np.testing.assert_allclose(truth_ax.images[0].get_array(), estimates, atol=0.25)
    assert len(estimate_ax.collections[0].get_offsets()) == 8 * 7
    np.testing.assert_array_equal(estimates, adata[:, genes].varp["coexpression"].toarray())
    assert set(get_gene_labels(tc.pl.coexpression(adata, n_genes=8, truth=False, show=False))) == set(genes)


def test_coexpression_rejects_untested_genes(adata):
    tc.tl.coexpression(adata, mask_var=np.arange(adata.n_vars) < 20)
    with pytest.raises(KeyError, match="not tested"):
        tc.pl.coexpression(adata, GENES)

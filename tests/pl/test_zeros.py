import anndata
import numpy as np

import truecounts as tc


def test_zeros_draws_the_genes_and_a_model_curve_that_fits_them(adata):
    ax = tc.pl.zeros(adata, show=False)
    counts = adata.X.toarray()
    counts = counts[:, counts.any(axis=0)]
    means = counts.mean(axis=0)
    zero_fractions = (counts == 0).mean(axis=0)
    np.testing.assert_allclose(ax.collections[0].get_offsets(), np.column_stack([means, zero_fractions]), rtol=1e-5)
    poisson, model = (np.interp(np.log(means), np.log(line.get_xdata()), line.get_ydata()) for line in ax.lines)
    assert abs((model - zero_fractions).mean()) < 0.02
    assert (zero_fractions - poisson).mean() > 0.1  # The simulation has dropout.


def test_zeros_without_key_draws_the_poisson_curve():
    rates = np.geomspace(1, 200, 100)
    counts = np.random.default_rng(0).multinomial(500, rates / rates.sum(), 50)
    (line,) = tc.pl.zeros(anndata.AnnData(counts), key=None, show=False).lines
    np.testing.assert_allclose(line.get_ydata(), np.exp(-line.get_xdata()))


def test_zeros_draws_the_bounds_that_admm_satisfies(adata):
    tc.pp.impute_pblr(adata, groupby="group", method="admm")
    *population_axes, other_genes_ax = tc.pl.zeros(adata, show=False)
    assert len(population_axes) == 3
    block = adata[:, ~adata.var["pblr_selected"]]
    is_zero = block.X.toarray() == 0
    imputed = np.log10(1 + block.layers["pblr"].toarray()) * is_zero
    for upper_bound, zero_fraction in other_genes_ax.lines[0].get_xydata():
        assert imputed[:, np.isclose(is_zero.mean(axis=0), zero_fraction)].max() <= upper_bound + 1e-4

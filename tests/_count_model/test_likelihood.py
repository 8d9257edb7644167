import numpy as np
from scipy import sparse, stats

from truecounts._count_model.dispersion import compute_dispersion_log_likelihoods
from truecounts._count_model.likelihood import Likelihood, compute_derivatives
from truecounts._count_model.tables import DISPERSIONS, NO_DROPOUT


def test_scores_and_log_likelihoods_match_scipy(make_parameters):
    cells, genes, means = make_parameters(200, np.linspace(-3, 3, 12), dispersion_index=9)
    size = 1 / DISPERSIONS[9]
    likelihood = Likelihood.from_dropout_parameters(np.array([NO_DROPOUT]))
    counts = np.random.default_rng(1).negative_binomial(size, size / (size + means))
    csr_counts = sparse.csr_array(counts, dtype=np.float32)

    cell_scores, _ = compute_derivatives(csr_counts, slice(0, 200), cells, genes, likelihood)
    gene_scores, _ = compute_derivatives(csr_counts.tocsc(), slice(0, 12), genes, cells, likelihood)
    np.testing.assert_allclose(cell_scores, (counts - means) / (1 + means / size), rtol=5e-3, atol=1e-4)
    np.testing.assert_allclose(gene_scores.T, cell_scores, atol=1e-5)

    expected = [
        stats.nbinom.logpmf(counts, 1 / dispersion, 1 / (1 + dispersion * means)).sum(axis=0)
        for dispersion in DISPERSIONS
    ]
    actual = compute_dispersion_log_likelihoods(csr_counts.tocsc(), cells, genes, likelihood)
    np.testing.assert_allclose(actual.T, expected, rtol=0.01)

import numpy as np
import pytest
from anndata import AnnData

from truecounts._io import Labels, block_matrix, read_counts
from truecounts._io.sample_table import read_sample_table


@pytest.mark.parametrize("n_samples", [4, 1000])
def test_totals_are_exact_over_many_blocks_and_fano_factors_match_the_model(monkeypatch, n_samples):
    monkeypatch.setattr(block_matrix, "_MAX_BLOCK_CELLS", 100)
    rng = np.random.default_rng(0)
    groups = rng.integers(2, size=8000)
    samples = rng.permutation(8000) % n_samples
    means = 2 * rng.lognormal(0, 0.3, (n_samples, 200))[samples]
    means[groups == 1, :20] *= rng.gamma(1, 1, (groups.sum(), 20))
    counts = rng.poisson(means).astype(np.float32)

    table = read_sample_table(read_counts(AnnData(counts)), Labels(groups, ["a", "b"]), samples)
    expected = np.zeros((2, n_samples, 200))
    np.add.at(expected, (groups, samples), counts)
    np.testing.assert_array_equal(table.totals, expected)
    # The Fano factor is 1 + dispersion x E[mean²] / E[mean]. The variation between samples is not part of it.
    assert table.fano_factors[1, :20].mean() == pytest.approx(1 + 2 * np.exp(1.5 * 0.3**2), rel=0.07)
    assert table.fano_factors[0].mean() == pytest.approx(1, abs=0.03)

import numpy as np
import pytest
from scipy import sparse, stats

import truecounts as tc
from truecounts._simulation.model import Cells
from truecounts._simulation.sequencing import SequencingSampler, build_fragment_tables, draw_amplification_rates
from truecounts._stats.fast_math import draw_keys

TRUE_COUNTS = np.array([1, 4, 30, 12, 9, 60])
GENE_LENGTHS = np.array([150, 999, 1000, 50, 8000, 400])


def run_reference_sequencing(noise, gene_rates, n_cells, rng):
    """Apply every step of the model to every molecule, without approximations."""
    genes = np.repeat(np.arange(len(TRUE_COUNTS)), TRUE_COUNTS)
    shape = (n_cells, len(genes))
    rates = gene_rates[genes]
    capture_rates = np.maximum(rng.normal(noise.capture_mean, noise.capture_sd, (n_cells, 1)), noise.capture_min)
    copy_counts = (rng.random(shape) < capture_rates).astype(int)
    if noise.amplification == "linear":
        copy_counts *= noise.linear_fold
    else:
        copy_counts *= 1 + (rng.random(shape) < rates)
        for _ in range(noise.pcr_cycles - 1):
            new_copies = copy_counts * rng.uniform(0, rates, shape)
            copy_counts += np.floor(new_copies).astype(int) + (rng.random(shape) < new_copies % 1)

    fragment_probabilities = np.select([GENE_LENGTHS >= 1000, GENE_LENGTHS >= 100], [0.7, 0.78])
    fragments = rng.binomial(copy_counts, fragment_probabilities[genes])
    for _ in range(2):
        fragments += rng.binomial(fragments, 0.8)
    fragments = np.rint(fragments * 1.8**9).astype(int)

    depths = np.maximum(rng.normal(noise.depth_mean, noise.depth_sd, (n_cells, 1)), noise.depth_min)
    reads = rng.binomial(fragments, np.minimum(depths / np.maximum(fragments.sum(axis=1, keepdims=True), 1), 1))
    molecule_counts = reads if noise.output == "reads" else reads > 0
    return molecule_counts @ np.eye(len(TRUE_COUNTS))[genes]


@pytest.mark.parametrize(
    "options",
    [
        {"depth_mean": 30, "depth_sd": 10, "depth_min": 15, "capture_sd": 0.1},
        {"output": "reads"},
        {"output": "reads", "pcr_cycles": 2, "depth_mean": 1e9},
        {"output": "reads", "amplification": "linear", "depth_mean": 1e12, "capture_mean": 1, "capture_sd": 0},
    ],
)
def test_sampler_matches_reference_implementation(options):
    noise = tc.sim.Sequencing(**options)
    n_cells = 8000
    rng = np.random.default_rng(0)
    cells = Cells(sparse.csr_array((n_cells, 0)), np.zeros(n_cells, int), np.full(n_cells, 100.0))
    counts = sparse.csr_array(np.tile(TRUE_COUNTS, (n_cells, 1)), dtype=np.float32)
    sampler = SequencingSampler(noise, cells, GENE_LENGTHS, np.random.default_rng(1))
    actual = sampler.apply(counts, cells, draw_keys(rng, n_cells)).toarray()
    gene_rates = draw_amplification_rates(noise, GENE_LENGTHS, np.random.default_rng(1))
    expected = run_reference_sequencing(noise, gene_rates, n_cells, rng)

    assert not actual[:, 3].any()  # This gene is too short to yield fragments.
    for actual_counts, expected_counts in zip(actual.T, expected.T, strict=True):
        assert stats.ks_2samp(actual_counts, expected_counts, method="asymp").pvalue > 0.001
    assert stats.ks_2samp(actual.sum(axis=1), expected.sum(axis=1), method="asymp").pvalue > 0.001


def test_cornish_fisher_expansion_matches_last_tabulated_cdf():
    tables = build_fragment_tables(tc.sim.Sequencing())
    n_copies = tables.cdfs.shape[1] - 1
    scores = np.linspace(-6, 6, 10_001)
    for cdf, (mean, std, skewness_term) in zip(tables.cdfs[1:, -1], tables.cumulants[1:], strict=True):
        quantiles = n_copies * mean + np.sqrt(n_copies) * std * scores + skewness_term * (scores**2 - 1)
        approximate_cdf = np.interp(np.arange(len(cdf)) + 0.5, quantiles, stats.norm.cdf(scores))
        assert np.abs(approximate_cdf - cdf).max() < 2e-4


def test_amplification_rate_decreases_with_length_within_bias_limit():
    rates = draw_amplification_rates(tc.sim.Sequencing(), np.arange(2000.0), np.random.default_rng(0))
    assert rates.reshape(20, -1).mean(axis=1) == pytest.approx(np.linspace(0.99, 0.61, 20), abs=0.003)
    assert np.abs(rates - 0.8).max() <= 0.2 + 1e-6

import numpy as np
import pytest
from scipy import sparse

from truecounts._evaluation.splits import build_split, is_umi_data, mask_entries, simulate_noise_genes, split_molecules


def simulate_umi_counts(n_cells=400, n_genes=200):
    """Return negative binomial counts with a dispersion of 0.5."""
    rng = np.random.default_rng(0)
    means = np.outer(rng.lognormal(0, 0.5, n_cells), rng.lognormal(-1, 1, n_genes))
    return sparse.csr_array(rng.poisson(means * rng.gamma(2, 0.5, means.shape)), dtype=np.float32)


def test_split_molecules_sum_to_the_counts():
    counts = simulate_umi_counts(n_cells=3000)
    rng = np.random.default_rng(0)
    split = build_split(*split_molecules(counts, rng), max_genes=150, rng=rng)
    training = split.training_without_noise
    assert len(split.genes) == 150
    assert (training + split.target != counts[split.cells][:, split.genes]).nnz == 0
    assert training.sum() / split.target.sum() == pytest.approx(1, abs=0.03)
    assert (counts != simulate_umi_counts(n_cells=3000)).nnz == 0


def test_mask_entries_zeroes_a_tenth_and_keeps_the_rest():
    rng = np.random.default_rng(0)
    split = build_split(*mask_entries(simulate_umi_counts(), rng), max_genes=200, rng=rng)
    training = split.training_without_noise
    assert training.nnz / split.target.nnz == pytest.approx(0.9, abs=0.01)
    assert (split.target.multiply(training > 0) != training).nnz == 0


def test_is_umi_data_distinguishes_reads_from_molecules():
    counts = simulate_umi_counts()
    assert is_umi_data(counts, max_genes=10_000)
    counts.data = np.random.default_rng(0).poisson(8 * counts.data).astype(np.float32) + 1
    assert not is_umi_data(counts, max_genes=10_000)
    assert not is_umi_data(sparse.csr_array(np.full((5, 5), 100)), max_genes=10_000)


def test_noise_genes_match_the_depth_and_dispersion_of_the_counts():
    counts = simulate_umi_counts(n_cells=3000)
    noise_counts = simulate_noise_genes(counts, 200, np.random.default_rng(0))
    depth = counts.sum(axis=1)
    slope, _ = np.polyfit(np.log(depth), np.log(noise_counts.sum(axis=1)), 1)
    assert slope == pytest.approx(1, abs=0.03)
    means = np.outer(depth / depth.sum(), noise_counts.sum(axis=0))
    dispersion = ((noise_counts - means) ** 2 - means).sum() / (means**2).sum()
    assert dispersion == pytest.approx(0.5, abs=0.06)

from unittest.mock import Mock

import numpy as np
import pytest

from truecounts._pblr import spectrum
from truecounts._pblr.admm import complete_block
from truecounts._pblr.boundaries import compute_gene_bounds


@pytest.mark.parametrize("shape", [(700, 520), (520, 700)])
def test_nystrom_steps_give_the_solution_of_full_decompositions(shape, monkeypatch):
    rng = np.random.default_rng(0)
    log_expression = np.log10(1 + rng.poisson(rng.lognormal(-3.5, 2, shape[1]), shape)).astype(np.float32)
    gene_bounds = compute_gene_bounds(log_expression, "sophisticated")
    nystrom_spy = Mock(wraps=spectrum._run_nystrom_step)
    monkeypatch.setattr(spectrum, "_run_nystrom_step", nystrom_spy)
    monkeypatch.setattr(spectrum, "_OVERSAMPLING_COUNT", 32)
    monkeypatch.setattr(spectrum, "_PANEL_ROWS", 100)
    solution = complete_block(log_expression, gene_bounds)
    assert nystrom_spy.call_count >= solution.n_iter

    monkeypatch.setattr(spectrum, "_MAX_TRACKED_FRACTION", 0)
    expected = complete_block(log_expression, gene_bounds).values
    assert np.linalg.norm(solution.values - expected) / np.linalg.norm(expected) < 0.01


@pytest.mark.parametrize("rank", [1, 40, 300])
def test_leading_spectrum_converges_to_the_svd(rank):
    rng = np.random.default_rng(0)
    left_vectors, _ = np.linalg.qr(rng.standard_normal((900, rank)))
    right_vectors, _ = np.linalg.qr(rng.standard_normal((800, rank)))
    singular_values = np.geomspace(100, 0.2, rank)
    matrix = (left_vectors * singular_values @ right_vectors.T).astype(np.float32)
    threshold = 1.01
    result = None
    for _ in range(4):
        result = spectrum.compute_leading_spectrum(spectrum.multiply_symmetric(matrix.T, matrix), threshold, result)
    assert len(result.values) < 800
    np.testing.assert_allclose(result.values[: result.rank], singular_values[singular_values > threshold], rtol=2e-3)
    cosines = np.einsum("kj,jk->k", result.vectors[: result.rank], right_vectors[:, : result.rank])
    assert np.abs(cosines).min() > 0.99

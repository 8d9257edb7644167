"""Tests of the ADMM solver, on one block and on a partitioned matrix, against the paper's algorithm."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

from truecounts._pblr import admm
from truecounts._pblr.admm import complete_block
from truecounts._pblr.boundaries import BOUNDARIES, compute_gene_bounds
from truecounts._pblr.imputation import compute_boundary_errors, impute_blocks


def simulate_log_expression(n_cells, n_genes):
    """Return log10(x + 1) of negative binomial counts, after the paper's dropout model."""
    rng = np.random.default_rng(0)
    counts = rng.poisson(rng.lognormal(2, 1.2, n_genes) * rng.gamma(6, 1 / 6, (n_cells, n_genes)))
    log_expression = np.log10(1 + counts)
    is_detected = rng.random(counts.shape) > np.exp(-(log_expression**2))
    return (log_expression * is_detected).astype(np.float32)


def run_reference_admm(observed, bounds, delta=0.0):
    """Run Algorithm 1 of the paper's supplement to convergence, with its variable names."""
    is_detected = observed > 0
    beta = 2.5 / observed.size**0.5
    x = np.zeros(observed.shape)
    z = np.zeros(observed.shape)
    for _ in range(1500):
        b = x - z / beta
        residuals = (b - observed) * is_detected
        residuals *= min(1, delta / np.linalg.norm(residuals))
        y = np.where(is_detected, observed + residuals, np.clip(b, 0, bounds))
        left, singular_values, right = np.linalg.svd(y + z / beta, full_matrices=False)
        x = left * np.maximum(singular_values - 1 / beta, 0) @ right
        z -= 1.6 * beta * (x - y)
    return np.where(is_detected, observed, x)


def compute_relative_error(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize("shape", [(60, 30), (30, 60)])
@pytest.mark.parametrize(("boundary", "delta"), [*((name, 0) for name in BOUNDARIES), (None, 0), ("simple", 3)])
def test_solution_matches_the_reference_algorithm(shape, boundary, delta, monkeypatch):
    monkeypatch.setattr(admm, "_BLOCK_ROWS", 16)
    log_expression = simulate_log_expression(*shape)
    gene_bounds = compute_gene_bounds(log_expression, boundary)
    expected = run_reference_admm(log_expression, gene_bounds.bound, delta)
    for options, max_error in [({}, 1e-2), ({"tol": 1e-5, "max_iter": 1000}, 5e-4)]:
        solution = complete_block(log_expression, gene_bounds, delta=delta, **options)
        assert solution.converged
        assert compute_relative_error(solution.values, expected) < max_error


@pytest.mark.parametrize(("bound", "expected"), [(np.inf, 2), (1.5, 1.5)])
def test_one_missing_entry_matches_the_analytic_solution(bound, expected):
    # The nuclear norm of [[4, 2], [4, x]] decreases until x = 2, where the rank is one.
    log_expression = np.array([[4, 2], [4, 0]], np.float32)
    gene_bounds = compute_gene_bounds(log_expression, None)._replace(bound=np.full(2, bound))
    assert complete_block(log_expression, gene_bounds, tol=1e-5).values[1, 1] == pytest.approx(expected, abs=1e-3)


def test_solver_converges_quickly_and_reports_nonconvergence():
    log_expression = simulate_log_expression(300, 200)
    gene_bounds = compute_gene_bounds(log_expression, "sophisticated")
    assert complete_block(log_expression, gene_bounds, max_iter=30).converged
    solution = complete_block(log_expression, gene_bounds, max_iter=3)
    assert solution.n_iter == 3
    assert not solution.converged


@settings(derandomize=True, deadline=None, max_examples=60, database=None)
@given(
    arrays(np.float32, array_shapes(min_dims=2, max_dims=2, max_side=8), elements=st.sampled_from([0, 1, 2, 5, 4000])),
    st.sampled_from([*BOUNDARIES, None]),
)
def test_solution_keeps_nonzero_entries_and_satisfies_the_bounds(counts, boundary):
    log_expression = np.log10(counts + 1)
    gene_bounds = compute_gene_bounds(log_expression, boundary)
    values = complete_block(log_expression.copy(), gene_bounds).values
    assert np.array_equal(values[counts > 0], log_expression[counts > 0])
    assert ((values >= 0) & (values <= gene_bounds.bound + 1e-5))[counts == 0].all()


def test_blocks_are_the_selected_genes_per_population_and_the_rest():
    log_expression = simulate_log_expression(80, 60)
    log_expression[::2, 0] = 0
    populations = np.arange(80) % 2
    selected_mask = np.arange(60) < 24
    imputed = log_expression.copy()
    # In blocks this small, the default `tol` can stop almost 1% from the solution.
    assert impute_blocks(imputed, populations, selected_mask, "simple", tol=1e-4).converged.tolist() == [True] * 3
    assert not imputed[::2, 0].any()
    for index in (np.s_[::2, 1:24], np.s_[1::2, :24], np.s_[:, 24:]):
        block = log_expression[index]
        expected = run_reference_admm(block, compute_gene_bounds(block, "simple").bound)
        assert compute_relative_error(imputed[index], expected) < 0.01


def test_masked_entries_distinguish_the_boundaries():
    log_expression = simulate_log_expression(120, 300)
    original = log_expression.copy()
    errors = compute_boundary_errors(log_expression, np.zeros(120, int), np.ones(300, bool), np.random.default_rng(0))
    assert np.array_equal(log_expression, original)
    assert list(errors) == list(BOUNDARIES)
    assert len(set(errors.values())) == 3

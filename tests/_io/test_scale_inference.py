"""Scale inference, tested through `read_counts`."""

import numpy as np
import pytest
import scanpy as sc
from anndata import AnnData
from hypothesis import given, settings
from hypothesis import strategies as st
from synthetic import log_normalize_copy, simulate_populations, to_dense

from truecounts._io import read_counts

ADATA = simulate_populations()
COUNTS = to_dense(ADATA.X).astype(float)
TOTALS = COUNTS.sum(axis=1, keepdims=True)
LOG_EXPRESSION = np.log1p(COUNTS / TOTALS * 1e4)
CORRECTED_COUNTS = COUNTS * np.random.default_rng(0).uniform(0.8, 1, COUNTS.shape)
CONTINUOUS_VALUES = ADATA.layers["rates"] * (ADATA.layers["truth"] > 0)
SHALLOW_COUNTS = to_dense(simulate_populations(n_genes=1000, depth=500).X).astype(float)
IN_FIRST_THIRD = np.arange(150)[:, None] < 50

RECOVERABLE_VALUES = {
    "two target sums": np.log1p(COUNTS / TOTALS * np.where(IN_FIRST_THIRD, 1e3, 1e4)),
    "size factors": np.log2(1 + COUNTS / TOTALS * np.random.default_rng(0).lognormal(6, 0.3, (150, 1))),
    "CLR": np.log1p(COUNTS / np.exp(np.log1p(COUNTS).mean(axis=1, keepdims=True))),
    "raw and normalized cells": np.where(IN_FIRST_THIRD, COUNTS, COUNTS / TOTALS),
    "square root": np.sqrt(COUNTS / TOTALS * 1e4),
    "arcsinh": np.arcsinh(COUNTS / 5),
    "arcsinh of normalized counts": np.arcsinh(COUNTS / TOTALS * 1e4),
}
# Each case has the values, and the expected fragment of the error message.
INVALID_VALUES = {
    "logged twice": (np.log1p(LOG_EXPRESSION), "logged twice"),
    "normalized and logged twice": (
        np.log1p(LOG_EXPRESSION / LOG_EXPRESSION.sum(axis=1, keepdims=True) * 1e4),
        "logged twice",
    ),
    "scaled without centering": (LOG_EXPRESSION / LOG_EXPRESSION.std(axis=0).clip(1e-9), "gene by gene"),
    "counts scaled without centering": (COUNTS / COUNTS.std(axis=0).clip(1e-9), "gene by gene"),
    "CLR across cells": (np.log1p(COUNTS / np.exp(np.log1p(COUNTS).mean(axis=0))), "gene by gene"),
    "a third logged": (np.where(IN_FIRST_THIRD, LOG_EXPRESSION, COUNTS), "different scales"),
    "two bases": (np.where(IN_FIRST_THIRD, LOG_EXPRESSION, LOG_EXPRESSION / np.log(2)), "different scales"),
    "one cell logged": (np.vstack([*[COUNTS] * 6, LOG_EXPRESSION[:1]]), "different scales"),
    "one cell not logged": (np.vstack([*[LOG_EXPRESSION] * 6, COUNTS[:1], LOG_EXPRESSION]), "different scales"),
    "a third in TPM": (np.where(IN_FIRST_THIRD, COUNTS * np.geomspace(0.1, 50, 200), COUNTS), "different scales"),
}
FRACTIONAL_COUNTS = {
    "all cells corrected": CORRECTED_COUNTS,
    "a third corrected": np.where(IN_FIRST_THIRD, CORRECTED_COUNTS, COUNTS),
    "ambient profile subtracted": SHALLOW_COUNTS - 0.02 * (SHALLOW_COUNTS > 0) * SHALLOW_COUNTS.mean(axis=0),
}


@settings(derandomize=True, deadline=None, max_examples=25)
@given(st.sampled_from([None, 1.0, 1e3, 1e4, 1e6]), st.sampled_from([None, 2, 10]), st.booleans())
def test_counts_are_recovered_without_valid_hint(total, base, has_stale_hint):
    adata = log_normalize_copy(ADATA, total, base)
    adata.uns = {"log1p": {"base": 3}} if has_stale_hint else {}
    counts = read_counts(adata)
    assert counts.scale.name == {None: "log1p", 2: "log2p1", 10: "log10p1"}[base]
    np.testing.assert_array_equal(to_dense(counts.take()), COUNTS)
    np.testing.assert_allclose(counts.depth, TOTALS[:, 0], rtol=1e-5)
    assert read_counts(adata, input_scale=counts.scale.name).scale == counts.scale


def test_nonstandard_log_base_is_read_from_uns():
    counts = read_counts(log_normalize_copy(ADATA, base=3))
    np.testing.assert_array_equal(to_dense(counts.take()), COUNTS)


@pytest.mark.parametrize("case", RECOVERABLE_VALUES)
def test_depth_is_total_of_recovered_counts(case):
    counts = read_counts(AnnData(RECOVERABLE_VALUES[case].astype(np.float32)))
    np.testing.assert_array_equal(to_dense(counts.take()), COUNTS)
    np.testing.assert_array_equal(counts.depth, TOTALS[:, 0])


@pytest.mark.parametrize("uns", [{}, {"log1p": {"base": None}}])
@pytest.mark.parametrize("case", INVALID_VALUES)
def test_invalid_values_are_rejected_with_their_cause(case, uns):
    values, cause = INVALID_VALUES[case]
    with pytest.raises(ValueError, match=cause):
        read_counts(AnnData(values.astype(np.float32), uns=uns))


@pytest.mark.parametrize("case", FRACTIONAL_COUNTS)
def test_corrected_counts_are_read_as_fractional_counts(case):
    values = FRACTIONAL_COUNTS[case]
    counts = read_counts(AnnData(values))
    assert (counts.scale.name, counts.scale.content) == ("counts", "fractional")
    np.testing.assert_allclose(counts.depth, values.sum(axis=1))


def test_depth_of_corrected_counts_is_recovered_after_normalization():
    # The bound applies to every cell, so each cell needs many rarely detected genes.
    counts = to_dense(simulate_populations(n_genes=6000, depth=3000).X)
    values = counts * np.random.default_rng(0).uniform(0.8, 1, counts.shape)
    depth_ratios = read_counts(log_normalize_copy(AnnData(values))).depth / values.sum(axis=1)
    np.testing.assert_allclose(depth_ratios, 1 / 0.9, rtol=0.07)


def test_depth_is_recovered_from_unnormalized_logarithms():
    counts = read_counts(AnnData(ADATA.X.log1p()))
    np.testing.assert_allclose(counts.depth, TOTALS[:, 0])


def test_counts_are_recovered_from_rounded_logarithms():
    assert read_counts(sc.datasets.pbmc68k_reduced(), use_raw=True).scale.is_discrete


@pytest.mark.parametrize("decimals", [1, 2, 8])
def test_rounded_continuous_values_are_not_read_as_counts(decimals):
    scale = read_counts(AnnData(np.round(ADATA.layers["rates"].astype(float), decimals))).scale
    assert (scale.name, scale.is_discrete) == ("linear", False)


@pytest.mark.parametrize("base", [None, 2])
@pytest.mark.parametrize("decimals", [1, 2])
def test_rounded_continuous_values_are_read_identically_after_log1p(decimals, base):
    linear = AnnData(np.round(ADATA.layers["rates"], decimals).astype(np.float32))
    expected = read_counts(linear, input_scale="linear")
    logged = linear.copy()
    sc.pp.log1p(logged, base=base)
    actual = read_counts(logged)
    assert actual.scale.content == expected.scale.content == "continuous"
    np.testing.assert_allclose(actual.depth, expected.depth, rtol=1e-4)


def test_logarithms_of_continuous_values_require_their_base():
    adata = AnnData(np.log2(1 + CONTINUOUS_VALUES))
    with pytest.raises(ValueError, match=r"unknown base.*input_scale"):
        read_counts(adata)
    assert read_counts(adata, input_scale="log2p1").scale.name == "log2p1"
    adata.uns["log1p"] = {"base": 2}
    assert read_counts(adata).scale.name == "log2p1"


def test_partial_recovery_on_few_genes_suggests_counts_layer():
    adata = simulate_populations(n_genes=30, depth=3000)
    lacks_small_counts = np.arange(150) % 3 == 0
    adata.X = adata.layers["truth"] + np.float32(11) * lacks_small_counts[:, None]
    with pytest.raises(ValueError, match=r"few genes.*`layer=`"):
        read_counts(log_normalize_copy(adata))


def test_continuous_values_are_invariant_to_their_unit():
    from_small_values = read_counts(AnnData(CONTINUOUS_VALUES * 3)).take()
    from_large_values = read_counts(AnnData(CONTINUOUS_VALUES * 700)).take()
    np.testing.assert_allclose(to_dense(from_small_values), to_dense(from_large_values), rtol=1e-5)

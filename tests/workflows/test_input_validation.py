"""Run every function that reads expression on one table of inputs."""

import sys
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from types import SimpleNamespace

import anndata as ad
import dask.array as da
import numpy as np
import pandas as pd
import pytest
import zarr
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse
from sklearn.metrics import adjusted_rand_score
from synthetic import log_normalize_copy, simulate_populations, to_dense
from threadpoolctl import threadpool_limits

import truecounts as tc
from truecounts._io import BlockMatrix

pytestmark = [
    pytest.mark.filterwarnings("ignore::anndata.ImplicitModificationWarning"),
    pytest.mark.filterwarnings("ignore:.*names are not unique"),
    pytest.mark.filterwarnings("ignore:.*[Zz]arr"),
]

N_CELLS = 72
N_GENES = 90


def make_baseline():
    """Return the input that all cases modify: CSR counts in memory, with three labeled populations."""
    adata = simulate_populations((30, 24, 18), N_GENES, depth=400, effect=2.5)
    return ad.AnnData(adata.X, obs=adata.obs, var=adata.var)


def make_runner(function, slot, key, **fixed_options):
    """Return a function that calls `function` in place, and returns the field `adata.<slot>[key]` as an array."""

    def run_function(adata, **options):
        function(adata, **fixed_options, **options)
        values = getattr(adata, slot)[key]
        return pd.Categorical(np.asarray(values)).codes if slot == "obs" else to_dense(values)

    return run_function


def run_benchmark(adata, **options):
    return tc.tl.benchmark(adata, **options).drop(columns="seconds").select_dtypes("number").abs().to_numpy()


def sample_from_estimate(adata, **options):
    estimate = tc.sim.estimate(adata, groupby="label", **options)
    return to_dense(tc.sim.groups(n_cells=20, params=estimate, rng=0).X)


def sample_from_twin(adata, **options):
    return to_dense(tc.sim.like(adata, groupby="label", rng=0, **options).X)


FUNCTIONS = {
    "cluster": make_runner(tc.tl.consensus_cluster, "obs", "consensus"),
    "cluster nmf": make_runner(tc.tl.consensus_cluster, "obs", "consensus", method="nmf", n_clusters=3),
    "cluster snn": make_runner(tc.tl.consensus_cluster, "obs", "consensus", method="snn"),
    "test clusters": make_runner(tc.tl.test_clusters, "obs", "label_tested", groupby="label"),
    "impute": make_runner(tc.pp.impute_pblr, "layers", "pblr"),
    "impute admm": make_runner(tc.pp.impute_pblr, "layers", "pblr", method="admm", groupby="label"),
    "denoise": make_runner(tc.pp.denoise, "layers", "denoised", groupby="label"),
    "coexpression": make_runner(tc.tl.coexpression, "varp", "coexpression", groupby="label"),
    "spearman": make_runner(tc.tl.coexpression, "varp", "coexpression", method="spearman"),
    "benchmark": run_benchmark,
    "estimate": sample_from_estimate,
    "twin": sample_from_twin,
}
CORRELATION_FUNCTIONS = {"coexpression", "spearman"}
parametrize_functions = pytest.mark.parametrize("name", FUNCTIONS)


@cache
def get_baseline_result(name):
    return FUNCTIONS[name](make_baseline())


# An input case is a function that takes a temporary directory and returns an AnnData.


def make_matrix_case(convert):
    """Return a case whose matrix is `convert(baseline.X)`."""

    def build_adata(_directory):
        adata = make_baseline()
        matrix = convert(adata.X)
        return ad.AnnData(matrix, obs=adata.obs.iloc[: matrix.shape[0]], var=adata.var.iloc[: matrix.shape[1]])

    return build_adata


def make_entry_case(index, value):
    """Return a dense case with `X[index]` set to `value`, or to `value(X)` if that is callable."""

    def set_entries(matrix):
        dense = to_dense(matrix)
        dense[index] = value(dense) if callable(value) else value
        return dense

    return make_matrix_case(set_entries)


def make_label_case(convert):
    """Return a case whose labels are `convert(codes)`."""

    def build_adata(_directory):
        adata = make_baseline()
        adata.obs["label"] = convert(adata.obs["label"].cat.codes.to_numpy())
        return adata

    return build_adata


def make_name_case(gene_template, cell_template):
    """Return a case whose gene and cell names are the templates, formatted with their index."""

    def build_adata(_directory):
        adata = make_baseline()
        adata.var_names = [gene_template.format(index) for index in range(N_GENES)]
        adata.obs_names = [cell_template.format(index) for index in range(N_CELLS)]
        return adata

    return build_adata


def make_file_case(convert, read):
    """Return a case that writes the matrix `convert(baseline.X)` to files, and opens one with `read(directory)`."""

    def build_adata(directory):
        adata = make_matrix_case(convert)(directory)
        adata.write_h5ad(directory / "cells.h5ad")
        adata.write_zarr(directory / "cells.zarr")
        return read(directory)

    return build_adata


def read_backed(directory):
    return ad.read_h5ad(directory / "cells.h5ad", backed="r")


def read_lazy_matrix(directory):
    adata = make_baseline()
    adata.X = ad.experimental.read_elem_lazy(zarr.open_group(directory / "cells.zarr", mode="r")["X"])
    return adata


def read_lazy_adata(directory):
    return ad.experimental.read_lazy(directory / "cells.zarr")


def make_adata_without_x():
    baseline = make_baseline()
    return ad.AnnData(obs=baseline.obs, var=baseline.var, layers={"counts": baseline.X})


def to_noncanonical_csr(matrix):
    """Store each value as two summands and a zero, with the columns of each row in reverse order."""
    order = np.lexsort((-matrix.indices, matrix.tocoo().row))
    data = np.column_stack([matrix.data - 1, np.ones(matrix.nnz), np.zeros(matrix.nnz)])[order].ravel()
    indices = np.repeat(matrix.indices[order], 3)
    return sparse.csr_matrix((data.astype(np.float32), indices, 3 * matrix.indptr), matrix.shape)


def to_int64_indices(matrix):
    matrix = sparse.csr_array(matrix)
    matrix.indices = matrix.indices.astype(np.int64)
    matrix.indptr = matrix.indptr.astype(np.int64)
    return matrix


def set_read_only(matrix):
    arrays = [matrix.data, matrix.indices, matrix.indptr] if sparse.issparse(matrix) else [matrix]
    for array in arrays:
        array.flags.writeable = False
    return matrix


EQUIVALENT_INPUTS = {
    "dense": make_matrix_case(to_dense),
    "Fortran order": make_matrix_case(lambda x: np.asfortranarray(to_dense(x))),
    "CSC": make_matrix_case(sparse.csc_matrix),
    "64-bit indices": make_matrix_case(to_int64_indices),
    "uint16": make_matrix_case(lambda x: x.astype(np.uint16)),
    "float64": make_matrix_case(lambda x: x.astype(np.float64)),
    "float16": make_matrix_case(lambda x: to_dense(x).astype(np.float16)),
    "read-only sparse": make_matrix_case(set_read_only),
    "read-only dense": make_matrix_case(lambda x: set_read_only(to_dense(x))),
    "unsorted, duplicates, stored zeros": make_matrix_case(to_noncanonical_csr),
    "view": lambda _: ad.concat([make_baseline(), make_baseline()], index_unique="-")[:N_CELLS],
    "backed": make_file_case(sparse.csr_matrix, read_backed),
    "backed dense": make_file_case(to_dense, read_backed),
    "backed CSC": make_file_case(sparse.csc_matrix, read_backed),
    "zarr through dask": make_file_case(sparse.csr_matrix, read_lazy_matrix),
    "dask, sparse chunks": make_matrix_case(lambda x: da.from_array(x, chunks=(25, -1), asarray=False)),
    "dask, dense tiles": make_matrix_case(lambda x: da.from_array(to_dense(x), chunks=(40, 50))),
    "read_lazy": make_file_case(sparse.csr_matrix, read_lazy_adata),
    "duplicate names": make_name_case("gene", "cell"),
    "non-ASCII names": make_name_case("IFN-γ/{}", "細胞{}"),  # noqa: RUF001
    "integer labels": make_label_case(lambda codes: codes * 10),
    "nullable string labels": make_label_case(lambda codes: pd.array([f"t{code}" for code in codes], "string")),
    "labels with a slash": make_label_case(lambda codes: pd.Categorical([f"CD4/{code}" for code in codes])),
    "unused categories": make_label_case(lambda codes: pd.Categorical(codes * 2, range(9))),
}

EDGE_CASES = {
    "boolean labels": make_label_case(lambda codes: codes > 0),
    "one population": make_label_case(lambda codes: ["all"] * len(codes)),
    "a population of one cell": make_label_case(lambda codes: np.append(9, codes[1:])),
    "genes subset after normalization": lambda _: log_normalize_copy(make_baseline())[:, :50].copy(),
    "log base 10": lambda _: log_normalize_copy(make_baseline(), base=10),
    "float16 logarithms": make_matrix_case(
        lambda _: to_dense(log_normalize_copy(make_baseline()).X).astype(np.float16)
    ),
    "fractional counts": make_matrix_case(lambda x: to_dense(x) * np.random.default_rng(0).uniform(0.8, 1, x.shape)),
    "one cell": make_matrix_case(lambda x: x[:1]),
    "3 cells": make_matrix_case(lambda x: x[:3]),
    "12 cells": make_matrix_case(lambda x: x[:12]),
    "one gene": make_matrix_case(lambda x: x[:, :1]),
    "2 genes": make_matrix_case(lambda x: x[:, :2]),
    "identical cells": make_matrix_case(lambda x: x[[0] * 40]),
    "no zeros": make_matrix_case(lambda x: to_dense(x) + 1),
    "empty cells": make_entry_case(np.s_[:3], 0),
    "undetected genes": make_entry_case(np.s_[:, :5], 0),
    "a single count": make_matrix_case(lambda x: to_dense(sparse.coo_array(([1], ([3], [4])), x.shape, x.dtype))),
    "a cell 1,000 times as deep": make_entry_case(0, lambda x: 1000 * x[0]),
    "a gene with half of all counts": make_entry_case(np.s_[:, 0], lambda x: x.sum(axis=1)),
}
# The unrestricted functions must accept every edge case. The others may reject those with insufficient data.
UNRESTRICTED_FUNCTIONS = {"cluster", "impute", "denoise"}
INSUFFICIENT_DATA = {"one cell", "3 cells", "12 cells", "one gene", "2 genes", "identical cells", "a single count"}

# Each entry has the case, and the expected fragment of the error message.
INVALID_INPUTS = {
    "negative": (make_matrix_case(lambda x: to_dense(x) - 0.5), "negative"),
    "NaN": (make_entry_case((70, 3), np.nan), "NaN"),
    "infinite": (make_entry_case((70, 3), np.inf), "infinite"),
    "logged twice": (make_matrix_case(lambda _: log_normalize_copy(make_baseline()).X.log1p()), "logged twice"),
    "no cells": (make_matrix_case(lambda x: x[:0]), "empty"),
    "no genes": (make_matrix_case(lambda x: x[:, :0]), "empty"),
    "no X": (lambda _: make_adata_without_x(), "counts"),
}


def list_field_names(adata):
    return [sorted(map(str, getattr(adata, slot))) for slot in ("obs", "var", "uns", "layers", "obsm", "varm", "varp")]


def copy_sparse_buffers(matrix):
    return [np.array(matrix.data), np.array(matrix.indices)] if sparse.issparse(matrix) else []


def get_raising_module(error):
    """Return the name of the module in which `error` was raised."""
    traceback = error.__traceback__
    while traceback.tb_next:
        traceback = traceback.tb_next
    return traceback.tb_frame.f_globals["__name__"]


@parametrize_functions
@pytest.mark.parametrize("case", EQUIVALENT_INPUTS)
def test_equivalent_input_gives_baseline_result(name, case, tmp_path):
    adata = EQUIVALENT_INPUTS[case](tmp_path)
    original_buffers = copy_sparse_buffers(adata.X)
    np.testing.assert_allclose(FUNCTIONS[name](adata), get_baseline_result(name), rtol=2e-3, atol=1e-4)
    np.testing.assert_equal(copy_sparse_buffers(adata.X), original_buffers)
    if adata.isbacked:
        adata.file.close()


@parametrize_functions
@pytest.mark.parametrize("container", [sparse.csr_matrix, lambda values: da.from_array(values, chunks=(25, -1))])
def test_non_gene_features_are_ignored_and_copied(name, container):
    baseline = make_baseline()
    other_features = np.random.default_rng(0).normal(0, 3000, (N_CELLS, 4)).astype(np.float32)
    adata = ad.AnnData(container(np.hstack([to_dense(baseline.X), other_features])), obs=baseline.obs)
    adata.var["feature_types"] = ["Gene Expression"] * N_GENES + ["Antibody Capture", "CRISPR Guide Capture"] * 2
    result = FUNCTIONS[name](adata)
    if name.startswith(("impute", "denoise")):
        np.testing.assert_array_equal(result[:, N_GENES:], other_features)
    expected = get_baseline_result(name)
    np.testing.assert_allclose(result[tuple(map(slice, expected.shape))], expected, rtol=2e-3, atol=1e-4)


@pytest.mark.parametrize("name", sorted(set(FUNCTIONS) - CORRELATION_FUNCTIONS - {"estimate", "twin"}))
def test_random_state_and_use_raw_none_are_accepted(name):
    results = [FUNCTIONS[name](make_baseline(), rng=np.random.RandomState(1), use_raw=None) for _ in range(2)]
    np.testing.assert_array_equal(*results)


@parametrize_functions
def test_mudata_error_lists_modalities(name):
    with pytest.raises(TypeError, match=r"modality.*'rna'"):
        FUNCTIONS[name](SimpleNamespace(mod={"rna": make_baseline()}))


@parametrize_functions
def test_layer_is_read_if_x_is_none(name):
    result = FUNCTIONS[name](make_adata_without_x(), layer="counts")
    np.testing.assert_allclose(result, get_baseline_result(name), rtol=1e-5)


@parametrize_functions
@pytest.mark.parametrize("case", EDGE_CASES)
def test_edge_case_gives_finite_result_or_validation_error(name, case):
    adata = EDGE_CASES[case](None)
    original_fields = list_field_names(adata)
    try:
        result = FUNCTIONS[name](adata)
    except ValueError as error:
        validation_error = error
    else:
        assert np.isfinite(result).all()
        assert result.min(initial=0) >= (-1 if name in CORRELATION_FUNCTIONS else 0)
        return
    assert name not in UNRESTRICTED_FUNCTIONS
    assert case in INSUFFICIENT_DATA, validation_error
    assert get_raising_module(validation_error).startswith("truecounts")
    assert str(validation_error).endswith(".")
    assert list_field_names(adata) == original_fields


@parametrize_functions
@pytest.mark.parametrize("case", INVALID_INPUTS)
def test_invalid_input_is_rejected_and_not_modified(name, case):
    if name == "spearman" and case in ("negative", "logged twice"):
        pytest.skip("Ranks are defined on any layer, including scaled ones.")
    build_adata, message = INVALID_INPUTS[case]
    adata = build_adata(None)
    original_fields = list_field_names(adata)
    with pytest.raises(ValueError, match=message):
        FUNCTIONS[name](adata)
    assert list_field_names(adata) == original_fields


@parametrize_functions
def test_result_is_repeatable_and_can_be_saved(name, tmp_path):
    adata = make_baseline()
    for _ in range(2):
        np.testing.assert_array_equal(FUNCTIONS[name](adata), get_baseline_result(name))
    adata.write_h5ad(tmp_path / "cells.h5ad")
    adata.write_zarr(tmp_path / "cells.zarr")
    assert list_field_names(ad.read_h5ad(tmp_path / "cells.h5ad")) == list_field_names(adata)
    assert list_field_names(ad.read_zarr(tmp_path / "cells.zarr")) == list_field_names(adata)


@parametrize_functions
def test_call_on_view_does_not_modify_parent(name):
    parent = make_baseline()
    original_fields = list_field_names(parent)
    FUNCTIONS[name](parent[:60])
    assert list_field_names(parent) == original_fields


@parametrize_functions
def test_interrupt_in_any_pass_leaves_adata_unchanged(name, monkeypatch):
    iter_results = BlockMatrix._iter_results

    def interrupt_or_iter_results(*arguments):
        nonlocal n_passes
        n_passes += 1
        if n_passes == interrupted_pass:
            raise KeyboardInterrupt
        return iter_results(*arguments)

    monkeypatch.setattr(BlockMatrix, "_iter_results", interrupt_or_iter_results)
    for interrupted_pass in range(1, 6):
        adata = make_baseline()
        n_passes = 0
        try:
            FUNCTIONS[name](adata)
        except KeyboardInterrupt:
            assert list_field_names(adata) == list_field_names(make_baseline())
        else:
            assert n_passes < interrupted_pass
    monkeypatch.undo()
    np.testing.assert_array_equal(FUNCTIONS[name](make_baseline()), get_baseline_result(name))


@parametrize_functions
def test_result_does_not_depend_on_thread_count(name):
    # The matrix is large enough for BLAS to use several threads.
    adata = simulate_populations((150, 120, 90), 300, depth=600, effect=2.5)
    results = []
    for n_threads in 1, 3:
        with threadpool_limits(n_threads):
            results.append(FUNCTIONS[name](ad.AnnData(adata.X, obs=adata.obs, var=adata.var)))
    np.testing.assert_array_equal(*results)


@parametrize_functions
def test_concurrent_calls_give_baseline_result(name):
    inputs = [make_baseline() for _ in range(4)]
    original_interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-4)
    try:
        with ThreadPoolExecutor(4) as pool:
            results = list(pool.map(FUNCTIONS[name], inputs))
    finally:
        sys.setswitchinterval(original_interval)
    for result in results:
        np.testing.assert_allclose(result, get_baseline_result(name), rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize(
    "name", ["cluster", "cluster snn", "impute", "impute admm", "denoise", *sorted(CORRELATION_FUNCTIONS)]
)
@settings(derandomize=True, deadline=None, max_examples=5)
@given(cells=st.permutations(range(N_CELLS)), genes=st.permutations(range(N_GENES)))
def test_permuting_cells_and_genes_permutes_result(name, cells, genes):
    result = FUNCTIONS[name](make_baseline()[cells, genes].copy())
    if result.ndim == 1:
        assert adjusted_rand_score(result, get_baseline_result(name)[cells]) == 1
    else:
        rows = genes if name in CORRELATION_FUNCTIONS else cells
        expected = get_baseline_result(name)[rows][:, genes]
        assert np.linalg.norm(result - expected) < 0.01 * np.linalg.norm(expected)


@pytest.mark.parametrize("name", sorted(UNRESTRICTED_FUNCTIONS))
@settings(derandomize=True, deadline=None, max_examples=40)
@given(st.integers(1, 40), st.integers(1, 30), st.floats(-4, 12), st.floats(0, 4), st.integers(0, 99))
def test_arbitrary_counts_give_finite_result(name, n_cells, n_genes, log_mean, log_std, seed):
    rng = np.random.default_rng(seed)
    counts = rng.poisson(rng.lognormal(log_mean, log_std, (n_cells, n_genes)))
    counts *= rng.random((n_cells, n_genes)) < 0.7
    counts[0, 0] += 1
    adata = ad.AnnData(counts)
    adata.obs["label"] = rng.integers(3, size=n_cells)
    result = FUNCTIONS[name](adata)
    assert np.isfinite(result).all()
    assert result.min() >= 0

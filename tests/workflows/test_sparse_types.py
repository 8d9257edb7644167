"""Results have the sparse class of the input, and do not depend on the class that scikit-learn returns."""

from functools import partial

import dask.array as da
import numpy as np
import pytest
import sklearn
from scipy import sparse
from synthetic import to_dense
from threadpoolctl import threadpool_limits

import truecounts as tc

parametrize_sparse_classes = pytest.mark.parametrize("sparse_class", [sparse.csr_array, sparse.csr_matrix])
parametrize_dask = pytest.mark.parametrize("use_dask", [False, True], ids=["memory", "dask"])


def make_simulation(sparse_class, *, use_dask):
    """Return a simulation whose `X` and true counts are of `sparse_class`, or have dask chunks of that class."""

    def convert_matrix(matrix):
        matrix = sparse_class(matrix)
        return da.from_array(matrix, chunks=(40, -1), asarray=False) if use_dask else matrix

    adata = tc.sim.groups(90, 120, rng=0)
    adata.X = convert_matrix(adata.X)
    adata.layers["true_counts"] = convert_matrix(adata.layers["true_counts"])
    return adata


def assert_sparse_class(matrix, sparse_class, *, is_lazy):
    """Assert that `matrix`, or else its dask metadata and each chunk, is of `sparse_class` with 32-bit indices."""
    assert isinstance(matrix, da.Array) == is_lazy
    blocks = [matrix]
    if is_lazy:
        assert type(matrix._meta) is sparse_class
        blocks = [chunk.compute() for chunk in matrix.to_delayed().ravel()]
    for block in blocks:
        assert type(block) is sparse_class
        assert block.indices.dtype == block.indptr.dtype == np.int32


@parametrize_sparse_classes
@parametrize_dask
@pytest.mark.parametrize("lazy", [False, True], ids=["eager", "lazy"])
@pytest.mark.parametrize("impute", [tc.pp.impute_pblr, tc.pp.denoise])
def test_imputed_layer_has_sparse_class_of_input(impute, lazy, use_dask, sparse_class):
    adata = make_simulation(sparse_class, use_dask=use_dask)
    impute(adata, groupby="group", key_added="imputed", mask_var=np.arange(adata.n_vars) < 10, lazy=lazy)
    assert_sparse_class(adata.layers["imputed"], sparse_class, is_lazy=lazy)


@parametrize_sparse_classes
@parametrize_dask
def test_observed_layer_has_sparse_class_of_input(use_dask, sparse_class):
    adata = make_simulation(sparse_class, use_dask=use_dask)
    tc.sim.observe(adata, noise=tc.sim.Dropout(), rng=0)
    assert_sparse_class(adata.layers["observed"], sparse_class, is_lazy=use_dask)


@parametrize_sparse_classes
@parametrize_dask
def test_coexpression_has_sparse_class_of_input(use_dask, sparse_class):
    adata = make_simulation(sparse_class, use_dask=use_dask)
    tc.tl.coexpression(adata, n_top_genes=20)
    for key in "coexpression", "coexpression_errors", "coexpression_zscores":
        assert_sparse_class(adata.varp[key], sparse_class, is_lazy=False)


def run_benchmark(simulate):
    return tc.tl.benchmark(simulate(120, 150, rng=0), methods="pblr")["value"]


def cluster_across_batches():
    adata = tc.sim.groups(150, 150, batches=2, rng=0)
    tc.tl.consensus_cluster(adata, batch_key="batch")
    return np.column_stack([adata.obs["consensus"].cat.codes, adata.obsm["X_consensus"]])


def compute_label_metrics():
    adata = tc.sim.groups(90, 120, batches=2, rng=0)
    adata.obsm["X_pca"] = np.log1p(to_dense(adata.X[:, :10]))
    return [tc.metrics.ari(adata, labels="batch"), tc.metrics.nmi(adata, labels="batch"), *tc.metrics.lisi(adata)]


def compute_realism():
    return tc.metrics.realism(tc.sim.groups(90, 120, rng=0), tc.sim.groups(90, 120, rng=1))


SKLEARN_CALLERS = {
    "benchmark on groups": partial(run_benchmark, tc.sim.groups),
    "benchmark on a trajectory": partial(run_benchmark, tc.sim.trajectory),
    "clustering with batches": cluster_across_batches,
    "ari, nmi and lisi": compute_label_metrics,
    "realism": compute_realism,
}


@pytest.mark.skipif("sparse_interface" not in sklearn.get_config(), reason="scikit-learn lacks `sparse_interface`.")
@pytest.mark.parametrize("case", SKLEARN_CALLERS)
def test_result_does_not_depend_on_sklearn_sparse_interface(case):
    with sklearn.config_context(sparse_interface="spmatrix"):
        expected = SKLEARN_CALLERS[case]()
    # The setting is thread-local, and a limit of one thread keeps all calls in this thread.
    with sklearn.config_context(sparse_interface="sparray"), threadpool_limits(1):
        actual = SKLEARN_CALLERS[case]()
    np.testing.assert_array_equal(actual, expected)

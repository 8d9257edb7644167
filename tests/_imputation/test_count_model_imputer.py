import pickle

import numpy as np
import pytest
from sklearn.exceptions import ConvergenceWarning
from synthetic import simulate_populations

import truecounts as tc
from truecounts._count_model import optimizer
from truecounts._imputation.count_model_imputer import CountModelImputer, CountModelOptions
from truecounts._io import read_counts, read_covariates, read_labels


@pytest.mark.parametrize("function", [tc.pp.impute_pblr, tc.pp.denoise])
def test_unconverged_fit_warns_at_call_site(monkeypatch, function):
    monkeypatch.setattr(optimizer, "MAX_ITER", 1)
    adata = simulate_populations()
    with pytest.warns(ConvergenceWarning, match=r"did not converge on X \(n_iter=2\)") as caught:
        function(adata, groupby="label", key_added="result")
    assert [warning.filename for warning in caught] == [__file__]
    assert not adata.uns["result"]["converged"]
    assert adata.uns["result"]["n_iter"] == 2


def test_pickled_imputer_contains_no_cell_arrays():
    pickle_sizes = []
    for n_cells in (200, 5000):
        adata = simulate_populations((n_cells // 2, n_cells // 2), 100)
        counts = read_counts(adata)
        options = CountModelOptions(read_covariates(adata, None), min_value=None)
        groups = read_labels(adata, "label").codes
        imputer, cell_arrays = CountModelImputer.fit(counts, groups, options, np.random.default_rng(0))
        pickled = pickle.dumps(imputer)
        pickle_sizes.append(len(pickled))
        expected = imputer.predict(counts.take(), *cell_arrays.values())
        np.testing.assert_array_equal(pickle.loads(pickled).predict(counts.take(), *cell_arrays.values()), expected)
    assert pickle_sizes[1] - pickle_sizes[0] < 4800  # Less than one byte for each additional cell.


@pytest.mark.parametrize("parameter", ["groupby", "covariates"])
def test_too_many_labels_are_rejected(parameter):
    adata = simulate_populations((1001,), 20)
    adata.obs["barcode"] = adata.obs_names
    with pytest.raises(ValueError, match=f"`{parameter}` has 1,001 labels"):
        tc.pp.impute_pblr(adata, **{"groupby": "label", parameter: "barcode"})

import numpy as np
import pytest
import scanpy as sc
from plot_helpers import GENES

import truecounts as tc
from truecounts.pl._expression import ExpressionPair


@pytest.mark.parametrize("impute", [tc.pp.impute_pblr, tc.pp.denoise])
def test_normalizing_after_imputation_does_not_change_the_values(adata, impute):
    impute(adata, groupby="group", key_added="result")
    expected = ExpressionPair.from_imputation(adata, GENES, "result")
    sc.pp.normalize_total(adata)
    sc.pp.log1p(adata)
    actual = ExpressionPair.from_imputation(adata, GENES, "result")
    np.testing.assert_allclose(actual.observed, expected.observed, rtol=1e-5)
    np.testing.assert_allclose(actual.estimated, expected.estimated, rtol=1e-5)

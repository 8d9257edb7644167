import numpy as np
import pandas as pd
import pytest
from scipy import sparse

from truecounts._stats import correlate_columns


@pytest.mark.parametrize("method", ["pearson", "spearman"])
@pytest.mark.parametrize("container", [np.asarray, sparse.csr_matrix, sparse.csr_array])
@pytest.mark.parametrize("offset", [0.0, -2.0])
def test_correlations_over_several_blocks_match_pandas(method, container, offset):
    rng = np.random.default_rng(0)
    values = rng.poisson(rng.gamma(1, 1, (9000, 1)), (9000, 6)) + offset
    values[:, 2] = 0.1
    expected = pd.DataFrame(values).corr(method).fillna(0).to_numpy().copy()
    expected[2, 2] = 1
    np.testing.assert_allclose(correlate_columns(container(values), method), expected, atol=1e-12)

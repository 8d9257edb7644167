import numpy as np
import pytest
from synthetic import log_normalize_copy, simulate_populations

import truecounts as tc
from truecounts._io import read_counts

TRANSFORMS = {
    "unchanged": lambda adata: adata,
    "log-normalized": log_normalize_copy,
    "subset": lambda adata: adata[20:, :120],
}


@pytest.mark.parametrize("mask", [None, np.arange(200) < 4])
@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("impute", [tc.pp.impute_pblr, tc.pp.denoise])
def test_copy_of_imputed_layer_is_detected(impute, transform, mask):
    adata = impute(simulate_populations(), groupby="label", key_added="pblr", mask_var=mask, copy=True)
    adata.X = adata.layers["pblr"].copy()
    with pytest.raises(ValueError, match="contains imputed values") as error:
        read_counts(TRANSFORMS[transform](adata))
    assert "pblr" not in str(error.value)
    assert read_counts(log_normalize_copy(adata), "truth").scale.is_discrete

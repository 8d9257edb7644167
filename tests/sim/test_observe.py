import pytest

import truecounts as tc
from truecounts.sim import Dropout


def test_layers_from_one_seed_are_independent_replicates():
    adata = tc.sim.groups(100, 300, rng=0)
    for key in ("first", "second"):
        tc.sim.observe(adata, noise=Dropout(), key_added=key, rng=0)
    assert (adata.layers["first"] != adata.X).nnz > 0
    assert (adata.layers["first"] != adata.layers["second"]).nnz > 0
    assert adata.layers["first"].nnz == pytest.approx(adata.X.nnz, rel=0.02)
    assert tc.get.true_dropout(adata, layer="first").equals(tc.get.true_dropout(adata))


def test_invalid_arguments_raise_and_write_no_layer():
    adata = tc.sim.groups(100, 300, rng=0)
    with pytest.raises(ValueError, match="overwrite the truth"):
        tc.sim.observe(adata, noise=Dropout(), key_added="true_counts")
    with pytest.raises(ValueError, match="zero_share"):
        tc.sim.observe(adata, noise=Dropout(zero_share=0.01))
    assert "observed" not in adata.layers

import anndata as ad
import pytest

import truecounts as tc


def test_nmi_and_ari_match_known_values():
    adata = ad.AnnData(obs={"consensus": [0, 0, 1, 2], "group": ["a/b", "a/b", "é", "é"]})
    # The entropy is 1.5 bits for the clusters and 1 bit for the groups, and the mutual information is 1 bit.
    assert tc.metrics.nmi(adata) == pytest.approx(1 / 1.25)
    # Of six pairs, one shares a cluster, two share a group, and one shares both.
    assert tc.metrics.ari(adata) == pytest.approx((1 - 2 / 6) / (1.5 - 2 / 6))

import numpy as np
from anndata import AnnData

from truecounts._io import read_counts
from truecounts._io.size_factors import estimate_size_factors


def test_dominant_gene_and_markers_do_not_bias_the_size_factors():
    rng = np.random.default_rng(0)
    depths = rng.lognormal(0, 0.3, 2000)
    groups = np.arange(2000) % 2
    rates = np.full((2, 201), 10.0)
    rates[0, :20] = rates[1, 20:40] = 80
    rates[1, 200] = 5000
    counts = rng.poisson(depths[:, None] * rates[groups] * rng.gamma(4, 1 / 4, (2000, 201)))
    log_ratios = np.log(estimate_size_factors(read_counts(AnnData(counts))).values / depths)
    assert abs(log_ratios[groups == 0].mean() - log_ratios[groups == 1].mean()) < 0.03

import numpy as np
import pytest
from scipy import integrate, special, stats

from truecounts._count_model import tables

NO_DROPOUT = np.array([tables.NO_DROPOUT])


def test_tables_without_dropout_match_negative_binomial():
    means = np.exp(tables.LOG_MEANS[:140])
    sizes = 1 / tables.DISPERSIONS[:, None]
    log_zero_probability = tables.tabulate_log_zero_probability(NO_DROPOUT)[0, :, :140]
    np.testing.assert_allclose(log_zero_probability, -sizes * np.log1p(means / sizes), rtol=3e-3)
    expected_rate = tables.tabulate_expected_rate(NO_DROPOUT)[0, :, :140]
    np.testing.assert_allclose(expected_rate, means / (1 + means / sizes), rtol=1e-2)


@pytest.mark.parametrize(("dispersion_index", "bin_index"), [(3, 100), (8, 130), (12, 150)])
def test_expected_count_under_dropout_matches_quadrature(dispersion_index, bin_index):
    size = 1 / tables.DISPERSIONS[dispersion_index]
    mean = np.exp(tables.LOG_MEANS[bin_index])
    counts = np.arange(3000)

    def compute_zero_density(rate):
        dropout = special.expit(0.5 - np.log(rate))
        return stats.gamma.pdf(rate, size, scale=mean / size) * (dropout + (1 - dropout) * np.exp(-rate))

    def compute_weighted_log1p(rate):
        return compute_zero_density(rate) * (stats.poisson.pmf(counts, rate) @ np.log1p(counts))

    zero_probability = integrate.quad(compute_zero_density, 0, 40 * mean)[0]
    expected = np.expm1(integrate.quad(compute_weighted_log1p, 0, 40 * mean)[0] / zero_probability)
    table = tables.tabulate_expected_count(np.array([[0.5, -1, tables.RATE_MECHANISM]]))
    assert table[0, dispersion_index, bin_index] == pytest.approx(expected, rel=3e-3)


@pytest.mark.parametrize("probability", [0.05, 0.95])
def test_rate_quantiles_without_dropout_match_gamma(probability):
    means = np.exp(tables.LOG_MEANS[80:140])
    sizes = 1 / tables.DISPERSIONS[3:13, None]
    expected = stats.gamma.ppf(probability, sizes, scale=means / (sizes + means))
    actual = tables.tabulate_rate_quantile(NO_DROPOUT, probability)[0, 3:13, 80:140]
    np.testing.assert_allclose(actual, expected, rtol=0.02)

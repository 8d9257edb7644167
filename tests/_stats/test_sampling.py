import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from truecounts._stats import sample_stratified


@settings(derandomize=True, deadline=None)
@given(st.lists(st.integers(1, 400), min_size=1, max_size=6), st.integers(12, 500))
def test_stratified_sample_includes_rare_strata(stratum_sizes, sample_size):
    n_strata = len(stratum_sizes)
    strata = np.append(np.repeat(np.arange(n_strata), stratum_sizes), [-1, -1])
    cells = sample_stratified(strata, sample_size, np.random.default_rng(0))
    assert (np.diff(cells) > 0).all()
    assert min(sample_size, sum(stratum_sizes)) <= len(cells) <= sample_size + n_strata
    assert (np.bincount(strata[cells]) >= np.minimum(stratum_sizes, sample_size // (2 * n_strata))).all()

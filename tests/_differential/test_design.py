import numpy as np
import pytest

from truecounts._differential.design import Study, UntestableError
from truecounts._io import Labels


def make_comparison(donors, conditions, index=0, **covariates):
    study = Study(Labels(np.array(donors), []), np.array(conditions), ["a", "b", "c"], covariates=covariates)
    return study.make_comparison(index, np.ones(len(donors), bool))


def test_incomplete_pairs_are_dropped_from_a_paired_design():
    comparison = make_comparison([0, 1, 2, 3, 0, 1, 2], [0, 0, 0, 0, 1, 1, 1])
    assert comparison.is_paired
    assert comparison.samples.tolist() == [0, 1, 2, 4, 5, 6]


def test_few_shared_donors_do_not_discard_the_other_samples():
    comparison = make_comparison([0, 1, 2, 3, 4, 0, 1, 5, 6, 7], [0] * 5 + [1] * 5)
    assert not comparison.is_paired
    assert len(comparison.samples) == 10


def test_each_comparison_has_its_own_pairing():
    donors = [0, 1, 2, 0, 1, 2, 3, 4, 5]
    conditions = [0, 0, 0, 1, 1, 1, 2, 2, 2]
    assert make_comparison(donors, conditions, 0).samples.tolist() == [0, 1, 2, 3, 4, 5]
    assert make_comparison(donors, conditions, 1).samples.tolist() == [0, 1, 2, 6, 7, 8]


@pytest.mark.parametrize("seed", range(30))
def test_degrees_of_freedom_and_confounding_match_the_rank_of_the_dense_design(seed):
    rng = np.random.default_rng(seed)
    conditions = np.arange(10) % 2
    sites = rng.integers(rng.integers(1, 10), size=10)
    ages = rng.normal(size=10)
    covariates = {"site": sites, "region": sites // 2, "sex": rng.integers(2, size=10), "age": ages, "days": 365 * ages}
    nuisance = np.column_stack([np.eye(10)[sites], covariates["sex"], ages])
    rank = np.linalg.matrix_rank(np.column_stack([nuisance, conditions]))
    if rank in (10, np.linalg.matrix_rank(nuisance)):
        with pytest.raises(UntestableError):
            make_comparison(range(10), conditions, **covariates)
    else:
        assert make_comparison(range(10), conditions, **covariates).design.degrees_of_freedom == 10 - rank

import numpy as np
import pytest

from truecounts._simulation.modes import compute_leaf_correlation


def test_leaf_correlation_is_shared_path_length_over_depth():
    names, correlation = compute_leaf_correlation("(a:1,('b 1':0.5,c:1.5)x:0.5):9;")
    assert names == ["a", "b 1", "c"]
    assert correlation == pytest.approx(np.array([[1, 0, 0], [0, 1, 0.5 / 2**0.5], [0, 0.5 / 2**0.5, 1]]))


def test_missing_edge_length_is_one_and_differs_from_zero():
    _, correlation = compute_leaf_correlation("((a,b),(c,d):0);")
    assert correlation[[0, 2], [1, 3]] == pytest.approx([0.5, 0])

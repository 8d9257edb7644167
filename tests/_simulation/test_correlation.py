import numpy as np
import pytest
from sklearn.exceptions import ConvergenceWarning

from truecounts._simulation.correlation import find_nearest_correlation


def test_unconverged_projection_warns_and_returns_valid_correlation(monkeypatch):
    monkeypatch.setattr("truecounts._simulation.correlation._MAX_ITERATIONS", 2)
    with pytest.warns(ConvergenceWarning, match="2 iterations"):
        correlation = find_nearest_correlation(np.array([[1.0, 1, 0], [1, 1, 1], [0, 1, 1]]))
    assert np.diag(correlation) == pytest.approx(1)
    assert np.linalg.eigvalsh(correlation).min() > -1e-12

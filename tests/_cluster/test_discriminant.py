import numpy as np
from scipy import special
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis

from truecounts._cluster.discriminant import Discriminant


def test_posteriors_match_scikit_learn():
    labels = np.arange(3000) % 5 // 2
    points = np.random.default_rng(0).normal(size=(3000, 6)) + labels[:, None] * 0.7
    expected = LinearDiscriminantAnalysis().fit(points, labels).predict_proba(points)
    logits = Discriminant.fit(points, labels).compute_logits(points)
    np.testing.assert_allclose(special.softmax(logits, axis=1), expected, atol=0.005)

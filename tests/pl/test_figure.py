import matplotlib.pyplot as plt
import pytest
import scanpy as sc
from matplotlib.figure import Figure

import truecounts as tc


def test_show_return_fig_and_ax(adata, monkeypatch):
    show_calls = []
    monkeypatch.setattr(plt, "show", lambda: show_calls.append(True))
    figure, axes = plt.subplots(1, 2)
    assert tc.pl.zeros(adata, ax=axes[0]) is axes[0]
    assert tc.pl.cluster_evidence(adata, ax=axes, return_fig=True) is figure
    assert isinstance(tc.pl.zeros(adata, return_fig=True), Figure)
    assert not show_calls
    assert tc.pl.zeros(adata) is None
    sc.settings.autoshow = False
    try:
        assert tc.pl.zeros(adata) is not None
    finally:
        sc.settings.autoshow = True
    assert show_calls == [True]


def test_wrong_number_of_axes_raises(adata):
    _, ax = plt.subplots()
    with pytest.raises(ValueError, match="2 panel"):
        tc.pl.cluster_evidence(adata, ax=ax)

import itertools

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from matplotlib.text import Annotation, Text
from plot_helpers import SPECIAL_LABELS, render_texts

import truecounts as tc


@pytest.fixture
def table():
    rng = np.random.default_rng(0)
    effects = rng.normal(0, 2, 300)
    pvalues = np.exp(-(effects**2))
    genes = [r"$\no$", *(f"gene{index}" for index in range(1, 100))] * 3
    columns = {"group": np.repeat(SPECIAL_LABELS, 100), "gene": genes, "condition": "treated"}
    return pd.DataFrame(columns).assign(log2_fold_change=effects, pvalue=pvalues, fdr=np.minimum(5 * pvalues, 1))


def get_labels(ax):
    return [text for text in ax.texts if isinstance(text, Annotation)]


def test_points_counts_and_labels_match_the_table(table):
    figure = tc.pl.volcano(table, n_genes=12, return_fig=True)
    assert set(SPECIAL_LABELS) <= render_texts(figure)
    for ax, (_, rows) in zip(figure.axes, table.groupby("group"), strict=True):
        up = rows.query("fdr < 0.05 and log2_fold_change > 0")
        np.testing.assert_allclose(ax.collections[2].get_offsets().T, [up["log2_fold_change"], -np.log10(up["pvalue"])])
        assert f"{len(up)} up" in [text.get_text() for text in ax.texts]
        labels = get_labels(ax)
        assert {text.get_text().replace(r"\$", "$") for text in labels} == set(rows.nsmallest(12, "pvalue")["gene"])
        boxes = [Text.get_window_extent(text) for text in labels]
        assert not any(first.overlaps(second) for first, second in itertools.combinations(boxes, 2))


def test_named_genes_without_discoveries_and_with_a_pvalue_of_zero(table):
    ax = tc.pl.volcano(table[:100].assign(fdr=1, pvalue=0), genes=r"$\no$", ax=plt.gca())
    assert r"$\no$" in render_texts(ax.figure)
    assert len(get_labels(ax)) == 1


def test_invalid_arguments_open_no_figure(table):
    with pytest.raises(ValueError, match=r"lacks the columns \['gene'\]"):
        tc.pl.volcano(table.drop(columns="gene"))
    with pytest.raises(KeyError, match="have no row in `table`"):
        tc.pl.volcano(table, genes=["unknown"])
    assert not plt.get_fignums()

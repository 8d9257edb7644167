import pandas as pd
import pytest
from plot_helpers import render_texts

import truecounts as tc


@pytest.fixture(scope="module")
def table(analyzed_adata):
    def raise_error(counts):
        raise RuntimeError

    methods = {"pblr": "pblr", r"$\flat$1$": lambda counts: 0 * counts + 1, "broken": raise_error}
    return tc.tl.benchmark(analyzed_adata, methods=methods)


def test_benchmark_draws_each_change_and_verdict(table):
    axes = tc.pl.benchmark(table, show=False)
    for ax, (_, rows) in zip(axes, table.groupby("metric", sort=False), strict=True):
        actual = [line.get_xdata()[0] for line in ax.lines if line.get_linestyle() != ":"]
        assert actual == list(rows["change"].dropna().clip(*ax.get_xlim()))
        assert "_" not in ax.get_title()
    assert {"broken: failed", r"$\flat$1$: harms", "no imputation"} <= render_texts(axes[0].figure)


def test_benchmark_rejects_invalid_tables(table):
    with pytest.raises(ValueError, match="columns"):
        tc.pl.benchmark(table[["method"]])
    with pytest.raises(ValueError, match="repeats"):
        tc.pl.benchmark(pd.concat([table, table]))

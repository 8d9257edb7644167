import warnings

import numpy as np
import pandas as pd
import pytest
import scanpy as sc
from matplotlib.colors import to_hex

import truecounts as tc


def get_legend_colors(ax):
    return [to_hex(patch.get_facecolor()) for patch in ax.get_legend().get_patches()]


def test_unused_category_does_not_shift_the_colors(adata):
    adata.obs["group"] = adata.obs["group"].cat.set_categories(["unused", "group1", "group2", "group3"])
    adata.uns["group_colors"] = ["#000000", "#ff0000", "#00ff00", "#0000ff"]
    assert get_legend_colors(tc.pl.consensus(adata, color="group", show=False)) == adata.uns["group_colors"][1:]


@pytest.mark.parametrize("n_groups", [3, 15, 40])
def test_default_colors_match_scanpy(adata, n_groups):
    adata.obs["label"] = pd.Categorical((np.arange(adata.n_obs) % n_groups).astype(str))
    actual = get_legend_colors(tc.pl.consensus(adata, color="label", show=False))
    with warnings.catch_warnings(action="ignore"):  # scanpy's calls to matplotlib emit warnings.
        sc.pl.umap(adata, color="label", show=False)
    assert actual == [to_hex(color) for color in adata.uns["label_colors"]]

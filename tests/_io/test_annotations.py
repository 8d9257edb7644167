import numpy as np
import pandas as pd
import pytest
from anndata import AnnData

from truecounts._io import find_genes, read_covariates, read_labels


def test_covariates_are_split_into_codes_and_z_scores():
    adata = AnnData(np.ones((4, 1)))
    adata.obs = adata.obs.assign(batch=[3, 1, 3, 3], age=[0.5, 0.5, 2.5, 2.5], constant="a")
    covariates = read_covariates(adata, ["batch", "age", "constant"])
    np.testing.assert_array_equal(covariates.categorical.T, [[1, 0, 1, 1]])
    np.testing.assert_array_equal(covariates.continuous.T, [[-1, -1, 1, 1]])


def test_colliding_label_combinations_are_named():
    adata = AnnData(np.ones((2, 1)))
    adata.obs = adata.obs.assign(first=["a_b", "a"], second=["c", "b_c"])
    with pytest.raises(ValueError, match=r"`groupby`.*'a_b_c'"):
        read_labels(adata, ["first", "second"])


def test_ambiguous_gene_names_are_named():
    with pytest.raises(ValueError, match=r"`genes`: \['b'\].*var_names_make_unique"):
        find_genes(pd.Index(["a", "b", "b", "c", "c"]), ["a", "b"])

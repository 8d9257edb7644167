"""Metrics on embeddings: the preservation of distances, and the local mixing of labels."""

import math
from numbers import Real

import pandas as pd
from anndata import AnnData

from truecounts._evaluation.lisi import compute_lisi
from truecounts._evaluation.measures import correlate_distances
from truecounts._io import read_embedding, read_labels
from truecounts._stats import sample_indices
from truecounts._utils import Seed, check_integer, make_rng, require_memory

_BYTES_PER_PAIR = 80  # Two distances, and the copies made for ranking them.


def manifold_preservation(
    adata: AnnData, *, use_rep: str = "X_pca", truth: str, max_cells: int = 2000, rng: Seed = 0
) -> float:
    """Compute the Spearman correlation between the pairwise cell distances in an embedding and in the true embedding.

    Parameters
    ----------
    adata
        The annotated data matrix.
    use_rep, truth
        Two keys of `obsm`: the embedding to score, and the same kind of embedding of the true counts.
    max_cells
        With more cells than this, the correlation is estimated from a random sample of this size.
    rng
        A seed or generator for that sample.

    Returns
    -------
    A value from -1 to 1, where 1 means that the order of all distances is preserved. It is NaN if all distances are
    equal in either embedding.

    Examples
    --------
    >>> import anndata as ad, numpy as np, truecounts as tc
    >>> line = np.array([[0.0], [1.0], [3.0]])
    >>> adata = ad.AnnData(np.ones((3, 1)), obsm={"X_pca": 5 - 2 * line, "X_true": line})
    >>> tc.metrics.manifold_preservation(adata, truth="X_true")
    1.0
    """
    embedding = read_embedding(adata, use_rep)
    true_embedding = read_embedding(adata, truth, "truth")
    n_cells = min(adata.n_obs, check_integer(max_cells, "max_cells", minimum=3))
    if n_cells < 3:
        raise ValueError(f"Ranking distances requires at least 3 cells, but `adata.n_obs={adata.n_obs}`.")
    require_memory(
        _BYTES_PER_PAIR * math.comb(n_cells, 2),
        f"Ranking all pairs of {n_cells:,} cells",
        f"Lower `max_cells={max_cells}`.",
    )
    cells = sample_indices(adata.n_obs, n_cells, make_rng(rng))
    return correlate_distances(embedding[cells], true_embedding[cells])


def lisi(adata: AnnData, *, groupby: str = "batch", use_rep: str = "X_pca", perplexity: float = 30) -> pd.Series:
    """Compute the local inverse Simpson's index (Korsunsky et al. 2019): the effective number of labels near each cell.

    Parameters
    ----------
    adata
        The annotated data matrix.
    groupby
        A column of `obs`: batches, which should mix, or cell types, which should not.
    use_rep
        The key in `obsm` of the embedding in which neighbors are found. Above 10,000 cells the search is approximate,
        and considers about 10,000 nearby candidates for each cell.
    perplexity
        The effective number of neighbors. If there are fewer other cells than this, all have equal weight.

    Returns
    -------
    A value for each cell, from 1, if all its neighbors have the same label, to the number of labels.

    Examples
    --------
    >>> import anndata as ad, numpy as np, truecounts as tc
    >>> embedding = np.array([[0.0], [1], [2], [90], [91], [92]])
    >>> adata = ad.AnnData(obs={"batch": list("aaabbb")}, obsm={"X_pca": embedding})
    >>> float(tc.metrics.lisi(adata, perplexity=1.5).median().round(3))
    1.0
    """
    labels = read_labels(adata, groupby).codes
    embedding = read_embedding(adata, use_rep)
    if not isinstance(perplexity, Real) or not 1 <= float(perplexity) < math.inf:
        raise ValueError(f"`perplexity` must be a finite number of at least 1, not {perplexity!r}.")
    if adata.n_obs < 2:
        raise ValueError(f"The neighbor search requires at least 2 cells, but `adata.n_obs={adata.n_obs}`.")
    return pd.Series(compute_lisi(embedding, labels, float(perplexity)), adata.obs_names, name="lisi")

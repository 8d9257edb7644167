"""Metrics for the agreement between two partitions of the cells."""

from anndata import AnnData
from sklearn.metrics import adjusted_rand_score, normalized_mutual_info_score

from truecounts._io import read_labels


def nmi(adata: AnnData, *, labels: str = "consensus", truth: str = "group") -> float:
    """Compute the mutual information between clusters and true groups, divided by the mean of their entropies.

    Parameters
    ----------
    adata
        The annotated data matrix.
    labels, truth
        Two columns of `obs`: the clusters and the true groups.

    Returns
    -------
    A value from 0, for independent labels, to 1, for identical partitions.

    Examples
    --------
    >>> import anndata as ad, truecounts as tc
    >>> adata = ad.AnnData(obs={"consensus": ["0", "0", "1", "1"], "group": ["b", "b", "a", "a"]})
    >>> tc.metrics.nmi(adata)
    1.0
    """
    predicted = read_labels(adata, labels, "labels").codes
    expected = read_labels(adata, truth, "truth").codes
    return float(normalized_mutual_info_score(expected, predicted))


def ari(adata: AnnData, *, labels: str = "consensus", truth: str = "group") -> float:
    """Compute the adjusted Rand index between clusters and true groups.

    Parameters
    ----------
    adata
        The annotated data matrix.
    labels, truth
        Two columns of `obs`: the clusters and the true groups.

    Returns
    -------
    The index, which is 0 in expectation for random labels and 1 for identical partitions.

    Examples
    --------
    >>> import anndata as ad, truecounts as tc
    >>> adata = ad.AnnData(obs={"consensus": ["0", "1", "0", "1"], "group": ["a", "a", "b", "b"]})
    >>> tc.metrics.ari(adata)
    -0.5
    """
    predicted = read_labels(adata, labels, "labels").codes
    expected = read_labels(adata, truth, "truth").codes
    return float(adjusted_rand_score(expected, predicted))

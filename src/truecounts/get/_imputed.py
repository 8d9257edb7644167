"""Read a few genes of an imputed or denoised layer, without computing the others."""

from collections.abc import Sequence

import numpy as np
from anndata import AnnData
from scipy import sparse

from truecounts._imputation.stored_result import StoredImputation
from truecounts._io.annotations import to_dataframe
from truecounts._utils import fill_docstring


@fill_docstring()
def imputed(adata: AnnData, genes: str | Sequence[str], *, key: str = "pblr", interval: float | None = None) -> AnnData:
    """Return some genes of an imputed or denoised layer, as a small in-memory AnnData that `sc.pl` can plot.

    If the layer is lazy, is missing, or lacks a gene that `.raw` has, the values are computed from the stored model.
    That also works after subsetting, renaming, normalizing, scaling and saving, provided that the counts can be
    recovered from `X`, `.raw` or a layer.

    Parameters
    ----------
    {imputed}
    genes
        Names in `var_names`, or in those of `.raw`.
    interval
        If given, also return bounds that contain each cell's expected count, before dropout, with this probability.

    Returns
    -------
    An AnnData whose dense `X` contains the estimates and `layers["observed"]` the input, both on the input's
    original scale, with `adata`'s `obs`, embeddings and colors. With `interval`, `layers["low"]` and
    `layers["high"]` contain the bounds on the same scale. A gene that was not estimated has its input in all of them.

    Examples
    --------
    >>> import truecounts as tc
    >>> adata = tc.sim.groups(n_cells=300, n_genes=500, rng=0)
    >>> tc.pp.impute_pblr(adata, groupby="group", lazy=True)
    >>> tc.get.imputed(adata, adata.var_names[:3]).shape
    (300, 3)
    """
    var, (observed, estimates, *bounds) = StoredImputation(adata, key).read_genes(genes, interval)
    layers = {"observed": observed}
    if bounds:
        layers["low"], layers["high"] = bounds
    embeddings = {
        name: np.array(entry)
        for name, entry in adata.obsm.items()
        if name.startswith("X_") and not sparse.issparse(entry)
    }
    colors = {name: np.array(entry) for name, entry in adata.uns.items() if name.endswith("_colors")}
    return AnnData(estimates, obs=to_dataframe(adata.obs), var=var, layers=layers, obsm=embeddings, uns=colors)

"""Fitting of a twin to real counts."""

from anndata import AnnData

from truecounts._estimation.twin_fit import fit_twin
from truecounts._io import ColumnKeys, describe_columns, read_embedding, to_name_list
from truecounts._io.annotations import check_label_count
from truecounts._simulation.noise import Noise
from truecounts._simulation.samples import Variation
from truecounts._utils import Seed, resolve_seed

from ._arguments import check_variation
from ._reference_data import read_covariates, read_optional_labels, read_reference_counts
from ._twin import Twin


def fit(
    adata: AnnData,
    *,
    groupby: ColumnKeys | None = None,
    sample_key: ColumnKeys | None = None,
    condition_key: ColumnKeys | None = None,
    batch_key: ColumnKeys | None = None,
    covariates: ColumnKeys | None = None,
    spatial_key: str | None = None,
    variation: Variation | None = None,
    layer: str | None = None,
    use_raw: bool | None = False,
    input_scale: str = "auto",
    rng: Seed = 0,
) -> Twin:
    """Fit a twin: a negative binomial for each gene and a low-rank copula, in each group.

    Parameters
    ----------
    adata
        Counts, or normalized values from which they can be recovered. Large groups are subsampled.
    groupby
        A column of `obs` with cell types or clusters. Without it, all cells are one group.
    sample_key
        The donors or other biological replicates, whose variation is estimated. If one occurs under several
        conditions, the design is paired.
    condition_key
        The conditions, whose effects relative to the first are estimated separately from that variation. Each
        keeps its own proportions of the groups.
    batch_key
        The batches, which keep their compositions, depths and effects. The effects are estimated within groups and
        conditions, so a difference in composition is not one.
    covariates, spatial_key
        Numeric columns of `obs`, such as pseudotime or dose, and an entry of `obsm` with positions. The means vary
        smoothly with each. A covariate that is constant within each sample of `sample_key`, such as age or sex, may
        also contain labels. It has a log-linear effect, and each new sample takes the values of a real one.
    variation
        A :class:`Variation` to use for a pilot without replicates.
    layer, use_raw, input_scale
        Where the counts are, and on what scale. `input_scale="counts"` rounds fractional counts.
    rng
        Seeds the subsampling of cells and the calibration of the copula.

    Returns
    -------
    A :class:`Twin`, to modify, save and sample.

    Examples
    --------
    >>> import truecounts as tc
    >>> real = tc.sim.groups(n_cells=200, n_genes=100, noise=None, rng=0)
    >>> tc.sim.fit(real, groupby="group").sample(1000, depth=500, rng=0).shape
    (1000, 100)
    """
    seed = resolve_seed(rng)
    groupby = describe_columns(groupby)
    counts = read_reference_counts(adata, layer=layer, use_raw=use_raw, input_scale=input_scale)
    groups = read_optional_labels(adata, groupby, "groupby")
    donors = read_optional_labels(adata, describe_columns(sample_key), "sample_key")
    conditions = read_optional_labels(adata, describe_columns(condition_key), "condition_key")
    check_label_count(sum(len(labels.names) for labels in (donors, conditions) if labels is not None), "sample_key")
    batches = read_optional_labels(adata, describe_columns(batch_key), "batch_key")
    if batches is not None:
        check_label_count(len(batches.names), "batch_key")
    positions = {}
    if spatial_key is not None:
        positions[spatial_key] = read_embedding(adata, spatial_key, "spatial_key").astype(float)

    result = fit_twin(
        counts,
        groups=groups,
        donors=donors,
        conditions=conditions,
        batches=batches,
        covariates=read_covariates(adata, covariates),
        positions=positions,
        variation=None if variation is None else check_variation(variation),
        seed=seed,
    )
    return Twin(
        sizes=result.group_sizes,
        var_names=result.var_names,
        groupby="_".join(to_name_list(groupby)) or None,
        model=result.model,
        n_samples=result.n_samples,
        paired=result.paired,
    )


def like(
    adata: AnnData,
    *,
    groupby: ColumnKeys | None = None,
    sample_key: ColumnKeys | None = None,
    condition_key: ColumnKeys | None = None,
    batch_key: ColumnKeys | None = None,
    covariates: ColumnKeys | None = None,
    spatial_key: str | None = None,
    n_cells: int | None = None,
    noise: Noise = None,
    layer: str | None = None,
    use_raw: bool | None = False,
    input_scale: str = "auto",
    rng: Seed = None,
    lazy: bool = False,
) -> AnnData:
    """Simulate cells that resemble the real ones: :func:`fit`, and then :meth:`Twin.sample`.

    Parameters
    ----------
    adata, groupby, sample_key, condition_key, batch_key, covariates, spatial_key, layer, use_raw, input_scale
        As in :func:`fit`.
    n_cells, noise, rng, lazy
        As in :meth:`Twin.sample`. Without noise, `layers["true_counts"]` equals `X`.

    Returns
    -------
    A simulation with the fields of :func:`groups`, under the real gene and group names.

    Examples
    --------
    >>> import truecounts as tc
    >>> real = tc.sim.groups(n_cells=200, n_genes=100, noise=None, rng=0)
    >>> tc.sim.like(real, groupby="group", rng=0).shape
    (200, 100)
    """
    seed = resolve_seed(rng)
    twin = fit(
        adata,
        groupby=groupby,
        sample_key=sample_key,
        condition_key=condition_key,
        batch_key=batch_key,
        covariates=covariates,
        spatial_key=spatial_key,
        layer=layer,
        use_raw=use_raw,
        input_scale=input_scale,
        rng=seed,
    )
    return twin.sample(n_cells, noise=noise, rng=seed, lazy=lazy)

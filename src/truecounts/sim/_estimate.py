"""Estimation of ESCO's parameters from real counts."""

from typing import Literal

from anndata import AnnData

from truecounts._estimation.esco_fit import estimate_esco_parameters
from truecounts._io import ColumnKeys
from truecounts._simulation.estimate import Estimate
from truecounts._utils import Seed, check_choice, resolve_seed

from ._reference_data import read_optional_labels, read_reference_counts


def estimate(
    adata: AnnData,
    *,
    groupby: ColumnKeys | None = None,
    means: Literal["density", "gamma"] = "density",
    library_sizes: Literal["density", "lognormal", "normal"] = "density",
    layer: str | None = None,
    use_raw: bool | None = False,
    input_scale: str = "auto",
    rng: Seed = 0,
) -> Estimate:
    """Estimate ESCO's parameters from real counts, for any of the four simulators.

    The simulated data has the real data's statistics, but not its genes. To reproduce the genes too, see :func:`fit`.

    Parameters
    ----------
    adata
        Counts, or normalized values from which they can be recovered. Large groups are subsampled.
    groupby
        A column of `obs`. With it, the proportions, markers and their correlations are estimated too.
    means
        Whether base means will be drawn from their estimated density, or from the fitted gamma distribution
        and outliers. The latter's parameters are estimated either way.
    library_sizes
        Their distribution. The density is that of the logarithms, with a location and scale for each group.
    layer, use_raw, input_scale
        Where the counts are, and on what scale. `input_scale="counts"` rounds fractional counts.
    rng
        Seeds the subsampling of cells.

    Returns
    -------
    An :class:`Estimate`.

    Examples
    --------
    >>> import truecounts as tc
    >>> real = tc.sim.groups(n_cells=300, n_genes=500, rng=0)
    >>> estimate = tc.sim.estimate(real, groupby="group")
    >>> tc.sim.groups(n_cells=1000, params=estimate, rng=1).shape
    (1000, 500)
    """
    check_choice(means, ["density", "gamma"], "means")
    check_choice(library_sizes, ["density", "lognormal", "normal"], "library_sizes")
    seed = resolve_seed(rng)
    counts = read_reference_counts(adata, layer=layer, use_raw=use_raw, input_scale=input_scale)
    groups = read_optional_labels(adata, groupby, "groupby")
    return estimate_esco_parameters(
        counts, groups=groups, mean_distribution=means, library_distribution=library_sizes, seed=seed
    )

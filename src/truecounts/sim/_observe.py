"""New draws from a stored simulation: additional noise on the same true counts, or a complete rerun."""

import warnings
from collections.abc import Callable

import numpy as np
from anndata import AnnData

from truecounts._io import MatrixSource, Record, check_writable, get_optional_column, write_record
from truecounts._io.archive import decode, encode
from truecounts._simulation.ground_truth import RECORD_KEY, TRUE_COUNTS, read_model, read_simulation
from truecounts._simulation.noise import GENE_LENGTH, Noise, build_noise_sampler
from truecounts._simulation.pipeline import apply_noise
from truecounts._stats.fast_math import draw_keys
from truecounts._utils import Seed, derive_rng, describe_rng, fill_docstring, resolve_seed

from ._simulate import groups, single, trajectory, tree

_SIMULATORS: dict[str, Callable[..., AnnData]] = {
    "single": single,
    "groups": groups,
    "tree": tree,
    "trajectory": trajectory,
}


@fill_docstring()
def observe(
    adata: AnnData, *, noise: Noise, key_added: str = "observed", rng: Seed = None, copy: bool = False
) -> AnnData | None:
    """Add another noisy observation of a simulation's true counts: another noise level, or a replicate.

    Parameters
    ----------
    adata
        A simulation, or a subset of one. `Sequencing` distributes its reads over the genes that are present.
    noise
        :class:`Dropout`, :class:`Sequencing`, :class:`Doublets`, :class:`Ambient`, or a list of them.
    key_added
        The new layer. Layers of different names get independent noise, even from one seed.
    {fresh_rng}
    {copy}

    Returns
    -------
    None, or the copy, with

    `layers[key_added]`
        The observed counts, which are lazy if the true counts are.
    `uns[key_added]`
        The `seed`, and the noise under `params`.
    `obs[key_added + "_doublet"]` and so on
        The truth of :class:`Doublets` and :class:`Ambient`.
    `var["gene_length"]`
        With `Sequencing`, unless the column exists, in which case it is used.

    Examples
    --------
    >>> import truecounts as tc
    >>> adata = tc.sim.single(n_cells=50, n_genes=200, rng=0)
    >>> tc.sim.observe(adata, noise=tc.sim.Dropout(mid=3), key_added="sparser", rng=0)
    >>> adata.layers["sparser"].nnz < adata.X.nnz
    True
    """
    simulation = read_simulation(adata)
    seed = resolve_seed(rng)
    check_writable(adata, key_added, "observation", copy=copy)
    if key_added in (TRUE_COUNTS, RECORD_KEY):
        raise ValueError(f"`key_added={key_added!r}` would overwrite the truth. Choose another name.")
    true_counts = MatrixSource(adata, TRUE_COUNTS).open_matrix()
    model, cells = read_model(adata)
    gene_lengths = get_optional_column(adata.var, GENE_LENGTH)
    noise_sampler, var_columns = build_noise_sampler(
        noise, model, cells, int(simulation.values["seed"]), gene_lengths=gene_lengths
    )
    if noise_sampler is None:
        raise TypeError(f"`noise` must contain at least one step, such as `tc.sim.Dropout()`, not {noise!r}.")

    noise_keys = draw_keys(derive_rng(seed, f"noise in {key_added}"), len(cells))
    observed_counts = apply_noise(true_counts, noise_sampler, cells, noise_keys)
    truth_columns = noise_sampler.compute_truth_columns(cells, noise_keys)

    # Listing the gene lengths as an input keeps that column when this layer is later overwritten.
    params = encode(noise_sampler.resolved_noise) | {"lengths": GENE_LENGTH}
    record = Record("observation", key_added, params, {"seed": describe_rng(seed)})
    obs_columns = {f"{key_added}_{name}": values for name, values in truth_columns.items()}
    return write_record(adata, record, copy=copy, obs=obs_columns, layers={key_added: observed_counts}, var=var_columns)


@fill_docstring()
def redraw(adata: AnnData, *, rng: Seed = None, lazy: bool = False) -> AnnData:
    """Run a simulation again from the seed and parameters that it recorded.

    Parameters
    ----------
    {simulation}
    rng
        Another seed, for an independent simulation with the same parameters.
    lazy
        Return dask arrays.

    Returns
    -------
    The whole simulation, as it was first returned. There is a warning if the installed NumPy draws different counts
    from the seed.

    Examples
    --------
    >>> import truecounts as tc
    >>> adata = tc.sim.groups(n_cells=50, n_genes=200)
    >>> (tc.sim.redraw(adata).X != adata.X).nnz
    0
    """
    record = read_simulation(adata)
    arguments = decode(record.params)
    mode = str(record.values["mode"])
    simulate = arguments.pop("twin").sample if mode == "twin" else _SIMULATORS[mode]
    redrawn = simulate(**arguments, rng=int(record.values["seed"]) if rng is None else rng, lazy=lazy)
    checksum = redrawn.uns[RECORD_KEY]["checksum"]
    if rng is None and record.values.get("checksum", checksum) != checksum:
        warnings.warn(
            "The redrawn counts differ from the original ones, though they follow the same distribution. The original "
            f"used NumPy {record.values['numpy']}, and this is {np.__version__}. Install that version to reproduce it.",
            stacklevel=2,
        )
    return redrawn

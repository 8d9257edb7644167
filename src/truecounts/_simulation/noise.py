"""Conversion of the simulators' `noise` argument to a sampler of observed counts."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy import sparse

from truecounts._utils import derive_rng

from .copula import Copula
from .droplets import Ambient, AmbientSampler, Doublets, DoubletSampler
from .dropout import Dropout, DropoutSampler
from .model import Cells, Columns, ExpressionModel
from .sequencing import Sequencing, SequencingSampler, draw_gene_lengths

NoiseStep = Dropout | Sequencing | Doublets | Ambient
Noise = NoiseStep | Sequence[NoiseStep] | None
StepSampler = DropoutSampler | SequencingSampler | DoubletSampler | AmbientSampler

GENE_LENGTH = "gene_length"


@dataclass(frozen=True)
class NoiseSampler:
    """A sequence of noise steps, applied in order."""

    steps: list[StepSampler]

    @property
    def resolved_noise(self) -> Noise:
        """The noise parameters, including those that were solved for."""
        if len(self.steps) == 1:
            return self.steps[0].noise
        return [step.noise for step in self.steps]

    def compute_truth_columns(self, cells: Cells, rng_keys: np.ndarray) -> Columns:
        """Return the `obs` columns that describe the doublets and the ambient RNA."""
        columns: Columns = {}
        for step in self.steps:
            if isinstance(step, DoubletSampler | AmbientSampler):
                columns |= step.compute_truth_columns(cells, rng_keys)
        return columns

    def apply(self, counts: sparse.csr_array, cells: Cells, rng_keys: np.ndarray) -> sparse.csr_array:
        """Return the observed counts of a block of cells."""
        for step in self.steps:
            counts = step.apply(counts, cells, rng_keys)
            if isinstance(step, DropoutSampler | SequencingSampler):
                # These two steps use unsalted keys, so the second must not reuse the random numbers of the first.
                rng_keys = ~rng_keys
        return counts


def _list_noise_steps(noise: Noise) -> list[NoiseStep]:
    """Validate `noise`, and return its steps in physical order: droplet contents first, then measurement."""
    if noise is None:
        return []
    items = list(noise) if isinstance(noise, list | tuple) else [noise]
    steps = [item for item in items if isinstance(item, NoiseStep)]
    if len({type(step) for step in steps}) < len(items):
        raise TypeError(
            "`noise` must be `tc.sim.Dropout()`, `Sequencing()`, `Doublets()` or `Ambient()`, a list with at most one "
            f"of each, or None, not {noise!r}."
        )
    return sorted(steps, key=lambda step: isinstance(step, Dropout | Sequencing))


def build_noise_sampler(
    noise: Noise,
    model: ExpressionModel,
    cells: Cells,
    seed: int,
    *,
    gene_lengths: pd.Series | None = None,
    copula: Copula | None = None,
) -> tuple[NoiseSampler | None, Columns]:
    """Return the sampler for `noise` (None if it has no steps), and the columns to add to `var`.

    Parameters
    ----------
    noise
        The user's argument.
    model, cells
        The model and the cells of the simulation.
    seed
        The simulation's seed, which determines the gene lengths and amplification biases.
    gene_lengths
        The existing `var["gene_length"]`. It is used unless `Sequencing` specifies lengths, and is never replaced.
    copula
        The copula for the second cell of each doublet. By default its genes are independent.
    """
    samplers: list[StepSampler] = []
    var_columns: Columns = {}
    for step in _list_noise_steps(noise):
        if isinstance(step, Sequencing):
            if gene_lengths is None or step.gene_lengths is not None:
                lengths = draw_gene_lengths(step, model.n_genes, derive_rng(seed, "lengths"))
            else:
                lengths = np.asarray(gene_lengths)
            if gene_lengths is None:
                var_columns[GENE_LENGTH] = lengths
            samplers.append(SequencingSampler(step, cells, lengths, derive_rng(seed, "bias")))
        elif isinstance(step, Dropout):
            samplers.append(DropoutSampler(step, model, cells))
        elif isinstance(step, Doublets):
            samplers.append(DoubletSampler(step, model, cells, copula))
        else:
            samplers.append(AmbientSampler(step, model, cells))
    return (NoiseSampler(samplers) if samplers else None), var_columns

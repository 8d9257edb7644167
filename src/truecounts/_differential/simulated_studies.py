"""Studies that are drawn from a twin as sample tables, without cells, and the package's own tests of them."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from truecounts._estimation.pseudobulks import PseudobulkSampler
from truecounts._io.sample_table import SampleTable
from truecounts._simulation.samples import DonorModel
from truecounts._utils import require_memory

from .abundance import make_abundance_model, run_abundance_tests
from .design import Study
from .expression import make_gene_model, run_gene_tests

# By default, this fraction of the genes with at least this mean count is changed.
_CHANGED_FRACTION = 0.1
_MIN_CHANGED_MEAN = 0.1
_BYTES_PER_SAMPLE_MEAN = 64


class StudyDesign(NamedTuple):
    """One point of the design grid, with the parameters of `sim.power`."""

    n_samples: int
    cells_per_sample: int
    depth: float
    fold_change: float


class SimulatedStudy(NamedTuple):
    """The counts of one study, and its truth."""

    counts: np.ndarray  # Samples x features.
    changed_features: np.ndarray
    run_test: Callable[[], tuple[np.ndarray, np.ndarray]]  # It returns the tested features and their p-values.


@dataclass(frozen=True)
class ExpressionSimulator:
    """A source of studies in which genes change, up and down in turn."""

    sampler: PseudobulkSampler
    changed_genes: np.ndarray | None  # None stands for another random subset of the expressed genes in each study.

    def draw_study(self, design: StudyDesign, study: Study, rng: np.random.Generator) -> SimulatedStudy:
        """Draw the totals of the samples of `study`."""
        n_bytes = _BYTES_PER_SAMPLE_MEAN * design.n_samples * self.sampler.group_means.size
        require_memory(n_bytes, "Drawing a study", "Lower `n_samples`, or pass `group`.")
        genes = _draw_changed_genes(self.sampler.gene_means, rng) if self.changed_genes is None else self.changed_genes
        fold_changes = np.ones((len(study.conditions), len(self.sampler.gene_means)), np.float32)
        fold_changes[design.n_samples :, genes] = design.fold_change ** np.resize([1.0, -1.0], len(genes))
        counts = self.sampler.draw_counts(study.donors.codes, fold_changes, design.cells_per_sample, design.depth, rng)
        table = SampleTable(counts[None].astype(np.float32), self.sampler.compute_fano_factors(design.depth)[None])
        return SimulatedStudy(counts, genes, partial(_test_expression, table, study))


@dataclass(frozen=True)
class AbundanceSimulator:
    """A source of studies in which the abundance of one group changes."""

    donor_model: DonorModel
    group_sizes: np.ndarray
    groups: Sequence[int]  # Each study changes a random one of these.

    def draw_study(self, design: StudyDesign, study: Study, rng: np.random.Generator) -> SimulatedStudy:
        """Draw the numbers of cells in the samples of `study`."""
        changed_groups = rng.choice(self.groups, 1)
        abundances = self.group_sizes * self.donor_model.draw_abundances(study.donors.codes, rng)
        abundances[design.n_samples :, changed_groups] *= design.fold_change
        counts = rng.multinomial(design.cells_per_sample, abundances / abundances.sum(axis=1, keepdims=True))
        return SimulatedStudy(counts, changed_groups, partial(_test_abundance, counts, study))


def _draw_changed_genes(gene_means: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return a random subset of the expressed genes. At least the top tenth of the genes counts as expressed."""
    expressed = np.flatnonzero(gene_means >= min(_MIN_CHANGED_MEAN, np.quantile(gene_means, 0.9)))
    return rng.permutation(expressed)[: math.ceil(_CHANGED_FRACTION * len(expressed))]


def _test_expression(table: SampleTable, study: Study) -> tuple[np.ndarray, np.ndarray]:
    model = make_gene_model(table, 0, study, 0)
    (estimates,) = run_gene_tests([model], with_bounds=False)
    return model.features, estimates.pvalues


def _test_abundance(cell_counts: np.ndarray, study: Study) -> tuple[np.ndarray, np.ndarray]:
    model = make_abundance_model(cell_counts, study, 0)
    return model.features, run_abundance_tests(model, with_bounds=False).pvalues

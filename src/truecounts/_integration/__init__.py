"""Batch alignment, which moves a batch only as far as its shared cell types support."""

from .alignment import Alignment
from .gene_effects import estimate_log_effects, fit_additive_effects
from .shifts import find_corrected_batches, log_unaligned_batches, match_centroids

__all__ = [
    "Alignment",
    "estimate_log_effects",
    "find_corrected_batches",
    "fit_additive_effects",
    "log_unaligned_batches",
    "match_centroids",
]

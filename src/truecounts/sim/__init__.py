"""Simulate counts with a known ground truth."""

from truecounts._simulation.droplets import Ambient, Doublets
from truecounts._simulation.dropout import Dropout
from truecounts._simulation.estimate import Estimate
from truecounts._simulation.params import Branch, Condition, Module, Params
from truecounts._simulation.samples import Variation
from truecounts._simulation.sequencing import Sequencing

from ._estimate import estimate
from ._fit import fit, like
from ._observe import observe, redraw
from ._power import power
from ._simulate import groups, single, trajectory, tree
from ._twin import Twin

__all__ = [
    "Ambient",
    "Branch",
    "Condition",
    "Doublets",
    "Dropout",
    "Estimate",
    "Module",
    "Params",
    "Sequencing",
    "Twin",
    "Variation",
    "estimate",
    "fit",
    "groups",
    "like",
    "observe",
    "power",
    "redraw",
    "single",
    "trajectory",
    "tree",
]

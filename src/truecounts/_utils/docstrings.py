"""Parameter documentation that several public functions share."""

import re
import textwrap
from collections.abc import Callable
from typing import TypeVar

Function = TypeVar("Function", bound=Callable[..., object])

_PLACEHOLDER = re.compile(r"^(?P<indent> *){(?P<name>\w+)}$", re.MULTILINE)

_SHARED_SECTIONS = {
    "counts": "adata\n    Raw counts, normalized or log-transformed counts, or continuous values such as RPKM.",
    "source": """\
layer, use_raw
    Read this layer, or `.raw`, instead of `X`.
input_scale
    The scale of the values, if it cannot be inferred from them: `"counts"`, `"linear"`, `"log1p"`, `"log2p1"`,
    `"sqrt"` or `"arcsinh"`.""",
    "cells_and_genes": """\
groupby
    A column of `obs`. Cells are compared only within its groups, so that differences between the groups are not
    reported as co-expression. By default all cells are pooled.
group
    Use only the cells of this group of `groupby`.
batch_key
    Columns of `obs` with batches or donors. Cells are also compared only within these.
mask_var
    The genes to test: a boolean array, or a boolean column of `var`.
n_top_genes
    Without `mask_var`, test this many of the most highly expressed genes, or of the most informative in `group`. If
    none of the three is set, `var["highly_variable"]` is tested if it exists, and otherwise 2,000 genes.
depth_key
    A column of `obs` with each cell's depth or size factor, for latent correlations. Pass it if the matrix was subset
    to a few genes. By default depth is computed from all genes of the matrix.""",
    "key_added": "key_added\n    The key under which the results are stored.",
    "rng": "rng\n    A seed or generator. The default gives reproducible results.",
    "fresh_rng": "rng\n    A seed or generator. By default a new seed is drawn. The seed is recorded in both cases.",
    "copy": "copy\n    Return a modified copy instead of writing in place.",
    "simulation": "adata\n    A simulation, or any subset of one.",
    "genes": "genes\n    Gene names, or a boolean mask over the genes. By default all genes.",
    "imputed": """\
adata
    An object processed by :func:`truecounts.pp.impute_pblr` or :func:`truecounts.pp.denoise`. The layer may be lazy.
key
    The `key_added` of that call.""",
    "clustered": """\
adata
    An object processed by :func:`truecounts.tl.consensus_cluster`.
key
    The `key_added` of that call.""",
    "figure": """\
ax, show, return_fig
    As in :ref:`every plot <plot-options>`.

Returns
-------
The figure, its axes or `None`.""",
}


def fill_docstring(**extra_sections: str) -> Callable[[Function], Function]:
    """Return a decorator that replaces each docstring line `{name}` by the section of that name.

    `extra_sections` extend or override the shared sections, and may contain placeholders themselves.
    """
    sections = _SHARED_SECTIONS | extra_sections

    def render_section(placeholder: re.Match[str]) -> str:
        section = _PLACEHOLDER.sub(render_section, sections[placeholder["name"]])
        return textwrap.indent(section, placeholder["indent"])

    def decorate(function: Function) -> Function:
        function.__doc__ = _PLACEHOLDER.sub(render_section, function.__doc__ or "")
        return function

    return decorate

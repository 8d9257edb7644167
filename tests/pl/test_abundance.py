import numpy as np
import pytest
from plot_helpers import SPECIAL_LABELS, render_texts
from synthetic_studies import make_cells_from_counts

import truecounts as tc

CELL_COUNTS = np.random.default_rng(0).integers(20, 60, (9, 3))


def compare_abundance(**sample_columns):
    adata = make_cells_from_counts(CELL_COUNTS, **sample_columns)
    adata.obs["cell_type"] = np.array(SPECIAL_LABELS)[adata.obs["cell_type"]]
    return tc.tl.compare_abundance(adata, "arm", sample_key="donor", groupby="cell_type")


def test_points_are_the_fractions_of_paired_samples():
    table = compare_abundance(arm=np.tile(SPECIAL_LABELS, 3), donor=np.arange(9) // 3)
    ax = tc.pl.abundance(table[table["group"] == SPECIAL_LABELS[1]], show=False)
    assert set(SPECIAL_LABELS) <= render_texts(ax.figure)
    points, lines, bars = ax.collections
    percents = 100 * CELL_COUNTS[:, 1] / CELL_COUNTS.sum(axis=1)
    positions, heights = points.get_offsets().T
    for position, label in enumerate(ax.get_xticklabels()):
        expected = percents[SPECIAL_LABELS.index(label.get_text().replace(r"\$", "$")) :: 3]
        np.testing.assert_allclose(heights[np.rint(positions) == position], expected)
        assert bars.get_segments()[position][0, 1] == pytest.approx(expected.mean())
    assert len(lines.get_segments()) == 3


def test_numeric_condition_is_the_x_axis():
    axes = tc.pl.abundance(compare_abundance(arm=np.arange(9) ** 2), fdr=0.999, show=False)
    assert len(axes) == 3
    np.testing.assert_array_equal(axes[0].collections[0].get_offsets()[:, 0], np.arange(9) ** 2)


def test_table_without_its_samples_raises():
    table = compare_abundance(arm=np.arange(9) % 2 == 0)
    table.attrs.clear()
    with pytest.raises(ValueError, match=r"`table.attrs\['samples'\]` is missing"):
        tc.pl.abundance(table)

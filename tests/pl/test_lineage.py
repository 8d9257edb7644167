import numpy as np
import pytest

import truecounts as tc


def test_tree_leaves_are_drawn_at_their_depths():
    adata = tc.sim.tree(60, 300, tree="((a:1,'$b$':2):0.5,c);", rng=0)
    ax = tc.pl.lineage(adata[adata.obs["group"] != "a"], show=False)
    leaf_positions = {annotation.get_text(): annotation.xy for annotation in ax.texts}
    assert leaf_positions == {"a (n = 0)": (1.5, 0), r"\$b\$ (n = 20)": (2.5, 1), "c (n = 20)": (1, 2)}


def test_trajectory_cells_are_drawn_on_their_branches():
    branches = [tc.sim.Branch("x", "stem", steps=30), tc.sim.Branch("stem", steps=20), tc.sim.Branch("y", "stem")]
    adata = tc.sim.trajectory(90, 50, branches=branches, rng=0)
    pseudotimes, rows = np.asarray(tc.pl.lineage(adata, show=False).collections[0].get_offsets()).T
    for name, row in {"x": 0, "stem": 0.5, "y": 1}.items():
        expected = adata.obs["pseudotime"][adata.obs["branch"] == name]
        assert sorted(pseudotimes[abs(rows - row) < 0.2]) == sorted(expected)


def test_simulation_without_lineage_raises():
    with pytest.raises(ValueError, match="no lineage"):
        tc.pl.lineage(tc.sim.single(10, 10, rng=0))

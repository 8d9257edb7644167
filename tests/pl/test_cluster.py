import anndata
import numpy as np
import pandas as pd
import pytest
from plot_helpers import render_texts
from synthetic import simulate_populations

import truecounts as tc
from truecounts._io import Record, write_record


def test_consensus_draws_coassociation_in_cluster_order(adata):
    runs = adata.obsm["consensus_runs"]
    labels = adata.obs["consensus"].cat.codes.to_numpy()
    coassociation = (runs[:, None] == runs[None]).mean(axis=2)
    image = np.asarray(tc.pl.consensus(adata, show=False).images[0].get_array())
    sorted_labels = np.sort(labels)
    for label in np.unique(labels):
        actual = image[sorted_labels == label][:, sorted_labels == 0]
        expected = coassociation[labels == label][:, labels == 0]
        np.testing.assert_allclose(np.sort(actual, axis=None), np.sort(expected, axis=None), atol=1e-12)


def test_consensus_subsamples_cells_and_retains_a_rare_cluster():
    labels = (np.arange(100_000) < 50).astype(np.int16)
    adata = anndata.AnnData(obs=pd.DataFrame({"consensus": labels}, index=np.arange(len(labels)).astype(str)))
    obsm = {"consensus_runs": np.tile(labels, (4, 1)).T}
    write_record(adata, Record("clustering", "consensus", {"method": "ensemble"}), copy=False, obsm=obsm)
    adata.obs["consensus_confidence"] = 1.0
    image = tc.pl.consensus(adata, max_cells=200, show=False).images[0].get_array()
    assert image.shape == (200, 200)
    assert image[-1].sum() == 50


@pytest.mark.parametrize("method", ["ensemble", "snn", "nmf"])
def test_cluster_evidence_draws_the_stored_values(adata, method):
    adata = adata[:60].copy()
    tc.tl.consensus_cluster(adata, method=method, n_clusters=2)
    evidence_ax, confidence_ax = tc.pl.cluster_evidence(adata, show=False)
    record = adata.uns["consensus"]
    if method == "nmf":
        assert [bar.get_height() for bar in evidence_ax.patches] == list(record["cophenetic"].values())
    else:
        first_point = (1, record["singular_values"][0]) if method == "snn" else (2, min(record["merge_heights"][0], 1))
        assert tuple(evidence_ax.lines[0].get_xydata()[0]) == pytest.approx(first_point)
    medians = adata.obs.groupby("consensus", observed=True)["consensus_confidence"].median()
    np.testing.assert_allclose([line.get_xdata()[0] for line in confidence_ax.lines], medians, rtol=1e-5)
    assert any("K = 2" in text for text in render_texts(evidence_ax.figure))


@pytest.mark.parametrize("n_clusters", [8, 60])
def test_tree_has_unique_labels_and_no_overlapping_text(n_clusters):
    adata = simulate_populations((20,) * n_clusters, 300, depth=2000)
    adata.var["symbol"] = "long$symbol-" + adata.var_names
    tc.tl.consensus_cluster(adata, n_clusters=n_clusters)
    ax = tc.pl.cluster_tree(adata, n_clusters=n_clusters, gene_symbols="symbol", show=False)
    labels = [label.get_text().split(" (")[0] for label in ax.get_yticklabels()]
    assert len(set(labels)) == n_clusters
    ax.figure.draw_without_rendering()
    texts = [text for text in [*ax.get_yticklabels(), *ax.texts] if text.get_text()]
    assert any("symbol-gene" in text.get_text() for text in texts)
    boxes = [text.get_window_extent() for text in texts]
    assert max(box.count_overlaps(boxes) for box in boxes) == 1

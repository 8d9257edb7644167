import anndata as ad
import numpy as np
import pytest

import truecounts as tc


def test_summaries_match_known_values():
    counts = np.array([[0, 2, 2], [3, 0, 1], [0, 4, 0]], np.float32)
    summaries = tc.metrics.realism_summaries(ad.AnnData(counts))
    expected = {
        "gene_mean": [1, 2, 1],
        "gene_variance": [3, 4, 1],
        "gene_detection": [1 / 3, 2 / 3, 2 / 3],
        "cell_depth": [4, 4, 4],
        "cell_detection": [2 / 3, 2 / 3, 1 / 3],
    }
    for name, values in expected.items():
        assert summaries[name] == pytest.approx(values)
    for name, rows in (("gene_correlation", counts.T), ("cell_correlation", counts)):
        assert sorted(summaries[name]) == pytest.approx(sorted(np.corrcoef(np.log1p(rows))[np.triu_indices(3, 1)]))


def test_halves_of_one_dataset_match_and_dropout_is_detected():
    adata = tc.sim.groups(2000, 300, noise=tc.sim.Dropout(mid=3), rng=0)
    matching_scores = tc.metrics.realism(adata[:1000], adata[1000:, ::-1])
    assert matching_scores["auc"] == pytest.approx(0.5, abs=0.08)
    assert matching_scores.drop(["auc", "strongest_pairs"]).max() < 0.15
    # This score exceeds the bound for some other seeds, even with 3,000 cells in each half.
    assert matching_scores["strongest_pairs"] < 0.15
    mismatched_scores = tc.metrics.realism(adata[:1000], adata[1000:], simulated_layer="true_counts")
    assert mismatched_scores[["auc", "cell_detection"]].min() > 0.95


def test_classifier_sees_detections_outside_the_top_genes():
    rng = np.random.default_rng(0)
    top_counts = rng.poisson(2, (2, 100, 1000))
    rare_counts = rng.poisson(np.array([0.05, 0.1])[:, None, None], (2, 100, 1000))
    real, simulated = (ad.AnnData(counts.astype(np.float32)) for counts in np.dstack([top_counts, rare_counts]))
    assert tc.metrics.realism(real, simulated)["auc"] > 0.9
    # Genes that only one dataset contains are not counted.
    assert tc.metrics.realism(real, simulated[:, :1000])["auc"] < 0.7


def test_genes_with_different_names_are_matched_by_rank():
    adata = tc.sim.single(1600, 30, params=tc.sim.Params(mean_quantiles=1.2 ** np.arange(30)), rng=0)
    renamed = adata[800:, ::-1].copy()
    renamed.var_names = [f"other{index}" for index in range(30)]
    assert tc.metrics.realism(adata[:800], renamed)["auc"] < 0.6


@pytest.mark.parametrize("shape", [(1, 1), (2, 5), (6, 1)])
def test_undefined_scores_are_nan(shape):
    adata = ad.AnnData(np.ones(shape, np.float32))
    scores = tc.metrics.realism(adata, adata)
    assert scores["gene_mean"] == 0
    assert np.isnan(scores["gene_correlation"])

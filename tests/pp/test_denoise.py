from synthetic import compute_log_error, simulate_populations

import truecounts as tc


def test_counts_without_dropout_are_denoised_toward_rates():
    adata = simulate_populations((200, 200), 300)
    tc.pp.denoise(adata, groupby="label")
    assert not adata.uns["denoised"]["dropout"]
    rates = adata.layers["rates"]
    assert compute_log_error(adata.layers["denoised"], rates) < 0.4 * compute_log_error(adata.X, rates)

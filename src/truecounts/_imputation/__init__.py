"""Imputation and denoising: the imputers, the layer writer, the stored result, and label transfer.

The entry point is `pipeline.run_imputation`.
"""

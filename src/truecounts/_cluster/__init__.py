"""Recursive consensus clustering, the tests of its splits, and the stored tree. `pipeline.py` is the entry point."""

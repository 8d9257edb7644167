"""Gene-gene correlations, their significance, gene modules and the differential test. See `pipeline.py`."""

"""Tests of differences between groups of cells or samples, and their power."""

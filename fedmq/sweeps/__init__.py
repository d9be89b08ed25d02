"""Grids of runs: their files, running their cells, and their tables and plots."""

"""Boosted trees: the neutral model, how its rows are read, and kernels that add leaf values."""

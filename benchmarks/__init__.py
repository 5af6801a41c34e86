"""Measurements for the docs. Run them from the checkout: ``python -m benchmarks.forests``."""

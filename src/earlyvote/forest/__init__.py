"""The model of a forest, and its engine."""

"""The boosted model, and its engine."""

"""Tracing a user's own step: calling it once on symbolic columns, which record what it does."""

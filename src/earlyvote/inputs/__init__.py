"""A model's columns (`Schema`), and the adapters that read users' rows against them."""

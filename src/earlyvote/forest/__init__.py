"""The neutral forest, its layouts, and the kernels that run them."""

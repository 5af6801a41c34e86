"""Building the nodes of an `Expressions` step, for the tracer and for skrub."""

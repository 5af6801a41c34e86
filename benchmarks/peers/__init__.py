"""One adapter per peer. Each gives a function from rows to labels, at its best settings."""

"""Users' rows, checked and read as numbers one block at a time."""

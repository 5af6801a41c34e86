"""Other libraries' models, read into our own terms."""

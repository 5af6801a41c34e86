"""`Predictor.export`: building a library, verifying it against the predictor, and publishing it."""

"""Steps and trees folded into one compiled pass, from the user's columns to the trees' input."""

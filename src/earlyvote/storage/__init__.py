"""The saved format: a zip of JSON and arrays, checked before use."""

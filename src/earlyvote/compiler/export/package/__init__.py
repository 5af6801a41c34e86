"""The files that are copied into every exported folder. They import only the standard library."""

"""Lowering a model to a shared library, which runs without Python. Start reading at `lower`.

The library has two parts. The *routines* are earlyvote's own kernels as object code, and are the
same for every model. The *image* is the model as data: the arguments with which they are called.
"""

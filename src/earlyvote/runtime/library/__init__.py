"""The kernels that only an exported library runs. They do what Python does for a predictor.

`entry` is where a request comes in. `earlyvote.compiler.export` prepares the data that they read.
"""

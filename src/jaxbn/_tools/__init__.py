"""Tools for whole models. `linen` and `nnx` are the public faces of the folders here."""

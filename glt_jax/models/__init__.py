"""Linen modules that declare the parameters and apply the functions in `glt_jax.ops`."""

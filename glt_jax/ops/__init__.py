"""Array functions that hold no state: the equations and their kernels."""

"""The programs of a step, and how each framework runs them. Each `jax_` module has a `torch_` twin."""

"""The programs of a step, and all that knows a framework. Each `jax_` module has a `torch_` twin."""

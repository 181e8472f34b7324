"""Arrays and whole backends, from one framework to the other.

`dlpack` converts one array, and `jax_bridge` and `torch_bridge` a backend. Only `signatures` needs neither framework,
so this file imports nothing.
"""

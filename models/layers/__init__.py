"""What architectures are made of, in neither framework.

A layer is a named tuple of arrays, and so a tree to JAX. `describe` makes one with a `Weight` in place of each array,
and calling a loaded one runs it. A `Matrix` may load as a `Quantized` one.

Among several ranks, a layer's first product is split by outputs and its last by inputs, and the results are summed.
"""

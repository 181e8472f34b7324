"""How both backends tile an activation on a GPU. `docs/kernels.md` has the reason."""

# Past this many results, every processor has several waves of programs.
_MANY = 2**22


def rows_factor(activation: str, results: int) -> int:
    """How many times the usual rows a program takes. A long formula hides less of the wait for memory."""
    return 2 if activation in ("situ", "gelu") and results >= _MANY else 1

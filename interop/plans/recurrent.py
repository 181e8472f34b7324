"""How both backends divide the convolution and the stepwise delta rule among programs."""

from typing import NamedTuple

from ..contracts.delta_rule import Heads

# Longer than any sequence, with room to add a row's number.
_WHOLE = 2**30


class Pieces(NamedTuple):
    """Sequences cut into pieces of `length` tokens. There are `leading` first pieces, and at most `further` others."""

    length: int
    leading: int
    further: int
    # Whether the average sequence has enough tokens to load several at once.
    is_long: bool


def pieces(tokens: int, sequences: int, ragged: bool, length: int, *, whole: bool) -> Pieces:
    """The padding of a `ragged` batch counts as one more sequence. With `whole`, nothing is cut."""
    leading, is_long = sequences + ragged if tokens else 0, tokens >= 4 * sequences
    if whole or tokens <= (length if ragged else length * sequences):
        return Pieces(_WHOLE, leading, 0, is_long)
    return Pieces(length, leading, (tokens - 1) // length, is_long)


class Shares(NamedTuple):
    """A program of the delta rule takes `rows` rows, one of `parts`, of the states of `heads` value heads in turn."""

    rows: int
    parts: int
    heads: int
    programs: int


def shares(
    heads: Heads, tokens: int, sequences: int, few_heads: int, few_rows: int, *, convolves: bool, norms: bool
) -> Shares:
    """A state's rows are independent, so a batch of `few_heads` gives each program only `few_rows`.

    But a key head's history may have only one reader, since it is overwritten. And the norm needs all rows of a head,
    so it then takes a second launch, which pays only if sequences have several tokens.
    """
    spreads = sequences * heads.value_heads < few_heads and not convolves and (tokens > sequences or not norms)
    rows = min(few_rows, heads.value_size) if spreads else heads.value_size
    parts, together = -(-heads.value_size // rows), heads.group if convolves else 1
    return Shares(rows, parts, together, sequences * heads.value_heads // together * parts if tokens else 0)

"""How both backends' `repack` kernels fill a word of the result, and when `gather_columns` stages rows."""

from typing import NamedTuple

from ..contracts.checks import Array
from ..contracts.repacking import Packing, word_bits

# Four bytes of shared memory for each column, and a thread's share of them in registers.
_FEWEST_STAGED_ROWS, _WIDEST_STAGED_ROW = 32, 2**14


class Moves(NamedTuple):
    """Each word of the result takes `count` neighbouring inputs of one output, into fields of `field` bits.

    Attributes:
        word: the bits in a word of the source.
        interleaves: the result is in exllama's order.
        from_one_word: all `count` codes lie in the same word of the source.
    """

    source: Packing
    bits: int
    word: int
    field: int
    count: int  # type: ignore[assignment]
    interleaves: bool
    from_one_word: bool

    @staticmethod
    def of(source: Packing, packed: Array, bits: int, to: str, result_word: int, *, ordered: bool) -> "Moves":
        """The plan for a result that is written in words of `result_word` bits."""
        field = bits + (bits == 3 and to == "codes")
        if to == "zeros":
            field = 32 if source.increment and bits == 8 else 8
        word, count = word_bits(packed), result_word // field
        from_one_word = source.packs_inputs and not ordered and bits != 3 and count * bits <= word
        return Moves(source, bits, word, field, count, to == "exllama" and bits < 8, from_one_word)


def stages_rows(rows: int, width: int, count: int) -> bool:
    """Whether `gather_columns` should read whole rows into shared memory, and pick its `count` columns there.

    L1 serves scattered elements a line at a time. That is still the better way for a few rows, or a few of the columns.
    """
    return rows >= _FEWEST_STAGED_ROWS and 0 < width <= 16 * count and max(width, count) <= _WIDEST_STAGED_ROW

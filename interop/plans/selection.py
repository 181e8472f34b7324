"""How a GPU finds the top k of a row, in both backends. One program takes the row.

Logits become keys: int32 that rise as the logits fall. The k-th key is found a digit at a time, by counting digits in
shared memory, and one running sum then places the chosen positions in order.

That costs several passes, so a window longer than a tile is first sifted. An even sample gives a floor that a few more
than k logits should exceed, and one pass lists those that do. If they are at least k and fit the list, they hold the
answer. Otherwise the passes run over the whole window: the sample decides the time, never the result.

A few long rows would leave most processors idle. Then a first launch sifts them in parts, each of which finds the same
floor and leaves its list in main memory.
"""

import dataclasses

# The key of -inf and of NaN, and a higher one for what is outside a window.
WORST, ABSENT = 0x7F800000, 2**31 - 1
DIGIT_BITS = 11
BINS = 1 << DIGIT_BITS
# A thread reads this many adjacent logits at once.
RUN = 4
SAMPLES = 4096
# The logits that a sift can list, each with its position. Triton cannot declare more than 48 KiB.
LISTED = 5856
# Shared memory, in words. The list, the bins and the result use its start in turn. A thread's last few may overrun it.
SUMS = 2 * (LISTED + 16)
VERDICT = SUMS + 4 * 32
WORDS = VERDICT + 4

# A part's row of main memory holds its list, and then how many logits it found.
PART_COUNT, PART_WORDS = 2 * LISTED, 2 * LISTED + 4
# Added to the rank of the floor. It matters in the longest windows, whose samples have few of the best logits.
MARGIN = 32

_TILE, _THREADS = 8192, 1024
# A second launch costs as much as sifting a few tiles.
_MAX_PARTS, _MAX_UNSPLIT_COLUMNS = 8, 4 * _TILE


@dataclasses.dataclass(frozen=True)
class Selection:
    """What a selection is compiled for.

    Attributes:
        sifts: whether a window can be long enough for a sift, and k leaves it room to err.
        parts: the programs that sift a row. If there is one, it is the one that chooses.
        tile: the columns that the threads take at once.
    """

    k: int
    queries: int
    sifts: bool
    parts: int
    threads: int
    tile: int

    @staticmethod
    def of(rows: int, columns: int, k: int, queries: int, processors: int) -> "Selection":
        """The plan for logits of this shape."""
        sifts = columns > _TILE and 3 * k < 2 * LISTED
        room = min(processors // max(rows, 1), _MAX_PARTS) if sifts and columns > _MAX_UNSPLIT_COLUMNS else 1
        return Selection(k, queries, sifts, 1 << max(room.bit_length() - 1, 0), _THREADS, _TILE)

    @property
    def own(self) -> int:
        """The adjacent columns of a tile that each thread holds."""
        return self.tile // self.threads

    @property
    def own_listed(self) -> int:
        """Likewise for the list."""
        return -(-LISTED // self.threads)

    @property
    def sampled(self) -> tuple[int, int]:
        """Over a window's length, these give two ranks in the sample: one a quarter past the k-th logit, and the last
        that the list can be expected to hold."""
        return self.k * SAMPLES * 5 // 4, LISTED * SAMPLES * 3 // 4

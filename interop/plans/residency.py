"""How both backends resolve residency. One program takes a group of tokens, and its threads share a few lists.

The program numbers its items: the cells, then the misses so far, then the current token's positions. An item's key is a
row of the host, and each position must learn the first item with its key. In a round, every item that does not know yet
lowers the bucket of its key's hash to its own number. If the winner of its bucket has its key, that is the first. The
rest go again with another hash. A minimum does not depend on the threads' order, so every run gives the same result.

Until the cells have been dealt, the result holds `-2 - item` for a position that needs one.
"""

import dataclasses

# Each round's claims are lower than the last's by this much, which is more than any item's number.
ROUND = 1 << 17
# 2**32 over the golden ratio, as an int32. A round hashes with an odd multiple of it.
GOLDEN = 0x9E3779B1 - 2**32


@dataclasses.dataclass(frozen=True)
class Residency:
    """What a resolver is compiled for. The properties up to `words` are where its lists start."""

    k: int
    cells: int
    page_size: int
    host_page_size: int
    page_stride: int

    @property
    def bucket_bits(self) -> int:
        """There are at least as many buckets as cells."""
        return max((self.cells - 1).bit_length(), 4)

    @property
    def scalar(self) -> int:
        """A word that all threads read. Before it are the warps' partial sums."""
        return 32

    @property
    def keys(self) -> int:
        """Each item's row, or -1."""
        return self.scalar + 1

    @property
    def firsts(self) -> int:
        """The first item with each one's key, or -1 while that is unknown."""
        return self.keys + 2 * self.cells + self.k

    @property
    def hits(self) -> int:
        """Whether each cell holds a chosen row."""
        return self.firsts + 2 * self.cells + self.k

    @property
    def buckets(self) -> int:
        """Between rounds, these hold each new miss's item, and at last the free cells and, backwards, the others."""
        return self.hits + self.cells

    @property
    def words(self) -> int:
        """All that the threads share."""
        return self.buckets + (1 << self.bucket_bits)

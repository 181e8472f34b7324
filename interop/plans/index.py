"""How both backends divide the indexer's logits among programs, from shapes alone.

A program takes a tile of tokens and some of its blocks of keys. It holds one block at a time and runs the tile's
queries past it, so a decode reads each key once, and a prefill once for `TOKENS` tokens. In a ragged batch, tiles are
found as `attention.py` says, with a token for a row.

Shapes do not show how many keys there are. So a tile has a fixed number of programs, which take its blocks in turn.
"""

import dataclasses

from ..contracts.checks import Array
from ..contracts.index_keys import groups_of
from ..records import Record, indexer_record

TOKENS = 32
_PROGRAMS_PER_PROCESSOR = 16


def batch_tiles(tokens: int, sequences: int, ragged: bool) -> int:
    """The tiles of a batch. A ragged one's include those of its padding rows."""
    if not tokens:
        return 0
    if not ragged:
        return sequences * -(-tokens // (sequences * TOKENS))
    return (tokens + (sequences + 1) * (TOKENS - 1)) // TOKENS


def shares(tiles: int, blocks: int, processors: int) -> int:
    """The programs of a tile that has at most `blocks` blocks."""
    return min(_PROGRAMS_PER_PROCESSOR * processors // max(tiles, 1) + 1, blocks)


@dataclasses.dataclass(frozen=True)
class KeyPages:
    """A cache of keys, with each page seen as one row of elements. A float cache has no `groups`."""

    page_size: int
    size: int
    groups: int

    @staticmethod
    def of(cache: Array, size: int) -> "KeyPages":
        """The layout of a cache that the contract has accepted."""
        return KeyPages(cache.shape[1], size, groups_of(cache, size))

    @property
    def group(self) -> int:
        """The values that share a scale."""
        return self.size // max(self.groups, 1)

    @property
    def record(self) -> Record:
        """How a quantized key is stored."""
        return indexer_record(self.size, self.group)

    @property
    def width(self) -> int:
        """The cache's last axis."""
        return self.record.size if self.groups else self.size

    @property
    def first_scale(self) -> int:
        """The byte of a page at which its scales begin."""
        return self.record.scales.offset(0, self.page_size)

"""How a model's arrays are shared out among ranks, of which each is one device."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple


class Span(NamedTuple):
    """The entries from `start` to `stop` along an axis, and then `padding` zeros."""

    start: int
    stop: int
    padding: int = 0

    @property
    def length(self) -> int:
        """With the padding."""
        return self.stop - self.start + self.padding


class Cut(NamedTuple):
    """A run of `size` entries. The first `copies` ranks all hold its first `share`, the next `copies` its next, ...

    Whatever a share has past the end of the run is zeros.
    """

    size: int
    share: int
    copies: int = 1

    def start(self, rank: int) -> int:
        """Where a rank's share begins."""
        return rank // self.copies * self.share


class Split(NamedTuple):
    """An axis of an array, which is some cuts end to end. A rank holds its share of each, end to end."""

    axis: int
    cuts: tuple[Cut, ...]

    def spans(self, rank: int, start: int, size: int) -> Iterator[Span]:
        """What a rank holds of the `size` entries from `start` on, counting from there."""
        origin = -start
        for cut in self.cuts:
            low, high, first = max(origin, 0), min(origin + cut.size, size), origin + cut.start(rank)
            begin, end = (min(max(edge, low), high) for edge in (first, first + cut.share))
            padding = cut.share - (end - begin) if high - low == cut.size else 0
            if begin < end or padding:
                yield Span(begin, end, padding)
            origin += cut.size


@dataclass(frozen=True)
class Sharding:
    """How many ranks run a model, and the ways in which they cut an axis.

    Attributes:
        by_experts: a rank holds some whole experts, and not a slice of each.
        granule: what a padded share is a multiple of, so that no group of quantized weights is cut.
        group: as the collectives take it.
    """

    ranks: int = 1
    by_experts: bool = False
    granule: int = 16
    group: Any = None

    def even(self, count: int, each: int = 1) -> Cut:
        """`count` things of `each` entries, such as heads. If they are fewer than the ranks, several hold each."""
        return Cut(count * each, max(count // self.ranks, 1) * each, copies=max(self.ranks // max(count, 1), 1))

    def padded(self, size: int) -> Cut:
        """Entries of any number."""
        return Cut(size, size if self.ranks == 1 else -(-size // (self.ranks * self.granule)) * self.granule)

    def whole(self, size: int) -> Cut:
        """Entries that every rank holds."""
        return Cut(size, size, copies=self.ranks)

    def once(self, size: int) -> Cut:
        """Entries that are zeros on all ranks but the first, so that a sum over the ranks counts them once."""
        return Cut(size, size)

    def split(self, axis: int, *cuts: Cut) -> Split | None:
        """None if every rank would hold all of the axis."""
        return Split(axis, cuts) if any(cut.copies < self.ranks for cut in cuts) else None

"""How both backends find the top k of a long row, from shapes alone.

A row's columns are the leaves of a tree, in which each node holds the largest of four adjacent children. The best k
nodes of a level are all children of the best k of the level above: any other has k nodes ahead of it, one under each
of those. That holds with ties too, since both levels give them to the lowest index. So a program walks down from the
lowest level that fits its registers, and never holds more than four times k candidates.

Among candidates, the k-th is found by bisecting keys: floats' bits, arranged to order as int32 do.
"""

import dataclasses

FAN, FAN_BITS = 4, 2
# The levels above the leaves. A node of the highest still lies within a warp of the kernel that builds them.
LEVELS = 3
# The columns that one program of that kernel takes.
CHUNK = 4096
# The key of what is outside a window, below that of -inf.
ABSENT = -(2**31)
INFINITY_BITS = 0x7F800000
# One running sum counts both the candidates above the threshold and, in these low bits, those equal to it.
TIE_BITS = 16

_LEAST_CAPACITY = 128
_UNUSED_BITS = {"float32": 0, "bfloat16": 16, "float16": 13}


@dataclasses.dataclass(frozen=True)
class Selection:
    """What a selection is compiled for.

    Attributes:
        capacity: the nodes whose children a program holds, a power of two.
        shift: the low bits of a float32 that the logits' dtype leaves 0. Keys drop them, which shortens the search.
    """

    k: int
    queries: int
    capacity: int
    shift: int

    @staticmethod
    def of(columns: int, dtype: str, k: int, queries: int) -> "Selection":
        """The plan for rows of this width."""
        needed = max(k, _LEAST_CAPACITY, -(-columns // FAN ** (LEVELS + 1)))
        return Selection(k, queries, 1 << (needed - 1).bit_length(), _UNUSED_BITS[dtype])

    @property
    def lowest(self) -> int:
        """The key of -inf."""
        return -(INFINITY_BITS >> self.shift)

    @property
    def reach(self) -> int:
        """The keys in four binades. The k-th logit is seldom further below the largest, so a search starts there."""
        return 4 << 23 - self.shift

    def tree_width(self, columns: int) -> int:
        """The entries that hold a row's tree, or 0 if no window needs one.

        A level of `n` nodes takes entries `n` to `2 * n`, so the next one up lies below it.
        """
        return 0 if columns <= FAN * self.capacity else 2 * -(-columns // CHUNK) * CHUNK // FAN

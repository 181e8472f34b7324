"""Records: the rows of a cache that carry their own scales, each described once for its writer and its readers.

A cache of records is uint8 `[pages, page_size, record.size]`. A row's leading values are codes, each of which stands
for itself times its group's scale. The rest, its tail, are not scaled. Multi-byte elements are little-endian.

| `record` | Bytes | Codes | A scale is | Tail |
| --- | ---: | --- | --- | --- |
| "fp8_g128" | 656 | 512 e4m3, in groups of 128 | A float32 power of two | 64 bfloat16 |
| "fp8_g128_unrounded" | 656 | Likewise | Any float32 | 64 bfloat16 |
| "fp8_g128_float16" | 656 | Likewise | A float32 power of two | 64 float16 |
| "fp8_g128_no_rope" | 528 | Likewise | A float32 power of two | None |
| "fp8_g64" | 584 | 448 e4m3, in groups of 64 | An exponent byte | 64 bfloat16 |
| "fp8_g32" | 528 | 512 e4m3, in groups of 32 | An exponent byte | None |
| "fp4_g16" | 352 | 512 E2M1, in groups of 16 | An e4m3 | 64 e4m3 |

A page of "fp8_g64", or of an indexer's keys, keeps all its scales after all its other bytes, so `cache[page, row]` is
not one token's. `Field.offset` finds a token's bytes in any layout.
"""

from typing import Any, NamedTuple

from .formats import FP8

_ITEM_SIZES = {"float32": 4, "bfloat16": 2, "float16": 2, FP8: 1, "uint8": 1}


class Field(NamedTuple):
    """`count` adjacent elements of each token. In a page they recur every `stride` bytes.

    Attributes:
        start: the first one's byte within a stride.
        after: how many bytes of each token the page holds before the first stride.
    """

    dtype: str
    count: int  # type: ignore[assignment]
    start: int
    stride: int
    after: int = 0

    @property
    def itemsize(self) -> int:
        """The bytes of an element."""
        return _ITEM_SIZES[self.dtype]

    @property
    def size(self) -> int:
        """The bytes of a token's elements."""
        return self.count * self.itemsize

    def offset(self, row: Any, page_size: int) -> Any:
        """The byte of its page at which a row's elements begin, for an index of any framework."""
        return self.after * page_size + self.start + row * self.stride


class Record(NamedTuple):
    """A layout, and the rule by which its scales are found.

    With `amax` for a group's largest magnitude, to which NaN does not count, a scale is
    `max(max(amax, min_amax) / top, min_scale)` in float32, where `top` is 448 or 6. If `rounds_up`, it is then raised
    to a power of two, or for fp4 to an e4m3. An fp8 code is the nearest to `x / scale`, and an fp4 code the nearest to
    `x * (1 / scale)`. Both saturate.

    Attributes:
        codes: float8_e4m3fn, or uint8 for two E2M1 a byte, the first lowest.
        scales: float32, float8_e4m3fn, or uint8 for a byte `b` that stands for `2 ** (b - 127)`. Any beyond the last
            group's are 0.
        group: how many codes share a scale.
    """

    codes: Field
    scales: Field
    tail: Field | None
    group: int
    min_amax: float = 0.0
    min_scale: float = 0.0
    rounds_up: bool = True

    @property
    def is_fp4(self) -> bool:
        """Whether the codes are E2M1."""
        return self.codes.dtype == "uint8"

    @property
    def top(self) -> float:
        """The largest code."""
        return 6.0 if self.is_fp4 else 448.0

    @property
    def coded(self) -> int:
        """How many of a row's values are codes."""
        return self.codes.count * (2 if self.is_fp4 else 1)

    @property
    def groups(self) -> int:
        """How many scales a row uses."""
        return self.coded // self.group

    @property
    def width(self) -> int:
        """The values of a row."""
        return self.coded + (self.tail.count if self.tail else 0)

    @property
    def size(self) -> int:
        """The bytes of a token, which is the last axis of a cache."""
        return self.codes.size + self.scales.size + (self.tail.size if self.tail else 0)

    @property
    def has_scales_apart(self) -> bool:
        """Whether a page keeps its scales after everything else."""
        return self.scales.after > 0

    def scale_place(self, group: Any) -> Any:
        """Which of a row's scales is `group`'s, for an index of any framework. fp4's lie as a transposed 8 by 4."""
        return (group & 3) * 8 + (group >> 2) if self.is_fp4 else group


def _in_groups_of_128(tail: str | None, min_scale: float = 1e-4, rounds_up: bool = True) -> Record:
    size = 656 if tail else 528
    codes, scales = Field(FP8, 512, 0, size), Field("float32", 4, 512, size)
    return Record(codes, scales, Field(tail, 64, 528, size) if tail else None, 128, 0.0, min_scale, rounds_up)


RECORDS = {
    "fp8_g128": _in_groups_of_128("bfloat16"),
    "fp8_g128_unrounded": _in_groups_of_128("bfloat16", min_scale=2.0**-126, rounds_up=False),
    "fp8_g128_float16": _in_groups_of_128("float16"),
    "fp8_g128_no_rope": _in_groups_of_128(None),
    "fp8_g64": Record(
        Field(FP8, 448, 0, 576), Field("uint8", 8, 0, 8, after=576), Field("bfloat16", 64, 448, 576), 64, min_amax=1e-4
    ),
    "fp8_g32": Record(Field(FP8, 512, 0, 528), Field("uint8", 16, 512, 528), None, 32, min_amax=1e-4),
    "fp4_g16": Record(
        Field("uint8", 256, 0, 352), Field(FP8, 32, 320, 352), Field(FP8, 64, 256, 352), 16, min_scale=2.0**-9
    ),
}


def record_named(name: str) -> Record:
    """The record that an op's `record` option names."""
    if name not in RECORDS:
        raise ValueError(f"record must be one of {', '.join(RECORDS)}, got {name!r}")
    return RECORDS[name]


def indexer_record(width: int = 128, group: int = 128, rounds_up: bool = True) -> Record:
    """An indexer's key: `width` e4m3 codes, and a float32 for each `group` of them at the end of the page."""
    groups = width // group
    scales = Field("float32", groups, 0, 4 * groups, after=width)
    return Record(Field(FP8, width, 0, width), scales, None, group, min_amax=1e-4, rounds_up=rounds_up)

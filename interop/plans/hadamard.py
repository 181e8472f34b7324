"""The Hadamard transform by threads that each hold runs of 8 adjacent elements, as four pairs.

The tensor cores expect a thread's pairs in other places. But the matrix is the same under any reordering of its
indices' bits, so the pairs are multiplied where they lie, and each result lands where its operand was.
"""

from typing import NamedTuple

RUN, QUAD, WARP = 8, 4, 32
NARROWEST = QUAD * RUN
_FEWEST_THREADS, _FEWEST_LOADS = 128, 4


class Runs(NamedTuple):
    """A chunk is a run from each of some `lanes`. A row is `warps` shares, each of some adjacent `chunks`.

    A program's `threads` take as many rows as they can hold, `turns` times.
    """

    lanes: int
    warps: int
    chunks: int
    threads: int
    turns: int

    @staticmethod
    def of(width: int) -> "Runs":
        """Never more warps than chunks, so that one swap brings a thread all that it lacks."""
        lanes = WARP if width >= WARP * RUN else QUAD
        chunks = width // (lanes * RUN)
        warps = 1 if chunks <= _FEWEST_LOADS else 1 << (chunks.bit_length() - 1) // 2
        chunks //= warps
        return Runs(lanes, warps, chunks, max(lanes * warps, _FEWEST_THREADS), max(_FEWEST_LOADS // chunks, 1))

    @property
    def rows(self) -> int:
        """Those of a program."""
        return self.turns * self.threads // (self.lanes * self.warps)


def chunk_code(dtype: str, lanes: int, terms: int) -> str:
    """PTX that transforms a chunk. The operands are 8 float32 results, then the run's four words."""

    def signs(kind: str) -> str:
        """A thread's pair of the 8 by 8 matrix, and its negative."""
        ones = "0x3F803F80" if kind == "bf16" else "0x3C003C00"
        return f"xor.b32 plus, flips, {ones}; xor.b32 minus, plus, 0x80008000;"

    def multiply_add(kind: str, sums: str, left: str, right: str, addend: str = "zero, zero, zero, zero") -> str:
        shape = f"m16n8k16.row.col.f32.{kind}.{kind}.f32"
        return f"mma.sync.aligned.{shape} {{{sums}}}, {{{left}}}, {{{right}}}, {{{addend}}};"

    def take_term(pair: str, low: str, high: str) -> str:
        """Round two sums to a pair of bfloat16, and leave them what that lacks."""
        return (
            f"cvt.rn.bf16x2.f32 {pair}, {high}, {low}; shl.b32 bits, {pair}, 16; sub.f32 {low}, {low}, bits;"
            f"and.b32 bits, {pair}, 0xFFFF0000; sub.f32 {high}, {high}, bits;"
        )

    kind, matrix = "bf16" if dtype == "bfloat16" else "f16", "plus, plus, plus, minus"
    # A lane's row of the matrix is its quad, and its columns are twice its place there and the next.
    code = """.reg .b32 lane, bits, flips, plus, minus, first, second, zero, sum<8>;
        mov.b32 zero, 0; mov.u32 lane, %laneid;
        shr.u32 bits, lane, 3; and.b32 bits, bits, lane; popc.b32 bits, bits; and.b32 bits, bits, 1;
        mul.lo.u32 flips, bits, 0x80008000; shr.u32 bits, lane, 2; shl.b32 bits, bits, 31; xor.b32 flips, flips, bits;
    """ + signs(kind)
    if lanes == QUAD:
        # The runs are the left operand, whose rows never mix. The halves of a run are two rows.
        code += multiply_add(kind, "sum0, sum1, sum4, sum5", "$8, $10, $9, $11", "plus, plus")
        code += multiply_add(kind, "sum2, sum3, sum6, sum7", "$8, $10, $9, $11", "plus, minus")
        for i in range(4):
            code += f"add.f32 ${i}, sum{i}, sum{i + 4}; sub.f32 ${i + 4}, sum{i}, sum{i + 4};"
        return "{" + code + "}"
    # The runs are a right operand of 16 by 16. A product comes out transposed, ready to be the next one's.
    code += multiply_add(kind, "sum0, sum1, sum2, sum3", matrix, "$8, $9")
    code += multiply_add(kind, "sum4, sum5, sum6, sum7", matrix, "$10, $11") + signs("bf16")
    for i in (0, 2):
        results, addend = f"${i}, ${i + 1}, ${i + 4}, ${i + 5}", "zero, zero, zero, zero"
        for _ in range(terms):
            code += take_term("first", f"sum{i}", f"sum{i + 1}") + take_term("second", f"sum{i + 4}", f"sum{i + 5}")
            code += multiply_add("bf16", results, matrix, "first, second", addend)
            addend = results
    return "{" + code + "}"

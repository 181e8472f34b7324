"""PTX that both backends run, mostly for threads that work together on int32 words in a `space`, "shared" or "global".

Neither language can address shared memory by element. `first` is the number of an instruction's first operand.
"""

# Each lane's sum of `$1` over the lanes up to and with itself.
SUM_OF_EARLIER_LANES = (
    "{ .reg .b32 lower; .reg .pred exists; mov.b32 $0, $1;"
    + "".join(f"shfl.sync.up.b32 lower|exists, $0, {1 << i}, 0, -1; @exists add.s32 $0, $0, lower;" for i in range(5))
    + "}"
)
SUM_OF_WARP = "redux.sync.add.s32 $0, $1, -1;"
# One step of Newton's, which is all that `rcp.rn` does for a number of ordinary size.
INVERSE = """{
    .reg .f32 estimate, negated, error;
    rcp.approx.ftz.f32 estimate, $1;
    neg.f32 negated, $1;
    fma.rn.f32 error, negated, estimate, 1.0;
    fma.rn.f32 $0, estimate, error, estimate;
}"""


def load(words: int, space: str = "shared") -> str:
    """Read 1, 2 or 4 aligned words. The operands are those, then the address."""
    registers = ", ".join([f"${i}" for i in range(words)])
    return f"ld.{space}{f'.v{words}' if words > 1 else ''}.b32 {{{registers}}}, [${words}];"


def store(words: int, first: int, space: str = "shared") -> str:
    """Write them. The operands are a predicate, the address and the words."""
    registers = ", ".join([f"${first + 2 + i}" for i in range(words)])
    return f"@${first} st.{space}{f'.v{words}' if words > 1 else ''}.b32 [${first + 1}], {{{registers}}};"


def prefetch_row(size: int, first: int) -> str:
    """Have Hopper's copy engine call `size` bytes into L2, in aligned runs of 16. The operand is their address."""
    ask = f"@leads cp.async.bulk.prefetch.L2.global [${first}], {size};"
    return f"{{ .reg .b32 thread; .reg .pred leads; mov.u32 thread, %tid.x; setp.eq.u32 leads, thread, 0; {ask} }}"


def lower(first: int, space: str = "shared") -> str:
    """Bring a word down to a value, atomically. The operands are as a store's."""
    return f"@${first} red.{space}.min.s32 [${first + 1}], ${first + 2};"


def count(bins: int, first: int) -> str:
    """Add 1 to a shared word if its index is below `bins`, unsigned. The operands are the index and the address."""
    return (
        f"{{ .reg .pred inside; setp.lt.u32 inside, ${first}, {bins}; @inside red.shared.add.u32 [${first + 1}], 1; }}"
    )


def append(entries: int, words: int, first: int) -> str:
    """Write the wanted entries to adjacent shared words. The operands are the address, the predicates and the words."""
    code = f"{{ .reg .b32 next; mov.b32 next, ${first};"
    for i in range(entries):
        wanted = f"@${first + 1 + i}"
        registers = ", ".join([f"${first + 1 + entries + i * words + word}" for word in range(words)])
        code += f"{wanted} st.shared{f'.v{words}' if words > 1 else ''}.b32 [next], {{{registers}}};"
        code += f"{wanted} add.s32 next, next, {4 * words};"
    return code + "}"


def count_true(predicates: int) -> str:
    """How many of the predicates after `$0` hold. LLVM would pack them into bits first, at twice the cost."""
    return "mov.b32 $0, 0;" + "".join([f"@${1 + i} add.s32 $0, $0, 1;" for i in range(predicates)])

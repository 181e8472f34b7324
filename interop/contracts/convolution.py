"""The contract of the short causal convolution that comes before a recurrence."""

from typing import Literal

from .checks import FLOATS, Array, Results, dtype_name, expect, expect_choice, output, updated
from .sequences import expect_sequences

MAX_TAPS = 8


def causal_conv(
    x: Array,
    weight: Array,
    state: Array,
    slots: Array,
    *,
    bias: Array | None = None,
    activation: Literal["silu"] | None = "silu",
    query_starts: Array | None = None,
    has_state: Array | None = None,
    accepted: Array | None = None,
    out: Array | None = None,
) -> Results:
    """Convolve each channel with its own last few inputs, in prefill or decode.

    A sequence's history, `taps - 1` inputs with the oldest first, is followed by its new ones. The last tap meets the
    current token. Inputs are first rounded to the state's dtype, so any split of a sequence gives the same results.

    Args:
        x: float `[tokens, channels]`.
        weight: any float dtype, `[taps, channels]`, with 2 to 8 taps.
        state: any float dtype, `[slots, columns, channels]`. A slot's first `taps - 1` columns are the history, and are
            overwritten with the last `taps - 1` inputs.
        slots: int32 `[sequences]`. A sequence whose slot is outside the state touches none, and its rows give 0.
        bias: any float dtype, `[channels]`, added before the activation.
        activation: "silu", or None.
        query_starts: int32 `[sequences + 1]`, each sequence's first row. Rows from the last entry on give 0. Without
            it, the rows are split evenly.
        has_state: bool or int32 `[sequences]`. Where it is false or 0, the history is zeros.
        accepted: int32 `[sequences]`, for speculation: how many tokens of the previous step were kept, from 1. The
            history then starts at column `accepted - 1`, and a sequence whose history would not lie in its slot is
            like one without a slot. The slot is overwritten, as far as it has columns, with that history less its
            oldest input, and then all the new inputs.
        out: overwritten with the result. It may be `x`, which makes long sequences slow.

    Returns:
        `(out, state)`. The first is like `x`, computed in float32 and rounded once.
    """
    tokens, channels = expect("x", x, ("tokens", "channels"), FLOATS)
    if channels == 0:
        raise ValueError("x must have at least one channel")
    taps, _ = expect("weight", weight, ("taps", channels), FLOATS)
    expect_history("weight", taps, "state", state, channels)
    if bias is not None:
        expect("bias", bias, (channels,), FLOATS)
    if activation is not None:
        expect_choice("activation", activation, ("silu",))
    sequences = expect_sequences(tokens, slots, query_starts, has_state)
    if accepted is not None:
        expect("accepted", accepted, (sequences,), ("int32",))
    return output(out, (tokens, channels), dtype_name(x)), updated("state", state)


def expect_history(weight_name: str, taps: int, name: str, state: Array, channels: int, drafts: int = 0) -> None:
    """Check the number of taps, and that a slot holds their history and `drafts` inputs more."""
    if not 2 <= taps <= MAX_TAPS:
        raise ValueError(f"{weight_name} must have 2 to {MAX_TAPS} taps, got {taps}")
    slots, columns, _ = expect(name, state, ("slots", "columns", channels), FLOATS)
    if slots == 0:
        raise ValueError(f"{name} must have at least one slot")
    if columns < taps - 1 + drafts:
        raise ValueError(f"{name} must have at least {taps - 1 + drafts} columns, got {columns}")


OPS = (causal_conv,)

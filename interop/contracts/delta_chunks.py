"""The contracts of the delta rule's chunked form, whole and in its two halves.

Each sequence is cut into chunks of 64 tokens from its first, and the chunks of all sequences are numbered in order. In
a chunk, let `c[t]` be the sum of the gates up to and including token `t`, `e` the last token, and

    <x[t], y[s]> = sum(x[t] * y[s] * exp(c[t] - c[s]))
    inverse      = (diag(1 / beta) + <k[t], k[s]> where s < t) ** -1

The first half needs no state, and makes these. All but `decay` are rounded to the dtype of `q`.

    decayed_q = q * exp(c)           w = inverse @ (k * exp(c))    scores = scale * <q[t], k[s]> where s <= t
    decayed_k = k * exp(c[e] - c)    u = inverse @ v               decay  = exp(c[e])

The second half takes a sequence's state `S` through its chunks:

    change = u - w @ S.T
    out    = scale * decayed_q @ S.T + scores @ change
    S      = S * decay + change.T @ decayed_k
"""

from .checks import FLOATS, Array, Results, dtype_name, expect, expect_number, output, updated
from .convolution import expect_history
from .delta_rule import Heads, expect_gates, expect_heads, expect_taps
from .sequences import expect_sequences

CHUNK = 64
# What a processor's registers and shared memory hold of a chunk.
MAX_HEAD_SIZE = 256
# A lower gate, as a power of two, decays as completely. Minus infinity would turn a masked product into NaN.
LEAST_GATE = -256.0


def most_chunks(tokens: int, sequences: int) -> int:
    """How many chunks there can be, whatever the lengths."""
    return min(tokens, (tokens + (CHUNK - 1) * sequences) // CHUNK)


def chunked_delta_rule(
    q: Array,
    k: Array | None,
    v: Array | None,
    gate: Array,
    beta: Array,
    state: Array,
    slots: Array,
    *,
    a_log: Array | None = None,
    gate_bias: Array | None = None,
    lower_bound: float | None = None,
    beta_scale: float = 1.0,
    normalize: bool = False,
    scale: float | None = None,
    query_starts: Array | None = None,
    has_state: Array | None = None,
    checkpoint_offsets: Array | None = None,
    checkpoint_slots: Array | None = None,
    checkpoints: Array | None = None,
    out: Array | None = None,
) -> Results:
    """Run the gated delta rule, or Kimi delta attention, 64 tokens at a time on the tensor cores. It is for prefill.

    The recurrence is that of `delta_step`, and the two may take turns on one state. No gate is too strong for it.

    Args:
        q: float `[tokens, key_heads, key_size]`. Or `[tokens, channels]`, packed: all queries, all keys, all values.
        k: like `q`, or None if that is packed.
        v: `[tokens, value_heads, value_size]` in the dtype of `q`, or None if that is packed. Runs of value heads share
            a key head. Neither size may pass 256.
        gate: any float dtype, `[tokens, value_heads]` or `[tokens, value_heads, key_size]`: the decay's logarithm.
        beta: any float dtype, `[tokens, value_heads]`.
        state: any float dtype, `[slots, value_heads, value_size, key_size]`. It is overwritten.
        slots: int32 `[sequences]`. A sequence whose slot is outside the state touches none, and its rows give 0.
        a_log: any float dtype, `[value_heads]`. With it, `gate` and `beta` are first activated as by `delta_gates`.
        gate_bias: as in `delta_gates`.
        lower_bound: as in `delta_gates`.
        beta_scale: multiplies the activated `beta`.
        normalize: divide each head of `q` and `k` by `sqrt(sum of squares + 1e-6)`.
        scale: `key_size ** -0.5` by default.
        query_starts: int32 `[sequences + 1]`, each sequence's first row. Rows from the last entry on give 0. Without
            it, the rows are split evenly.
        has_state: bool or int32 `[sequences]`. Where it is false, the state starts from zeros.
        checkpoint_offsets: int32 `[sequences]`. The state after that many of a sequence's tokens is kept for a prefix
            cache, if it has that many and they are a positive multiple of 64.
        checkpoint_slots: int32 `[sequences]`, the rows that take those states. One outside the array writes nothing.
        checkpoints: any float dtype, `[rows, value_heads, value_size, key_size]`, overwritten at those rows. Without
            it they are rows of `state`, which must not be among `slots`.
        out: overwritten with the result. It may be `v`.

    Returns:
        `(out, state, checkpoints)`, the last None unless given. `out` is `[tokens, value_heads, value_size]` in the
        dtype of `q`. Sums and the running state are float32, and the operands of products have the dtype of `q`.
    """
    heads, tokens = expect_heads(q, k, v, state), q.shape[0]
    _expect_inputs(tokens, heads, gate, beta, a_log, gate_bias, lower_bound, beta_scale, scale)
    expect_sequences(tokens, slots, query_starts, has_state)
    kept = _expect_checkpoints(state, slots, checkpoint_offsets, checkpoint_slots, checkpoints)
    return output(out, (tokens, heads.value_heads, heads.value_size), dtype_name(q)), updated("state", state), *kept


def prepare_delta_chunks(
    q: Array,
    k: Array,
    v: Array,
    gate: Array,
    beta: Array,
    query_starts: Array,
    *,
    a_log: Array | None = None,
    gate_bias: Array | None = None,
    lower_bound: float | None = None,
    beta_scale: float = 1.0,
    normalize: bool = False,
    scale: float | None = None,
    conv_weight: Array | None = None,
    conv_state: Array | None = None,
    slots: Array | None = None,
    has_state: Array | None = None,
    out_q: Array | None = None,
    out_w: Array | None = None,
    out_u: Array | None = None,
    out_k: Array | None = None,
    out_scores: Array | None = None,
    out_decay: Array | None = None,
) -> Results:
    """The half of `chunked_delta_rule` that needs no state, for an engine that calls the halves itself.

    `contracts.delta_chunks` defines the results. Padding rows and chunks past the last are not written.

    Args:
        q: float `[tokens, key_heads, key_size]`.
        k: like `q`.
        v: `[tokens, value_heads, value_size]`, in the dtype of `q`.
        gate: as in `chunked_delta_rule`.
        beta: as in `chunked_delta_rule`.
        query_starts: int32 `[sequences + 1]`, each sequence's first row.
        a_log: as in `chunked_delta_rule`.
        gate_bias: as in `chunked_delta_rule`.
        lower_bound: as in `chunked_delta_rule`.
        beta_scale: as in `chunked_delta_rule`.
        normalize: as in `chunked_delta_rule`.
        scale: as in `chunked_delta_rule`.
        conv_weight: any float dtype, `[taps, channels]` or `[taps, 3, channels / 3]`, over all queries, all keys and
            all values. With it, they first go through `causal_conv` and its silu. Heads must not be grouped.
        conv_state: the state of `causal_conv`, in the dtype of `q`. It is overwritten.
        slots: int32 `[sequences]`, its rows. A sequence whose slot is outside it is convolved to zeros.
        has_state: bool or int32 `[sequences]`. Where it is false, the convolution starts from zeros.
        out_q: overwritten with `decayed_q`, `[tokens, value_heads, key_size]`.
        out_w: overwritten with `w`, `[tokens, value_heads, key_size]`.
        out_u: overwritten with `u`, `[tokens, value_heads, value_size]`.
        out_k: overwritten with `decayed_k`, `[chunks, value_heads, 64, key_size]`, which is 0 past a short chunk's end.
            It must have room for every chunk. By default there is room for any lengths.
        out_scores: overwritten with `scores`, `[tokens, value_heads, 64]`, which is 0 for a chunk's later tokens.
        out_decay: overwritten with `decay`, float32 `[chunks, value_heads, key_size]`.

    Returns:
        `(decayed_q, w, u, decayed_k, scores, decay, conv_state)`, the last None without a convolution.
    """
    tokens, key_heads, key_size = expect("q", q, ("tokens", "key_heads", "key_size"), FLOATS)
    dtype = dtype_name(q)
    expect("k", k, (tokens, key_heads, key_size), (dtype,))
    _, value_heads, value_size = expect("v", v, (tokens, "value_heads", "value_size"), (dtype,))
    if not key_heads or not value_heads or value_heads % key_heads:
        raise ValueError(f"the heads of q must divide the {value_heads} value heads, got {key_heads}")
    heads = Heads(key_heads, value_heads, key_size, value_size)
    _expect_inputs(tokens, heads, gate, beta, a_log, gate_bias, lower_bound, beta_scale, scale)
    [bounds] = expect("query_starts", query_starts, ("sequences + 1",), ("int32",))
    if bounds == 0:
        raise ValueError("query_starts must have at least one entry")
    if conv_weight is not None and conv_state is not None and slots is not None:
        expect_sequences(tokens, slots, query_starts, has_state)
        _expect_convolution(heads, dtype, conv_weight, conv_state)
    elif conv_weight is not None or conv_state is not None or slots is not None or has_state is not None:
        raise ValueError("a convolution needs conv_weight, conv_state and slots")
    chunks = most_chunks(tokens, bounds - 1)
    if out_k is not None:
        chunks, *_ = expect("out_k", out_k, ("chunks", value_heads, CHUNK, key_size), (dtype,))
    return (
        output(out_q, (tokens, value_heads, key_size), dtype, "out_q"),
        output(out_w, (tokens, value_heads, key_size), dtype, "out_w"),
        output(out_u, (tokens, value_heads, value_size), dtype, "out_u"),
        output(out_k, (chunks, value_heads, CHUNK, key_size), dtype, "out_k"),
        output(out_scores, (tokens, value_heads, CHUNK), dtype, "out_scores"),
        output(out_decay, (chunks, value_heads, key_size), "float32", "out_decay"),
        None if conv_state is None else updated("conv_state", conv_state),
    )


def walk_delta_chunks(
    decayed_q: Array,
    w: Array,
    u: Array,
    decayed_k: Array,
    scores: Array,
    decay: Array,
    state: Array,
    slots: Array,
    query_starts: Array,
    *,
    scale: float | None = None,
    has_state: Array | None = None,
    checkpoint_offsets: Array | None = None,
    checkpoint_slots: Array | None = None,
    checkpoints: Array | None = None,
    out: Array | None = None,
) -> Results:
    """The half of `chunked_delta_rule` that takes each state through the chunks that `prepare_delta_chunks` made.

    Args:
        decayed_q: float `[tokens, value_heads, key_size]`.
        w: like `decayed_q`.
        u: `[tokens, value_heads, value_size]`, in the same dtype.
        decayed_k: `[chunks, value_heads, 64, key_size]`, in the same dtype. It must be finite past a short chunk's end.
        scores: `[tokens, value_heads, 64]`, in the same dtype. Those of a chunk's later tokens may hold anything.
        decay: float32 `[chunks, value_heads, key_size]`.
        state: as in `chunked_delta_rule`. It is overwritten.
        slots: as in `chunked_delta_rule`.
        query_starts: the one that the chunks were made with.
        scale: the one that the chunks were made with.
        has_state: as in `chunked_delta_rule`.
        checkpoint_offsets: as in `chunked_delta_rule`.
        checkpoint_slots: as in `chunked_delta_rule`.
        checkpoints: as in `chunked_delta_rule`.
        out: overwritten with the result, which is like `u`.

    Returns:
        `(out, state, checkpoints)`, as from `chunked_delta_rule`.
    """
    tokens, heads, key_size = expect("decayed_q", decayed_q, ("tokens", "value_heads", "key_size"), FLOATS)
    dtypes = (dtype_name(decayed_q),)
    expect("w", w, (tokens, heads, key_size), dtypes)
    _, _, value_size = shape = expect("u", u, (tokens, heads, "value_size"), dtypes)
    _expect_sizes(key_size, value_size)
    chunks, *_ = expect("decayed_k", decayed_k, ("chunks", heads, CHUNK, key_size), dtypes)
    if tokens and not chunks:
        raise ValueError("decayed_k must have at least one chunk")
    expect("scores", scores, (tokens, heads, CHUNK), dtypes)
    expect("decay", decay, (chunks, heads, key_size), ("float32",))
    if 0 in expect("state", state, ("slots", heads, value_size, key_size), FLOATS):
        raise ValueError(f"state must not be empty, got shape {list(state.shape)}")
    expect("query_starts", query_starts, None, ("int32",))
    expect_sequences(tokens, slots, query_starts, has_state)
    if scale is not None:
        expect_number("scale", scale)
    kept = _expect_checkpoints(state, slots, checkpoint_offsets, checkpoint_slots, checkpoints)
    return output(out, shape, dtypes[0]), updated("state", state), *kept


def _expect_sizes(key_size: int, value_size: int) -> None:
    if not (0 < key_size <= MAX_HEAD_SIZE and 0 < value_size <= MAX_HEAD_SIZE):
        raise ValueError(f"keys and values must have 1 to {MAX_HEAD_SIZE} elements, got {key_size} and {value_size}")


def _expect_inputs(
    tokens: int,
    heads: Heads,
    gate: Array,
    beta: Array,
    a_log: Array | None,
    gate_bias: Array | None,
    lower_bound: float | None,
    beta_scale: float,
    scale: float | None,
) -> None:
    _expect_sizes(heads.key_size, heads.value_size)
    expect_gates(tokens, heads.value_heads, heads.key_size, gate, beta, a_log, gate_bias, lower_bound)
    expect_number("beta_scale", beta_scale)
    if scale is not None:
        expect_number("scale", scale)


def _expect_convolution(heads: Heads, dtype: str, weight: Array, state: Array) -> None:
    if heads.group > 1:
        raise ValueError(f"with a convolution, q must have the {heads.value_heads} heads of v, got {heads.key_heads}")
    taps = expect_taps(weight, heads)
    expect("conv_state", state, None, (dtype,))
    expect_history("conv_weight", taps, "conv_state", state, sum(heads.widths))


def _expect_checkpoints(
    state: Array, slots: Array, offsets: Array | None, rows: Array | None, checkpoints: Array | None
) -> Results:
    if offsets is not None and rows is not None:
        expect("checkpoint_offsets", offsets, slots.shape, ("int32",))
        expect("checkpoint_slots", rows, slots.shape, ("int32",))
    elif offsets is not None or rows is not None or checkpoints is not None:
        raise ValueError("a checkpoint needs checkpoint_offsets and checkpoint_slots")
    if checkpoints is None:
        return (None,)
    if 0 in expect("checkpoints", checkpoints, ("rows", *state.shape[1:]), FLOATS):
        raise ValueError("checkpoints must have at least one row")
    return (updated("checkpoints", checkpoints),)


OPS = (chunked_delta_rule, prepare_delta_chunks, walk_delta_chunks)

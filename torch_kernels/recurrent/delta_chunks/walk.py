"""The half that walks. A program holds some values' part of one head's state, and takes it through a sequence."""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from ...runtime import Strided, device_of, fixed_strides, launch, strided
from ...tiles import at, await_inputs
from ..sequences import resumes, rows_of, slot_of
from .chunks import CHUNK, Chunks, first_chunk_of, tile_width
from .triangles import product, token_pairs

_WARPS, _STAGES = 4, 3
# A program's values. The narrow block makes a step shorter, and serves while all its programs can run at once.
_NARROW, _WIDE = 32, 64


class Checkpoints(NamedTuple):
    """After how many tokens each sequence's state is kept, and in which row of `states`."""

    offsets: Any
    slots: Any
    states: Any


def walk(
    chunks: Chunks,
    state: Tensor,
    slots: Tensor,
    query_starts: Tensor | None,
    has_state: Tensor | None,
    checkpoints: Checkpoints | None,
    out: Tensor,
    scale: float,
    causal: bool,
) -> None:
    """Fill `out`, and overwrite the states. If the scores are known to be `causal`, they need no mask."""
    (capacity, heads, value_size, key_size), device = state.shape, device_of(out)
    tokens, sequences, key_width = len(out), len(slots), tile_width(key_size)
    is_light = key_width * out.itemsize <= 256
    crowded = sequences * heads * triton.cdiv(value_size, _NARROW) > device.processors
    block = min(_WIDE if crowded and is_light else _NARROW, tile_width(value_size))
    walkers = sequences + (query_starts is not None) if tokens else 0
    launch(
        _walk_delta_chunks_kernel,
        (walkers * heads * triton.cdiv(value_size, block),),
        warps=_WARPS,
        # A stage takes up to 64 KiB, of which only Hopper has room for several.
        stages=_STAGES if is_light and device.capability == 90 else 1,
        chunks=Chunks(*map(fixed_strides, chunks)),
        **_descriptors(chunks, block, is_light and device.capability == 90),
        state=fixed_strides(state),
        slots=strided(slots),
        query_starts=strided(query_starts),
        has_state=strided(has_state),
        checkpoints=None if checkpoints is None else Checkpoints(*map(fixed_strides, checkpoints)),
        out=fixed_strides(out),
        sequences=sequences,
        tokens=tokens,
        capacity=capacity,
        last_chunk=len(chunks.decay) - 1,
        checkpoint_rows=0 if checkpoints is None else len(checkpoints.states),
        scale=scale,
        HEADS=heads,
        KEY_SIZE=key_size,
        KEY_WIDTH=key_width,
        VALUE_SIZE=value_size,
        BLOCK=block,
        CAUSAL=causal,
    )


def _descriptors(chunks: Chunks, block: int, wanted: bool) -> dict[str, TensorDescriptor | None]:
    """For the copy engine, if it can cut out every tile. A step then has no addresses or masks to work out."""
    names, rows = ("q_tiles", "w_tiles", "u_tiles", "k_tiles", "score_tiles"), CHUNK.value
    key_size, value_size = chunks.w.shape[2], chunks.u.shape[2]
    is_dense = all(tensor.numel() and tensor.is_contiguous() and tensor.data_ptr() % 16 == 0 for tensor in chunks)
    if not (wanted and is_dense and key_size in (64, 128) and value_size % block == 0):
        return dict.fromkeys(names)
    matrices = [tensor.flatten(0, 2) if tensor.ndim == 4 else tensor.flatten(1) for tensor in chunks[:-1]]
    tiles = [rows, key_size], [rows, key_size], [rows, block], [rows, key_size], [rows, rows]
    return dict(zip(names, map(TensorDescriptor.from_tensor, matrices, tiles), strict=True))


@triton.jit(do_not_specialize=["sequences", "tokens", "capacity", "last_chunk", "checkpoint_rows"])
def _walk_delta_chunks_kernel(
    chunks: Chunks,
    q_tiles: tl.tensor_descriptor,
    w_tiles: tl.tensor_descriptor | None,
    u_tiles: tl.tensor_descriptor,
    k_tiles: tl.tensor_descriptor,
    score_tiles: tl.tensor_descriptor,
    state: Strided,
    slots: Strided,
    query_starts: Strided | None,
    has_state: Strided | None,
    checkpoints: Checkpoints | None,
    out: Strided,
    sequences: int,
    tokens: int,
    capacity: int,
    last_chunk: int,
    checkpoint_rows: int,
    scale: float,
    HEADS: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    KEY_WIDTH: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
    CAUSAL: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    blocks: tl.constexpr = (VALUE_SIZE + BLOCK - 1) // BLOCK
    sequence, head = tl.program_id(0) // (blocks * HEADS), tl.program_id(0) // blocks % HEADS
    first_value = tl.program_id(0) % blocks * BLOCK
    value = first_value + tl.arange(0, BLOCK)[None, :]
    row, column = token_pairs()
    key, channel = tl.arange(0, KEY_WIDTH)[None, :], tl.arange(0, KEY_WIDTH)[:, None]
    in_keys, in_values = key < KEY_SIZE, (value < VALUE_SIZE) | (VALUE_SIZE % BLOCK == 0)
    in_state = (channel < KEY_SIZE) & in_values
    dtype: tl.constexpr = out.base.dtype.element_ty
    await_inputs(PDL)
    start, end = rows_of(query_starts, sequence, sequences, tokens)
    slot = slot_of(slots, sequence, sequences, capacity)
    if (slot < 0) | (start >= end):
        for first in range(start, end, CHUNK):
            tl.store(at(out, (first + row, head, value)), 0.0, (first + row < end) & in_values)
        return

    # The state is held transposed, so that what streams by is always a product's left operand.
    own = at(state, (slot, head, value, channel))
    held = tl.load(own, in_state & resumes(has_state, sequence, sequences), 0.0).to(tl.float32)
    first_chunk = first_chunk_of(query_starts, sequence, sequences, tokens)
    decay = _decay_of(chunks, tl.minimum(first_chunk, last_chunk), head, channel, KEY_SIZE)
    if checkpoints is not None:
        kept_in = slot_of(checkpoints.slots, sequence, sequences, checkpoint_rows)
        kept_after = tl.load(at(checkpoints.offsets, (sequence,)))
        kept_after = tl.where((kept_in >= 0) & (kept_after <= end - start), kept_after, 0)

    for place in range(tl.cdiv(end - start, CHUNK)):
        first, chunk = start + place * CHUNK, tl.minimum(first_chunk + place, last_chunk)
        token, used = first.to(tl.int64) + row, row < end - first
        if w_tiles is not None:
            w = w_tiles.load([first, head * KEY_SIZE])
            u = u_tiles.load([first, head * VALUE_SIZE + first_value])
            queries = q_tiles.load([first, head * KEY_SIZE])
            keys = k_tiles.load([(chunk * HEADS + head) * CHUNK, 0])
            scores = score_tiles.load([first, head * CHUNK])
        else:
            w = tl.load(at(chunks.w, (token, head, key)), used & in_keys, 0.0)
            u = tl.load(at(chunks.u, (token, head, value)), used & in_values, 0.0)
            queries = tl.load(at(chunks.decayed_q, (token, head, key)), used & in_keys, 0.0)
            keys = tl.load(at(chunks.decayed_k, (chunk, head, row, key)), in_keys, 0.0)
            scores = tl.load(at(chunks.scores, (token, head, column)), used, 0.0)
        # Triton would not fetch so small a tile ahead by itself.
        next_decay = _decay_of(chunks, tl.minimum(chunk + 1, last_chunk), head, channel, KEY_SIZE)
        if not CAUSAL:
            scores = tl.where(column <= row, scores, 0.0).to(dtype)

        before = held.to(dtype)
        erased, recalled = product(w, before), product(queries, before)
        change = tl.where(used, u - erased, 0.0).to(dtype)
        held, decay = product(keys.T, change, held * decay), next_decay
        result = product(scores, change, recalled * scale)
        tl.store(at(out, (token, head, value)), result, used & in_values)
        if checkpoints is not None:  # noqa: SIM102  The first is settled when the kernel is compiled.
            if (place + 1) * CHUNK == kept_after:
                tl.store(at(checkpoints.states, (kept_in, head, value, channel)), held, in_state)
    tl.store(own, held, in_state)


@triton.jit
def _decay_of(chunks: Chunks, chunk: tl.tensor, head: tl.tensor, channel: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    return tl.load(at(chunks.decay, (chunk, head, channel)), channel < SIZE, 0.0)

"""Many tokens' writes into a transposed cache. Those in one band of slots share sectors, and are stored together."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...interop.cache_plan import BAND_ELEMENTS
from ..runtime import Strided, launch, strided
from ..tiles import at, await_inputs
from .codes import encoded
from .slots import load_scale

_NOTED_TOGETHER = 128
WARPS = 4


def write_bands(slots: Tensor, band: int, arguments: dict[str, Any]) -> None:
    """`arguments` are those of the kernel that writes each token alone."""
    tokens, capacity = len(slots), arguments["pages"] * arguments["PAGE_SIZE"]
    owners = strided(slots.new_empty(capacity, dtype=torch.int32))
    launch(
        _note_owners_kernel,
        (triton.cdiv(tokens, _NOTED_TOGETHER),),
        warps=4,
        slots=strided(slots),
        owners=owners,
        tokens=tokens,
        capacity=capacity,
        TOGETHER=_NOTED_TOGETHER,
    )
    launch(
        _write_bands_kernel,
        (tokens,),
        warps=WARPS,
        owners=owners,
        tokens=tokens,
        BAND=band,
        ELEMENTS=BAND_ELEMENTS,
        **arguments,
    )


@triton.jit(do_not_specialize=["tokens", "capacity"])
def _note_owners_kernel(
    slots: Strided, owners: Strided, tokens: int, capacity: int, TOGETHER: tl.constexpr, PDL: tl.constexpr
) -> None:
    token = tl.program_id(0) * TOGETHER + tl.arange(0, TOGETHER)
    await_inputs(PDL)
    slot = tl.load(at(slots, (token,)), token < tokens, -1)
    tl.store(at(owners, (slot,)), token, (slot >= 0) & (slot < capacity))


@triton.jit(do_not_specialize=["tokens", "pages"])
def _write_bands_kernel(
    k: Strided,
    v: Strided,
    k_cache: Strided,
    v_cache: Strided,
    slots: Strided,
    owners: Strided,
    k_scale: Strided | None,
    v_scale: Strided | None,
    tokens: int,
    pages: int,
    PAGE_SIZE: tl.constexpr,
    HEADS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    RUN: tl.constexpr,
    ROWS: tl.constexpr,
    ENCODING: tl.constexpr,
    BAND: tl.constexpr,
    ELEMENTS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    # Told that they are not contiguous, Triton gives adjacent slots to adjacent threads, whose stores then merge.
    place = tl.max_contiguous(tl.arange(0, BAND), 1)
    await_inputs(PDL)

    slot = tl.load(at(slots, (tl.program_id(0),)))
    page = slot // PAGE_SIZE
    if (slot >= 0) & (page < pages):
        # Nothing clears `owners`. An entry counts only if its token names that slot.
        first = slot - slot % BAND
        token = tl.load(at(owners, (first + place,)))
        is_token = (token >= 0) & (token < tokens)
        filled = tl.load(at(slots, (token,)), is_token, -1) == first + place
        # The programs of a band's tokens take turns at its elements.
        rank, peers = tl.sum((filled & (first + place < slot)).to(tl.int32)), tl.sum(filled.to(tl.int32))
        row, token, filled = ((first % PAGE_SIZE).to(tl.int32) + place)[:, None], token[:, None], filled[:, None]
        for start in range(rank * ELEMENTS, HEADS * max(HEAD_SIZE, VALUE_SIZE), tl.maximum(peers, 1) * ELEMENTS):
            element = tl.multiple_of(start, ELEMENTS) + tl.arange(0, ELEMENTS)[None, :]
            k_head, k_column, v_head, v_column = (
                element // HEAD_SIZE,
                element % HEAD_SIZE,
                element // VALUE_SIZE,
                element % VALUE_SIZE,
            )
            k_inside, v_inside = filled & (element < HEADS * HEAD_SIZE), filled & (element < HEADS * VALUE_SIZE)
            keys = tl.load(at(k, (token, k_head, k_column)), k_inside)
            values = tl.load(at(v, (token, v_head, v_column)), v_inside)
            key_scale = None if k_scale is None else load_scale(k_scale, k_head, HEADS)
            value_scale = None if v_scale is None else load_scale(v_scale, v_head, HEADS)
            k_codes, _ = encoded((keys,), key_scale, ENCODING)
            v_codes, _ = encoded((values,), value_scale, ENCODING)
            tl.store(at(k_cache, (page, k_head, k_column // RUN, row, k_column % RUN)), k_codes[0], k_inside)
            tl.store(at(v_cache, (page, v_head, row // ROWS, v_column, row % ROWS)), v_codes[0], v_inside)

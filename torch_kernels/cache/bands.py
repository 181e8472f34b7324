"""Many tokens' writes into a transposed cache. Those in one band of slots share sectors, and are stored together."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..runtime import Strided, launch, strided
from ..threads import call_into_l2
from ..tiles import at, await_inputs, padded_range
from .codes import encoded
from .slots import load_scale

_NOTED_TOGETHER = 128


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
        warps=4,
        owners=owners,
        tokens=tokens,
        BAND=band,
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
    PDL: tl.constexpr,
) -> None:
    # Told that they are not contiguous, Triton gives adjacent slots to adjacent threads, whose stores then merge.
    place = tl.max_contiguous(tl.arange(0, BAND), 1)
    k_column, v_column = padded_range(HEAD_SIZE), padded_range(VALUE_SIZE)
    await_inputs(PDL)

    slot = tl.load(at(slots, (tl.program_id(0),)))
    page = slot // PAGE_SIZE
    if (slot >= 0) & (page < pages):
        # Nothing clears `owners`. An entry counts only if its token names that slot.
        first = slot - slot % BAND
        token = tl.load(at(owners, (first + place,)))
        is_token = (token >= 0) & (token < tokens)
        filled = tl.load(at(slots, (token,)), is_token, -1) == first + place
        # The programs of a band's tokens take turns at its heads.
        rank, peers = tl.sum((filled & (first + place < slot)).to(tl.int32)), tl.sum(filled.to(tl.int32))
        first_row = (first % PAGE_SIZE).to(tl.int32)
        row, token = first_row + place[:, None], token[:, None]
        k_inside, v_inside = filled[:, None] & (k_column < HEAD_SIZE), filled[:, None] & (v_column < VALUE_SIZE)
        for head in range(rank, HEADS, tl.maximum(peers, 1)):
            keys = tl.load(at(k, (token, head, k_column[None, :])), k_inside)
            values = tl.load(at(v, (token, head, v_column[None, :])), v_inside)
            if PDL and peers < BAND:
                # L2 must complete a sector that is written in part, and is slow to fetch it only then. Each column is
                # asked for at one of the rows, so that a run's columns cover them all.
                column, some_row = (
                    tl.minimum(k_column, HEAD_SIZE - 1),
                    first_row + k_column * max(BAND // RUN, 1) % BAND,
                )
                call_into_l2(at(k_cache, (page, head, column // RUN, some_row, 0)))
                column, some_row = tl.minimum(v_column, VALUE_SIZE - 1), first_row + v_column % BAND
                call_into_l2(at(v_cache, (page, head, some_row // ROWS, column, some_row % ROWS)))
            k_codes, _ = encoded((keys,), None if k_scale is None else load_scale(k_scale, head, HEADS), ENCODING)
            v_codes, _ = encoded((values,), None if v_scale is None else load_scale(v_scale, head, HEADS), ENCODING)
            k_index = (page, head, k_column[None, :] // RUN, row, k_column[None, :] % RUN)
            tl.store(at(k_cache, k_index), k_codes[0], k_inside)
            tl.store(at(v_cache, (page, head, row // ROWS, v_column[None, :], row % ROWS)), v_codes[0], v_inside)

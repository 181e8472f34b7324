"""Sorting routes by expert, and moving their rows."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import torch
from torch import Tensor

from gemel.interop.contracts import Ops
from gemel.interop.contracts.checks import Array
from gemel.interop.contracts.sorting import SCALE_ROWS, most_blocks

from ..frameworks import Framework
from ..peer import Call
from ..row import TOKENS, Row, normal

MODEL, EXPERTS, TOP_K, HIDDEN, INNER = "DeepSeek-V3", 256, 8, 7168, 2048
BLOCK_SIZE = 64


def running_sum(f: Framework, counts: Array) -> Array:
    """0, then the sum up to each count."""
    return f.cast(f.xp.concatenate([counts[:1] * 0, f.xp.cumsum(counts, 0)]), f.xp.int32)


def plain_sort(f: Framework, ids: Array, experts: int) -> tuple[Array, Array]:
    """The routes in order, and where each expert starts."""
    order = f.cast(f.xp.argsort(ids.reshape(-1), stable=True), f.xp.int32)
    keys = ids.reshape(-1)[order]
    return order, f.cast(f.searchsorted(keys, f.arange(experts + 1, ids)), f.xp.int32)


def plain_blocks(f: Framework, counts: Array, blocks: int, block_size: int) -> tuple[Array, Array, Array, Array]:
    """Each slot's expert and its place in that expert's run, each block's label, and the length in use."""
    starts = running_sum(f, (counts + block_size - 1) // block_size * block_size)
    slot = f.arange(blocks * block_size, counts)
    # Inductor 2.11 cannot search a slice.
    expert = f.cast(f.searchsorted(starts, slot, side="right").clip(max=len(counts)) - 1, f.xp.int32)
    return expert, slot - starts[expert], f.xp.where(slot < starts[-1], expert, -1)[::block_size], starts[-1:]


def plain_align_routes(f: Framework, ids: Array, experts: int, block_size: int) -> list[Array]:
    order, offsets = plain_sort(f, ids, experts)
    routes, counts = len(order), f.xp.diff(offsets)
    expert, place, labels, used = plain_blocks(f, counts, most_blocks(routes, experts, block_size), block_size)
    return [f.xp.where(place < counts[expert], order[(offsets[expert] + place) % routes], routes), labels, used]


def plain_align_batches(f: Framework, counts: Array, capacity: int, block_size: int) -> list[Array]:
    expert, place, labels, used = plain_blocks(f, counts, len(counts) * capacity // block_size, block_size)
    return [f.xp.where(place < counts[expert], expert * capacity + place, len(counts) * capacity), labels, used]


def plain_describe_groups(f: Framework, groups: Array, hidden: int, inner: int) -> list[Array]:
    counts = f.xp.diff(groups)
    sides = ((2 * inner, hidden), (hidden, inner))
    sizes = [f.xp.stack([counts, *(f.xp.full_like(counts, size) for size in each)], 1) for each in sides]
    return [*sizes, running_sum(f, (counts + SCALE_ROWS - 1) // SCALE_ROWS * SCALE_ROWS)]


def plain_permute(f: Framework, x: Array, ids: Array, experts: int) -> list[Array]:
    order, offsets = plain_sort(f, ids, experts)
    positions = f.put(f.xp.zeros_like(order), order, f.arange(len(order), ids)).reshape(ids.shape)
    return [x[order // ids.shape[1]], order, positions, offsets]


def plain_combine_rows(f: Framework, y: Array, positions: Array = None, weights: Array = None) -> Array:
    terms = f.cast(y, f.xp.float32) if positions is None else f.cast(y[positions], f.xp.float32) * weights[..., None]
    return f.cast(terms.sum(1), y.dtype)


def plain_gather_rows(f: Framework, x: Array, indices: Array) -> Array:
    return x[indices]


def permute(backend: Ops, x: Array, ids: Array, experts: int) -> list[Array]:
    """What `moe_permute` does."""
    order, positions, offsets = backend.sort_routes(ids, experts=experts, dropped_last=True)
    return [
        backend.scatter_rows(x, positions, uninitialized(x, len(order)), offsets=offsets),
        order,
        positions,
        offsets,
    ]


def uninitialized(like: Array, rows: int) -> Array:
    shape = (rows, like.shape[1])
    if isinstance(like, Tensor):
        return like.new_empty(shape)
    return jax.lax.empty(shape, like.dtype) if isinstance(like, jax.Array) else np.empty(shape, like.dtype)


def vllm_align_routes(ids: Tensor, experts: int, block_size: int) -> Call:
    blocks = most_blocks(ids.numel(), experts, block_size)
    results = [ids.new_empty(size) for size in (blocks * block_size, blocks, 1)]
    return lambda: torch.ops._moe_C.moe_align_block_size(ids, experts, block_size, *results, None) or results


def vllm_align_batches(counts: Tensor, capacity: int, block_size: int) -> Call:
    slots = len(counts) * capacity
    results = [counts.new_empty(size) for size in (slots, slots // block_size, 1)]
    return lambda: torch.ops._moe_C.batched_moe_align_block_size(capacity, block_size, counts, *results) or results


def vllm_describe_groups(groups: Tensor, hidden: int, inner: int) -> Call:
    offsets, results = groups.long(), [groups.new_empty(len(groups) - 1, 3) for _ in range(2)]
    describe = torch.ops._C.get_cutlass_moe_mm_problem_sizes_from_expert_offsets
    return lambda: describe(offsets, *results, inner, hidden, False) or results


def vllm_permute(x: Tensor, ids: Tensor, experts: int) -> Call:
    routes = torch.arange(ids.numel(), dtype=torch.int32, device=ids.device).view(ids.shape)
    rows, order, positions = uninitialized(x, ids.numel()), ids.new_empty(ids.numel()), torch.empty_like(ids)
    offsets = ids.new_empty(experts + 1, dtype=torch.int64)
    arguments = (x, ids, routes, None, experts, experts, ids.shape[1], rows, offsets, positions, order)
    return lambda: torch.ops._moe_C.moe_permute(*arguments) or (rows, order, positions, offsets)


def vllm_combine_rows(y: Tensor, positions: Tensor | None = None, weights: Tensor | None = None) -> Call:
    out = y.new_empty(len(y if positions is None else positions), y.shape[-1])
    if positions is None:
        return lambda: torch.ops._moe_C.moe_sum(y, out) or out
    return lambda: torch.ops._moe_C.moe_unpermute(y, weights, positions, None, positions.shape[1], out) or out


def vllm_gather_rows(x: Tensor, indices: Tensor) -> Call:
    out = uninitialized(x, len(indices))
    return lambda: torch.ops._moe_C.shuffle_rows(x, indices, out) or out


def in_route_order(results: list[Tensor]) -> list[Tensor]:
    """Sort each expert's routes, which vLLM leaves in any order."""
    routes, block_experts, used = results
    experts = block_experts.long().repeat_interleave(len(routes) // len(block_experts))
    return [routes[((experts % 2**16 << 32) + routes).argsort()], block_experts, used]


def routed(tokens: int) -> Tensor:
    return torch.rand(tokens, EXPERTS).topk(TOP_K).indices.int()


def shuffled(tokens: int) -> Tensor:
    return torch.randperm(tokens * TOP_K).int()


def row(op: str, shape: str, build: Callable[[], dict[str, Tensor]], moved: int, *rivals: Any, **rest: Any) -> Row:
    return Row("sorting", op, f"{MODEL}, {shape}", build, moved, *rivals, **rest)


def align(tokens: int) -> Row:
    return row(
        "align_routes",
        f"{tokens} x {TOP_K} of {EXPERTS}",
        lambda: {"ids": routed(tokens)},
        4 * (tokens * TOP_K + most_blocks(tokens * TOP_K, EXPERTS, BLOCK_SIZE) * (BLOCK_SIZE + 1)),
        plain_align_routes,
        vllm_align_routes,
        options={"experts": EXPERTS, "block_size": BLOCK_SIZE},
        settled=in_route_order,
    )


def movers(tokens: int) -> list[Row]:
    """Each moves a row for every token and one for every route."""
    shape, moved = f"{tokens} x {TOP_K} x {HIDDEN}", 2 * tokens * (1 + TOP_K) * HIDDEN

    def unsorted() -> dict[str, Tensor]:
        return {"x": normal(tokens, HIDDEN), "ids": routed(tokens)}

    def permuted() -> dict[str, Tensor]:
        positions = shuffled(tokens).view(tokens, TOP_K)
        return {"y": normal(tokens * TOP_K, HIDDEN), "positions": positions, "weights": torch.rand(tokens, TOP_K)}

    def by_route() -> dict[str, Tensor]:
        return {"y": normal(tokens, TOP_K, HIDDEN)}

    def listed() -> dict[str, Tensor]:
        return {"x": normal(tokens, HIDDEN), "indices": shuffled(tokens) // TOP_K}

    sorting = {"label": "permute", "options": {"experts": EXPERTS}, "composed": permute}
    return [
        row("scatter_rows", shape, unsorted, moved, plain_permute, vllm_permute, **sorting),
        row("combine_rows", shape, permuted, moved, plain_combine_rows, vllm_combine_rows, label="unpermute"),
        row("combine_rows", shape, by_route, moved, plain_combine_rows, vllm_combine_rows, label="sum of routes"),
        row("gather_rows", shape, listed, moved, plain_gather_rows, vllm_gather_rows),
    ]


def batches(experts: int, capacity: int) -> Row:
    return row(
        "align_batches",
        f"{experts} x {capacity}",
        lambda: {"counts": torch.randint(capacity + 1, (experts,)).int()},
        4 * experts * capacity,
        plain_align_batches,
        vllm_align_batches,
        options={"capacity": capacity, "block_size": BLOCK_SIZE},
    )


def products(experts: int) -> Row:
    return row(
        "describe_groups",
        f"{experts} experts",
        lambda: {"groups": torch.randint(512, (experts + 1,)).cumsum(0).int()},
        32 * experts,
        plain_describe_groups,
        vllm_describe_groups,
        options={"hidden": HIDDEN, "inner": INNER},
        # vLLM's op gives the sizes alone.
        settled=lambda results: results[:2],
    )


ROWS = [
    *map(align, TOKENS),
    *(each for group in zip(*map(movers, TOKENS), strict=True) for each in group),
    batches(32, 256),
    products(EXPERTS),
]

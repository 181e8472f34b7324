"""vLLM's HiSparse ops."""

import pytest
import torch

from .harness import TORCH_DEVICE, integers

SCHEMAS = [
    "hisparse_resolve_residency(Tensor host_cache, Tensor! hot_cache, Tensor hot_block_table, Tensor global_indices,"
    " Tensor! hot_indices, Tensor! device_global_indices, Tensor! lru_slots, Tensor? request_state_indices,"
    " int region_stride, int max_union_rows, Tensor(a!)? stats=None, Tensor(b!)? attention_indices=None,"
    " int attention_block_stride=0, Tensor? request_ids=None, Tensor? source_block_table=None,"
    " int source_block_size=0, Tensor(c!)? valid_counts=None, Tensor(d!)? swap_host_physical_rows=None,"
    " Tensor(e!)? swap_device_physical_rows=None, Tensor(f!)? swap_counts=None, Tensor? resident_block_table=None,"
    " int resident_block_size=0, Tensor? num_valid_rows=None) -> ()",
    "hisparse_invalidate_written_slots(Tensor device_global_indices_ptrs, Tensor request_state_indices,"
    " Tensor req_id_per_token, Tensor written_slots, int num_state_rows, int region_stride) -> ()",
    "hisparse_gather_plan(Tensor host_cache, Tensor! hot_cache, Tensor global_indices, Tensor hot_indices,"
    " Tensor miss_mask) -> ()",
    "hisparse_gather_compact(Tensor host_cache, Tensor! hot_cache, Tensor miss_global_indices,"
    " Tensor miss_hot_indices, Tensor miss_counts) -> ()",
]
RECORDINGS = []
KEPT = 77
# What vLLM 0.35's kernel made of `step()`, on an H200.
RESOLVED = {
    "hot_indices": [[4, -1, 41, 6], [6, -1, 5, 40], [45, 12, -1, 13], [-1, -1, -1, -1]],
    "attention_indices": [[10, -1, 101, 12], [12, -1, 11, 100], [111, 30, -1, 31], [-1, -1, -1, -1]],
    "valid_counts": [3, 3, 3, 0],
    "swap_host_physical_rows": [[8, 22, KEPT, KEPT], [KEPT] * 4, [38, 30, KEPT, KEPT], [KEPT] * 4],
    "swap_device_physical_rows": [[4, 5, KEPT, KEPT], [KEPT] * 4, [12, 13, KEPT, KEPT], [KEPT] * 4],
    "swap_counts": [2, 0, 2, 0],
    "device_global_indices": [[38, 30, -1, -1, -1, -1, -1, -1], [8, 22, 21, -1, -1, -1, -1, -1]],
    "lru_slots": [[2, 3, 4, 5, 6, 7, 0, 1], [3, 4, 5, 6, 7, 0, 1, 2]],
    "stats": [2, 4],
}


def int32(values):
    return integers(values, torch.int32)


def step():
    """Two requests of two tokens, the last of which is padding. Each row of the host holds its own number."""
    host = torch.arange(64, dtype=torch.bfloat16)[:, None].repeat(1, 8)
    return {name: torch.full_like(int32(values), KEPT) for name, values in RESOLVED.items()} | {
        "host_cache": host.pin_memory() if TORCH_DEVICE == "cuda" else host,
        "hot_cache": integers([[[0xFF] * 16] * 4] * 12, torch.uint8),
        "hot_block_table": int32([[1, 2], [3, 4], [5, 6], [7, 8]]),
        "global_indices": int32([[0, -1, 5, 9], [9, 13, 10, 4], [1, 14, -1, 6], [2, 3, 7, 15]]),
        "device_global_indices": int32([[-1] * 8, [-1, -1, 21, -1, -1, -1, -1, -1]]),
        "lru_slots": integers([list(range(8))] * 2, torch.int16),
        "request_state_indices": int32([1, 0]),
        "region_stride": 8,
        "max_union_rows": 8,
        "stats": integers([0, 0]).view(torch.uint64),
        "attention_block_stride": 10,
        "request_ids": int32([0, 0, 1, 1]),
        "source_block_table": int32([[2, 3, 5, 0], [6, 7, 8, 9]]),
        "source_block_size": 4,
        "resident_block_table": int32([[11, -1, -1, -1], [0, 10, -1, -1]]),
        "resident_block_size": 4,
        "num_valid_rows": int32([3]),
    }


def filled(hot_cache):
    """The number in each slot that has been written."""
    numbers = hot_cache.view(torch.bfloat16).flatten(0, 1)
    return {slot: row.unique().item() for slot, row in enumerate(numbers) if not row.isnan().all()}


def test_a_step_is_resolved_as_vllm_does_and_its_misses_are_fetched(ops):
    call = step()
    ops.hisparse_resolve_residency(**call)
    assert {name: call[name].tolist() for name in RESOLVED} == RESOLVED
    misses = (call[f"swap_{name}"] for name in ("host_physical_rows", "device_physical_rows", "counts"))
    ops.hisparse_gather_compact(call["host_cache"], call["hot_cache"], *misses)
    assert filled(call["hot_cache"]) == {4: 8, 5: 22, 12: 38, 13: 30}


def test_a_plan_copies_what_its_mask_names_and_zeros_for_a_row_past_the_host(ops):
    call = step()
    rows, slots, mask = int32([[[5, 6, 64, -1, 7]], [[1, 2, 3, 4, 48]], [[1, 0, 1, 1, 1]]])
    ops.hisparse_gather_plan(call["host_cache"], call["hot_cache"], rows, slots, mask)
    assert filled(call["hot_cache"]) == {1: 5, 3: 0}


@pytest.mark.parametrize("layers", [(1,), (3, 1), (0, 1, 3)])
def test_written_rows_are_forgotten_in_the_tables_at_those_addresses(ops, layers):
    tables = int32([[[5, 6, 7], [6, 5, 5]]] * 4)
    addresses = integers([tables[layer].data_ptr() for layer in layers])
    ops.hisparse_invalidate_written_slots(addresses, int32([1, 0]), int32([0, 1, 2]), integers([5, 7, 6]), 2, 3)
    for layer, table in enumerate(tables):
        assert table.tolist() == ([[5, 6, -1], [6, -1, -1]] if layer in layers else [[5, 6, 7], [6, 5, 5]])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"region_stride": 9}, "device_global_indices must have shape"),
        ({"max_union_rows": 9}, "max_union_rows must be from 1"),
        ({"request_ids": None}, "must be given together"),
        ({"resident_block_size": 8}, "resident_block_size must be"),
        ({"attention_block_stride": 3}, "page_stride must be at least 4"),
        ({"host_cache": torch.zeros(64, 8)}, "must have the host's rows of 32 bytes"),
    ],
)
def test_a_refusal_writes_nothing(ops, changes, message):
    call = step()
    with pytest.raises(ValueError, match=message):
        ops.hisparse_resolve_residency(**call | changes)
    assert all(call[name].tolist() == step()[name].tolist() for name in RESOLVED)

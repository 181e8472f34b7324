"""What an op's indices and lengths should hold. It is checked only for debugging, since it reads them on the host.

The kernels skip or clamp a bad index, which keeps memory safe but hides the caller's fault. These rules name it.
"""

import math
import os
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .checks import Array

SWITCH = "GEMEL_CHECK_VALUES"

# An op's arguments by name. Those that its rules are about are int64 in NumPy, and other arrays have only a `shape`.
type Call = SimpleNamespace
type Integers = NDArray[np.int64]
# A bound, and what it counts.
type Size = Callable[[Call], tuple[int, str]]
# Which entries are bad, and what they should be.
type Verdict = tuple[NDArray[np.bool_], str]


class Rule(NamedTuple):
    """A judge of one argument, if that is given."""

    name: str
    judge: Callable[[Integers, Call], Verdict]


def checks_are_on() -> bool:
    """Whether the environment asks for the checks."""
    if (setting := os.environ.get(SWITCH, "")) not in ("", "0", "1"):
        raise ValueError(f"{SWITCH} must be 0 or 1, got {setting!r}")
    return setting == "1"


def indices_of(op: str, arguments: dict[str, Any]) -> dict[str, Array]:
    """The arguments whose values `check` needs."""
    return {rule.name: arguments[rule.name] for rule in RULES[op] if arguments[rule.name] is not None}


def outline(arguments: dict[str, Any]) -> dict[str, Any]:
    """The arguments with only the shapes of their arrays, so that a deferred check keeps none alive."""

    def is_array(value: Any) -> bool:
        return hasattr(value, "shape") and not isinstance(value, np.generic)

    return {
        name: SimpleNamespace(shape=tuple(value.shape)) if is_array(value) else value
        for name, value in arguments.items()
    }


def check(op: str, arguments: dict[str, Any], indices: dict[str, Array]) -> None:
    """Raise a `ValueError` that names the first bad entry. `indices` are those of `indices_of`, on the host."""
    widened = {name: np.asarray(array, np.int64) for name, array in indices.items()}
    call = SimpleNamespace(**arguments | widened)
    for name, judge in RULES[op]:
        if name in widened:
            is_bad, expected = judge(widened[name], call)
            if len(places := np.argwhere(is_bad)):
                entry, found = f"{name}[{', '.join(map(str, places[0]))}]", widened[name][tuple(places[0])]
                others = f". {len(places)} of its entries are bad" if len(places) > 1 else ""
                raise ValueError(f"{op}: {entry} must be {expected}, got {found}{others}")


def _axis(name: str, unit: str, *axes: int) -> Size:
    return lambda call: (math.prod(getattr(call, name).shape[axis] for axis in axes or [0]), f"{unit} of {name}")


def _option(name: str) -> Size:
    return lambda call: (getattr(call, name), name)


def _page_size(call: Call, cache: str) -> int:
    return getattr(call, cache).shape[2 if getattr(call, "layout", None) == "HND" else 1]


def _slots(cache: str) -> Size:
    return lambda call: (getattr(call, cache).shape[0] * _page_size(call, cache), f"slots of {cache}")


def _table_tokens(cache: str) -> Size:
    return lambda call: (call.block_table.shape[1] * _page_size(call, cache), "tokens that block_table has pages for")


def _experts(local: Size) -> Size:
    return lambda call: local(call) if call.expert_map is None else _axis("expert_map", "experts")(call)


def _index(name: str, size: Size, *, padded: bool = True) -> Rule:
    def judge(values: Integers, call: Call) -> Verdict:
        bound, unit = size(call)
        if padded:
            return values >= bound, f"below the {bound} {unit}, or negative for padding"
        return (values < 0) | (values >= bound), f"from 0 and below the {bound} {unit}"

    return Rule(name, judge)


def _sorted_index(name: str, size: Size) -> Rule:
    """An index that a sort may have made. Those pad with the number of routes, which is the array's length."""

    def judge(values: Integers, call: Call) -> Verdict:
        bound, unit = size(call)
        return values > bound, f"below the {bound} {unit}, or for padding negative or {bound}"

    return Rule(name, judge)


def _repeats(values: Integers, is_written: NDArray[np.bool_]) -> Verdict:
    """Two writers of one place would race."""
    is_repeat = is_written.copy()
    is_repeat.flat[np.unique(values, return_index=True)[1]] = False
    return is_repeat, "unlike every earlier entry, since it is written to"


def _written(name: str, size: Size) -> tuple[Rule, Rule]:
    """The slots of a cache. With two axes, each row is for a layer of its own."""

    def judge(values: Integers, call: Call) -> Verdict:
        layer_starts = size(call)[0] * np.arange(len(values))[:, None] if values.ndim > 1 else 0
        return _repeats(np.where(values >= 0, values + layer_starts, -1), values >= 0)

    return _index(name, size), Rule(name, judge)


def _beside(array: str, *rules: Rule) -> tuple[Rule, ...]:
    """Rules for indices that are not read unless `array` is given."""

    def guarded(rule: Rule) -> Rule:
        def judge(values: Integers, call: Call) -> Verdict:
            return (np.zeros(values.shape, bool), "") if getattr(call, array) is None else rule.judge(values, call)

        return Rule(rule.name, judge)

    return tuple(map(guarded, rules))


def _count(name: str, size: Size) -> Rule:
    def judge(values: Integers, call: Call) -> Verdict:
        bound, unit = size(call)
        return (values < 0) | (values > bound), f"from 0 to the {bound} {unit}"

    return Rule(name, judge)


def _rising(name: str) -> Rule:
    return Rule(name, lambda values, _: (np.diff(values, prepend=0) < 0, "at least 0 and the entry before it"))


def _starts(name: str, rows: str) -> tuple[Rule, Rule]:
    return _count(name, _axis(rows, "rows")), _rising(name)


def _pages(cache: str, span: Callable[[Call], tuple[Any, Integers]]) -> Rule:
    """Only the pages that hold a sequence's `span` of positions are read. Other entries may hold anything."""

    def judge(table: Integers, call: Call) -> Verdict:
        if getattr(call, "host_cache", None) is not None:
            pages, unit = call.host_rows.shape[0] // _page_size(call, cache), "pages that host_rows covers"
        else:
            pages, unit = _axis(cache, "pages")(call)
        first, end = (np.reshape(each, (-1, 1)) for each in span(call))
        page_starts = np.arange(table.shape[1]) * _page_size(call, cache)
        is_read = np.maximum(page_starts, first) < np.minimum(page_starts + _page_size(call, cache), end)
        return is_read & ((table < 0) | (table >= pages)), f"from 0 and below the {pages} {unit}"

    return Rule("block_table", judge)


def _seen_keys(call: Call) -> tuple[Any, Integers]:
    if call.query_starts is None:
        return 0, call.kv_lengths
    queries = np.diff(call.query_starts)
    position, first = call.kv_lengths - queries, 0
    if window := getattr(call, "window", None):
        first = position - window + 1
    if chunk := getattr(call, "chunk_size", None):
        first = np.maximum(first, (position // chunk - call.chunk_lookback) * chunk)
    return first, np.where(queries > 0, call.kv_lengths, 0)


def _gathered_rows(call: Call) -> tuple[Any, Integers]:
    first = 0 if call.first_positions is None else call.first_positions
    rows = call.rows if call.out is None else call.out.shape[0]
    return first, first + np.diff(np.minimum([*call.starts, rows], rows))[: len(call.block_table)]


def _paged(cache: str) -> tuple[Rule, ...]:
    return *_starts("query_starts", "q"), _count("kv_lengths", _table_tokens(cache)), _pages(cache, _seen_keys)


def _recurrent(rows: str, state: str = "state") -> tuple[Rule, ...]:
    """In speculation, the columns past a sequence's tokens are not written, and may repeat."""

    def judge(values: Integers, call: Call) -> Verdict:
        first = values[:, :1] if values.ndim > 1 else values
        return _repeats(first, first >= getattr(call, "first_slot", 0))

    return *_starts("query_starts", rows), _index("slots", _axis(state, "slots")), Rule("slots", judge)


def _mamba(*written: str) -> tuple[Rule, ...]:
    """Sequences may start from one state, if they end in others."""
    return *_starts("query_starts", "x"), *(_index(name, _axis("state", "slots")) for name in ("slots", *written))


def _run_ends(name: str, array: str) -> Rule:
    def judge(values: Integers, call: Call) -> Verdict:
        pages, counts = getattr(call, array).shape[0], 1 if call.counts is None else call.counts
        return (values < 0) | (values + counts > pages), f"the start of a run within the {pages} pages of {array}"

    return Rule(name, judge)


def _group_ends(values: Integers, call: Call) -> Verdict:
    rows = call.x.shape[0]
    return (values < 0) | (call.offsets + values > rows), f"from 0 to what its offset leaves of the {rows} rows of x"


def _checkpoint_rows(call: Call) -> tuple[int, str]:
    return (_axis("state", "slots") if call.checkpoints is None else _axis("checkpoints", "rows"))(call)


def _scattered(values: Integers, call: Call) -> Verdict:
    return _repeats(values, (values >= 0) & (values != call.out.shape[0]))


_POSITIONS = _index("positions", _axis("table", "rows"), padded=False)
_CHECKPOINTS = _index("checkpoint_slots", _checkpoint_rows)
_MASKED = (_count("counts", _axis("x", "rows to an expert", -2)),)
_ROUTES = (_index("ids", _experts(_option("experts"))), _index("expert_map", _option("experts")))

RULES: dict[str, tuple[Rule, ...]] = {
    "apply_rope": (_POSITIONS,),
    "qk_norm_rope": (_POSITIONS,),
    "rope_and_cache": (_POSITIONS, *_written("slots", _slots("k_cache"))),
    "indexed_rope_and_cache": (
        _POSITIONS,
        *_beside("kv_cache", *_written("slots", _axis("kv_cache", "slots", 0, 2))),
        *_beside("index_cache", *_written("index_slots", _slots("index_cache"))),
    ),
    "gated_activation": _MASKED,
    "activate": _MASKED,
    "write_cache": _written("slots", _slots("k_cache")),
    "write_transposed_cache": _written("slots", _axis("k_cache", "slots", 0, 3)),
    "copy_pages": (
        _count("counts", _axis("source", "pages")),
        _run_ends("source_offsets", "source"),
        _run_ends("destination_offsets", "destination"),
    ),
    "write_latent_cache": _written("slots", _axis("cache", "slots", -3, -2)),
    "latent_rope_and_cache": (_POSITIONS, *_written("slots", _slots("cache"))),
    "gather_latent_cache": (
        _rising("starts"),
        _count("first_positions", _table_tokens("cache")),
        _pages("cache", _gathered_rows),
    ),
    "paged_attention": _paged("k_cache"),
    "ragged_attention": (*_starts("query_starts", "q"), *_starts("key_starts", "k")),
    "latent_prefill": (
        *_starts("query_starts", "q"),
        _rising("context_starts"),
        _pages("cache", lambda call: (0, np.diff(call.context_starts))),
    ),
    "latent_attention": _paged("cache"),
    "sparse_latent_attention": (
        _index("slots", _slots("cache")),
        _count("counts", _axis("slots", "columns", 1)),
        _index("extra_slots", _slots("extra_cache")),
        _count("extra_counts", _axis("extra_slots", "columns", 1)),
    ),
    "select_top_k": tuple(_count(name, _axis("logits", "columns", 1)) for name in ("starts", "ends")),
    "positions_to_slots": (
        _index("sequences", _axis("block_table", "rows")),
        _index("gathered", _axis("gathered_starts", "entries")),
    ),
    "write_index_keys": (_POSITIONS, *_written("slots", _slots("cache"))),
    "gather_index_keys": (*_starts("key_starts", "k"), _pages("cache", lambda call: (0, np.diff(call.key_starts)))),
    "index_logits": tuple(_count(name, _axis("k", "rows")) for name in ("starts", "ends")),
    "paged_index_logits": _paged("cache"),
    "causal_conv": _recurrent("x"),
    "delta_step": _recurrent("q"),
    "chunked_delta_rule": (*_recurrent("q"), _CHECKPOINTS),
    "prepare_delta_chunks": _recurrent("q", "conv_state"),
    "walk_delta_chunks": (*_recurrent("u"), _CHECKPOINTS),
    "selective_scan": _mamba("destinations", "checkpoint_slots"),
    "selective_step": _mamba("destinations"),
    "chunked_scan": _mamba("destinations", "checkpoint_slots"),
    "resolve_residency": (_index("states", _axis("held", "rows")),),
    "forget_rows": (_index("states", _axis("held", "rows", -2)),),
    "fetch_rows": (
        _index("rows", _axis("source", "rows")),
        _index("slots", _slots("cache")),
        _count("counts", _axis("rows", "columns", 1)),
    ),
    "hash_ngrams": (_rising("query_starts"), _index("history_rows", _axis("history", "rows"))),
    "sort_routes": _ROUTES,
    "align_routes": _ROUTES,
    "align_batches": (_count("counts", lambda call: (call.capacity, "rows of capacity")),),
    "scatter_rows": (
        _rising("offsets"),
        _sorted_index("positions", _axis("out", "rows")),
        Rule("positions", _scattered),
    ),
    "gather_rows": (_sorted_index("indices", _axis("x", "rows")),),
    "combine_rows": (_rising("offsets"), _sorted_index("positions", _axis("y", "rows"))),
    "grouped_matmul": _starts("offsets", "x"),
    "fused_experts": (_index("ids", _experts(_axis("w1", "experts"))), _index("expert_map", _axis("w1", "experts"))),
    "quantize": _starts("offsets", "x"),
    "activate_and_quantize": _starts("offsets", "x"),
    "gather_columns": (_sorted_index("indices", _axis("x", "columns", -1)),),
    "quantized_matmul": (
        _count("offsets", _axis("x", "rows")),
        Rule("counts", _group_ends),
        _index("ids", _axis("weight", "groups")),
    ),
}

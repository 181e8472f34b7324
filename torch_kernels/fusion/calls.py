"""Gemel's ops as a post-grad graph holds them.

There an op that writes is `auto_functionalized_v2(op, **arguments, _all_bases=bases)`. Each written argument is a view
of one of the bases, and result `1 + i` is base `i` after the call. Inductor later makes the writes in place again.
"""

import dataclasses
import operator
from collections.abc import Callable, Iterable
from typing import Any, cast

import torch
from torch import Tensor
from torch._higher_order_ops.auto_functionalize import (
    auto_functionalized_v2,
    get_mutable_args,
    read_view_information_from_args,
)
from torch._inductor.fx_utils import get_node_storage
from torch._ops import OpOverload
from torch.fx import Node, map_arg
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

_VIEW_FIELDS = ("alias", "size", "stride", "storage_offset", "slice_dim", "slice_start", "slice_end")


def value(argument: Any) -> Any:
    """An argument with fake tensors in place of its nodes."""
    return map_arg(argument, lambda node: node.meta["val"])


def same(a: Any, b: Any) -> bool:
    """Whether sizes are equal for every input that the graph may be given."""
    return statically_known_true(sym_eq(a, b))


def emit(target: Callable[..., Any], first: Node, *arguments: Any) -> Node:
    """Add a call at the graph's insertion point."""
    node = first.graph.call_function(target, (first, *arguments))
    node.meta["val"] = target(*value(node.args))
    return node


def reshaped(node: Node, like: Tensor) -> Node:
    """`node` in the shape of `like`, which has as many elements."""
    if same(value(node).shape, like.shape):
        return node
    return emit(torch.ops.aten.reshape.default, node, [-1, *map(int, like.shape[1:])])


@dataclasses.dataclass(frozen=True)
class Buffer:
    """A written argument: a `view` of `base`. `result` is the base afterwards, if anything reads that."""

    base: Node
    view: dict[str, Any]
    result: Node | None

    @property
    def value(self) -> Tensor:
        fields = {f"_it_{field}": entry for field, entry in value(self.view).items()} | {"_it_base_index": 0}
        bases, kind = [value(self.base)], cast(torch.Type, torch.TensorType.get())
        return read_view_information_from_args(["it"], [kind], fields, bases)["it"].regenerate_view(bases)

    @property
    def is_whole(self) -> bool:
        """Whether it is all of its base, in order."""
        view, base = self.value, value(self.base)
        return view.is_contiguous() and base.is_contiguous() and same(view.numel(), base.numel())


@dataclasses.dataclass(frozen=True)
class Call:
    """One call of an op. Indexing gives its arguments by name, with a `Buffer` for each that it writes."""

    node: Node

    def __getitem__(self, name: str) -> Any:
        given: dict[str, Any] = dict(self.node.kwargs)
        if (index := given.get(f"_{name}_base_index")) is None:
            return given.get(name)
        view = {field: given[f"_{name}_{field}"] for field in _VIEW_FIELDS if f"_{name}_{field}" in given}
        result = next((user for user in self.node.users if user.args[1] == 1 + index), None)
        return Buffer(given["_all_bases"][index], view, result)

    def pick(self, *names: str) -> dict[str, Any]:
        """Some of the arguments."""
        return {name: self[name] for name in names}


def replace(nodes: list[Node], op: OpOverload, arguments: dict[str, Any]) -> bool:
    """Make one call of `op` give the results of its buffers, in place of `nodes`. Returns whether that was safe."""
    written, _ = get_mutable_args(op)
    given = {each.name: arguments.get(each.name) for each in op._schema.arguments}
    fields = {name: argument for name, argument in given.items() if name not in written}
    read = [argument for argument in fields.values() if isinstance(argument, Node)]
    # Views of one base stay so, which their common result shows.
    bases: dict[tuple[Node, Node | None], int] = {}
    for name in written:
        buffer = given[name]
        fields[f"_{name}_base_index"] = buffer and bases.setdefault((buffer.base, buffer.result), len(bases))
        fields |= {f"_{name}_{field}": entry for field, entry in (buffer.view if buffer else {}).items()}
    olds = [old for old, _ in bases]
    # Calls that ran in turn may use each other's results, or write over what the other has finished reading.
    if _depends_on([*read, *olds], nodes) or _storages(read) & _storages(olds):
        return False

    call = nodes[0].graph.call_function(auto_functionalized_v2, (op,), {**fields, "_all_bases": olds})
    call.meta["val"] = (None, *(torch.empty_like(value(old)) if new is None else value(new) for old, new in bases))
    for (_, result), index in bases.items():
        if result is not None:
            result.replace_all_uses_with(emit(operator.getitem, call, 1 + index))
    return True


def _storages(nodes: Iterable[Node]) -> set[int | None]:
    return set(map(get_node_storage, nodes)) - {None}


def _depends_on(starts: Iterable[Node], targets: list[Node]) -> bool:
    pending, seen, first = list(starts), set(), min(targets)
    while pending:
        node = pending.pop()
        if node in targets:
            return True
        if node > first and node not in seen:
            seen.add(node)
            pending += node.all_input_nodes
    return False

"""The fusions. Each is a pattern, and a function that rewrites a match of it or returns False."""

import dataclasses
import operator
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch._higher_order_ops.auto_functionalize import auto_functionalized_v2
from torch._inductor.fx_utils import get_node_storage
from torch._inductor.pattern_matcher import (
    MULTIPLE,
    Arg,
    CallFunction,
    Ignored,
    MatchContext,
    MatchResult,
    MultiOutputPattern,
    PatternExpr,
)
from torch.fx import Node

from ...interop.contracts import quantization as contracts
from .calls import Buffer, Call, emit, replace, reshaped, same, value

type Nodes = Mapping[PatternExpr, Any]

aten, gemel = torch.ops.aten, torch.ops.gemel


def _call(op: Any, **arguments: Any) -> PatternExpr:
    """The `arguments` must be in the graph's order: those that are read as in the schema, and then the buffers."""
    return CallFunction(auto_functionalized_v2, op.default, **arguments, _users=MULTIPLE)


def _item(of: PatternExpr, index: int | None = None) -> PatternExpr:
    return CallFunction(operator.getitem, of, Ignored() if index is None else index)


class _Reshaped(PatternExpr):
    """`inner`, after any reshapes that nothing else reads."""

    def __init__(self, inner: PatternExpr) -> None:
        self.inner = inner

    def _match(self, node: Node, ctx: MatchContext) -> MatchResult:
        while node.target in (aten.reshape.default, aten.view.default) and len(node.users) == 1:
            node = node.all_input_nodes[0]
        return ctx.match(self.inner, node)


def _plain_norm(x: PatternExpr) -> PatternExpr:
    return _call(gemel.rms_norm, x=x, zero_centered=False, _residual_base_index=None)


def _has_one_weight(norm: Call) -> bool:
    return norm["weight"] is not None and value(norm["weight"]).ndim == 1


def _feeds(out: Buffer, result: Node, reader: torch.Tensor) -> bool:
    """Whether `reader`, a reshape of `result`, has exactly the rows that were written to `out`."""
    return out.result is result and out.is_whole and same(out.value.shape[-1], reader.shape[-1])


def _accepts(contract: Callable[..., object], arguments: dict[str, Any], *names: str) -> bool:
    try:
        contract(**{name: value(arguments[name]) for name in names})
    except ValueError:
        return False
    return True


_OUTER_SPLIT = CallFunction(aten.split_with_sizes.default, Arg(), [Ignored(), Ignored()], Ignored(), _users=2)
_INNER_SPLIT = CallFunction(
    aten.split_with_sizes.default, _item(_OUTER_SPLIT, 1), [Ignored(), Ignored()], Ignored(), _users=2
)
_Q_LATENT, _KV_LATENT = _plain_norm(_item(_OUTER_SPLIT, 0)), _plain_norm(_item(_INNER_SPLIT, 0))


def _mla_dual_norm(nodes: Nodes) -> bool:
    first, second = norms = Call(nodes[_Q_LATENT]), Call(nodes[_KV_LATENT])
    x = value(first["x"])
    if any(nodes[split].args[2] not in (-1, x.ndim - 1) for split in (_OUTER_SPLIT, _INNER_SPLIT)):
        return False
    if not all(_has_one_weight(norm) and value(norm["weight"]).dtype == x.dtype for norm in norms):
        return False
    if x.ndim != 2 and not all(norm["out"].is_whole for norm in norms):
        return False
    arguments = {"first_weight": first["weight"], "second_weight": second["weight"]}
    arguments |= {"x": _as_matrix(first["x"]), "second": _as_matrix(second["x"])}
    arguments |= {"first_out": _written_as(first["out"], arguments["x"]), "eps": first["eps"]}
    arguments |= {"second_out": _written_as(second["out"], arguments["second"]), "second_eps": second["eps"]}
    return replace([first.node, second.node], gemel.dual_rms_norm.default, arguments)


_Q_NORM, _K_NORM = _plain_norm(Arg()), _plain_norm(Arg())
_NORMED_Q, _NORMED_K = _item(_Q_NORM), _item(_K_NORM)
_ROPE = _call(
    gemel.apply_rope, offset=0, inverse=False, _q_base_index=0, _k_base_index=1, _all_bases=[_NORMED_Q, _NORMED_K]
)


def _qk_norm_rope(nodes: Nodes) -> bool:
    rope, q_norm, k_norm = (Call(nodes[pattern]) for pattern in (_ROPE, _Q_NORM, _K_NORM))
    arguments = rope.pick("positions", "table", "interleaved") | q_norm.pick("eps")
    if q_norm["eps"] != k_norm["eps"]:
        return False
    for name, norm in (("q", q_norm), ("k", k_norm)):
        rotated = rope[name]
        if not (_has_one_weight(norm) and rotated.is_whole and _feeds(norm["out"], rotated.base, rotated.value)):
            return False
        arguments |= {name: reshaped(norm["x"], rotated.value), f"{name}_weight": norm["weight"]}
        arguments[f"{name}_out"] = dataclasses.replace(rotated, base=norm["out"].base)
    return replace([rope.node, q_norm.node, k_norm.node], gemel.norm_and_rotate.default, arguments)


_SUM = CallFunction(aten.add.Tensor, Arg(), Arg(), _users=MULTIPLE)
_SUM_NORM = _call(gemel.rms_norm, x=_SUM, _residual_base_index=None)


def _residual_norm(nodes: Nodes) -> bool:
    added, norm = nodes[_SUM], Call(nodes[_SUM_NORM])
    total = value(added)
    if added.kwargs or not all(isinstance(term, Node) and _is_like(value(term), total) for term in added.args):
        return False
    # The sum overwrites a term, which would have to be copied if it were still needed.
    for residual, x in (added.args, added.args[::-1]):
        if same(value(residual).stride(), total.stride()) and _is_spent(residual, added):
            arguments = norm.pick("weight", "out", "eps", "zero_centered")
            arguments |= {"x": x, "residual": Buffer(residual, {}, added)}
            return replace([added, norm.node], gemel.rms_norm.default, arguments)
    return False


_NORM = _call(gemel.rms_norm)
_NORMED = _item(_NORM)
_NORM_QUANTIZE = _call(gemel.quantize, x=_Reshaped(_NORMED), offsets=None)


def _norm_quantize(nodes: Nodes) -> bool:
    norm, quantize = Call(nodes[_NORM]), Call(nodes[_NORM_QUANTIZE])
    rows, residual = value(quantize["x"]), norm["residual"]
    if not _feeds(norm["out"], nodes[_NORMED], rows) or not (norm["weight"] is None or _has_one_weight(norm)):
        return False
    if residual and residual.value.ndim != 2 and not residual.is_whole:
        return False
    arguments = quantize.pick("scales", "global_scale", "max_amax", "out", "out_scales", "format")
    arguments |= norm.pick("weight", "eps", "zero_centered") | {"x": _as_matrix(norm["x"]), "round_twice": False}
    arguments["residual"] = residual and _written_as(residual, arguments["x"])
    return _accepts(contracts.norm_and_quantize, arguments, "x", "scales", "format") and replace(
        [norm.node, quantize.node], gemel.norm_and_quantize.default, arguments
    )


_ACTIVATION = _call(gemel.activation, counts=None)
_ACTIVATED = _item(_ACTIVATION)
_ACTIVATION_QUANTIZE = _call(gemel.quantize, x=_Reshaped(_ACTIVATED), max_amax=None)


def _activation_quantize(nodes: Nodes) -> bool:
    activation, quantize = Call(nodes[_ACTIVATION]), Call(nodes[_ACTIVATION_QUANTIZE])
    if activation["gate"] is None or not _feeds(activation["out"], nodes[_ACTIVATED], value(quantize["x"])):
        return False
    arguments = quantize.pick("scales", "global_scale", "offsets", "scale_offsets", "out", "out_scales", "format")
    arguments |= activation.pick("activation", "gate", "limit", "alpha", "beta")
    arguments |= {"x": _as_matrix(activation["x"]), "rounded": True, "rows_per_count": 1}
    checked = ("x", "scales", "global_scale", "offsets", "scale_offsets", "format")
    return _accepts(contracts.activate_and_quantize, arguments, *checked) and replace(
        [activation.node, quantize.node], gemel.activate_and_quantize.default, arguments
    )


def _as_matrix(x: Node) -> Node:
    return x if value(x).ndim == 2 else emit(aten.reshape.default, x, [-1, int(value(x).shape[-1])])


def _written_as(buffer: Buffer, matrix: Node) -> Buffer:
    """A buffer that is a matrix already, or else is whole, in the shape of `matrix`."""
    if buffer.value.ndim == 2:
        return buffer
    rows, width = value(matrix).shape
    rows = rows if isinstance(rows, int) else emit(aten.sym_size.int, matrix, 0)
    start = value(buffer.base).storage_offset()
    return dataclasses.replace(buffer, view={"size": (rows, width), "stride": (width, 1), "storage_offset": int(start)})


def _is_like(term: Any, total: torch.Tensor) -> bool:
    return isinstance(term, torch.Tensor) and term.dtype == total.dtype and same(term.shape, total.shape)


def _is_spent(node: Node, reader: Node) -> bool:
    """Whether the graph owns its memory, and nothing reads it after `reader`."""
    inputs = (*node.graph.find_nodes(op="placeholder"), *node.graph.find_nodes(op="get_attr"))
    return get_node_storage(node) not in map(get_node_storage, inputs) and max(node.users) is reader


# In the order in which they run. A norm that has taken its residual can still take its quantizer.
RULES: dict[str, tuple[PatternExpr, Callable[[Nodes], bool]]] = {
    "mla_dual_norm": (MultiOutputPattern([_KV_LATENT, _Q_LATENT]), _mla_dual_norm),
    "qk_norm_rope": (_ROPE, _qk_norm_rope),
    "residual_norm": (_SUM_NORM, _residual_norm),
    "norm_quantize": (_NORM_QUANTIZE, _norm_quantize),
    "activation_quantize": (_ACTIVATION_QUANTIZE, _activation_quantize),
}

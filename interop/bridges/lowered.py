"""Run a lowered JAX program on torch tensors, if it only launches Mosaic GPU kernels and rearranges their operands.

Every value is a row-major tensor. Nothing waits for the device, so a CUDA graph can capture a run.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import func, stablehlo
from torch import Tensor

from .. import mosaic_compiler
from . import mosaic_launch

_DTYPES = {
    "i1": torch.bool,
    **{f"i{bits}": getattr(torch, f"int{bits}") for bits in (8, 16, 32)},
    **{f"ui{bits}": getattr(torch, f"uint{bits}") for bits in (8, 16, 32)},
    "f16": torch.float16,
    "bf16": torch.bfloat16,
    "f32": torch.float32,
    "f8E4M3FN": torch.float8_e4m3fn,
    "f8E5M2": torch.float8_e5m2,
}


class NeedsXlaError(Exception):
    """The program computes something outside its Mosaic GPU kernels."""


class _Value(NamedTuple):
    """The contents of a buffer at one time, seen with a shape and a dtype. A buffer's contents are numbered."""

    contents: int
    shape: tuple[int, ...]
    dtype: torch.dtype

    def of(self, tensor: Tensor) -> Tensor:
        if tensor.dtype == self.dtype:
            return tensor if tensor.shape == self.shape else tensor.view(self.shape)
        return tensor.view(tensor.numel()).view(self.dtype).view(self.shape)


class _Step(NamedTuple):
    """`run(*operands, *results)` fills its results. `updates` maps a result to the operand that it overwrites."""

    run: Callable[..., object]
    operands: list[_Value]
    results: list[_Value]
    updates: dict[int, int]


class Program:
    """The main function of a module, whose first arguments are the targets of its results, in order.

    With `in_place`, a kernel may overwrite a buffer that it also takes as another operand.
    """

    def __init__(self, module: ir.Module, *, in_place: bool = False) -> None:
        self._functions: dict[str, Any] = {op.name.value: op for op in module.body if isinstance(op, func.FuncOp)}
        self._numbers, self._steps = itertools.count(), list[_Step]()
        arguments = [self._new(argument) for argument in self._functions["main"].arguments]
        self._returned = self._read("main", arguments)
        del self._functions
        self._protect(read_only=range(len(self._returned), len(arguments)), in_place=in_place)
        self._placed = self._placements()

    def __call__(self, targets: Sequence[Tensor], inputs: Sequence[Tensor]) -> None:
        """Overwrite `targets`. All tensors are row-major and aligned, and a target overlaps no other."""
        buffers = dict(enumerate((*targets, *inputs))) | {first: targets[i] for first, i in self._placed.items()}
        for run, operands, results, updates in self._steps:
            for i, (contents, shape, dtype) in enumerate(results):
                if i in updates:
                    buffers[contents] = buffers[operands[updates[i]].contents]
                elif contents not in buffers:
                    buffers[contents] = targets[0].new_empty(shape, dtype=dtype)
            run(*(value.of(buffers[value.contents]) for value in (*operands, *results)))
        for target, value in zip(targets, self._returned, strict=True):
            if buffers[value.contents] is not target:
                target.copy_(value.of(buffers[value.contents]))

    def _new(self, value: Any) -> _Value:
        return _Value(next(self._numbers), *_layout(value))

    def _read(self, function: str, arguments: list[_Value]) -> list[_Value]:
        """Add the steps of a function, and give its results."""
        [block] = self._functions[function].body.blocks
        values = dict(zip(block.arguments, arguments, strict=True))
        *body, ending = block.operations
        for op in body:
            values |= zip(op.results, self._read_op(op, [values[each] for each in op.operands]), strict=True)
        return [values[each] for each in ending.operands]

    def _read_op(self, op: Any, operands: list[_Value]) -> list[_Value]:
        name = op.operation.name.removeprefix("stablehlo.")
        name = op.call_target_name.value if name == "custom_call" else name
        if name == "func.call":
            return self._read(op.callee.value, operands)
        if name == "optimization_barrier":
            return operands
        if _moves_nothing(name, op):
            return [_Value(operands[0].contents, *_layout(op.result))]
        aliases = map(stablehlo.OutputOperandAlias, getattr(op, "output_operand_aliases", None) or ())
        updates = {sum(alias.output_tuple_indices): alias.operand_index for alias in aliases}
        self._steps.append(_Step(_action(name, op), operands, [self._new(each) for each in op.results], updates))
        return self._steps[-1].results

    def _protect(self, read_only: range, in_place: bool) -> None:
        """As XLA does, let a kernel overwrite a copy of contents that are the caller's, or that are read again."""
        steps: list[_Step] = []
        needed = {*read_only, *(value.contents for value in self._returned)}
        for step in reversed(self._steps):
            if not needed & {value.contents for value in step.results}:
                continue
            steps.append(step)
            read = [value.contents for value in step.operands]
            for place in step.updates.values():
                if read[place] in needed or (read.count(read[place]) > 1 and not in_place):
                    original = step.operands[place]
                    step.operands[place] = original._replace(contents=next(self._numbers))
                    steps.append(_Step(_copy, [original], [step.operands[place]], {}))
            needed.update(read)
        self._steps = steps[::-1]

    def _placements(self) -> dict[int, int]:
        """Which new buffers end as results, and can be their targets from the start, since nothing reads those."""
        first: dict[int, int] = {}
        for _, operands, results, updates in self._steps:
            first |= {results[i].contents: first.get(old := operands[j].contents, old) for i, j in updates.items()}
        read = {value.contents for step in self._steps for value in step.operands}
        made = {value.contents for step in self._steps for value in step.results}
        origins = [first.get(value.contents, value.contents) for value in self._returned]
        if any(origin != i and origin < len(origins) for i, origin in enumerate(origins)):
            raise NeedsXlaError("a result in another's target")
        return {origin: i for i, origin in enumerate(origins) if origin in made and i not in read}


def _layout(value: Any) -> tuple[tuple[int, ...], torch.dtype]:
    kind = ir.RankedTensorType(value.type)
    if str(kind.element_type) not in _DTYPES:
        raise NeedsXlaError(str(kind.element_type))
    return tuple(kind.shape), _DTYPES[str(kind.element_type)]


def _moves_nothing(name: str, op: Any) -> bool:
    """Whether the result has its operand's bytes, in the same order."""
    if name not in ("reshape", "bitcast_convert", "convert", "transpose", "broadcast_in_dim"):
        return False
    (old, old_dtype), (new, new_dtype) = _layout(op.operands[0]), _layout(op.result)
    if name == "convert":
        return old_dtype == new_dtype
    if name == "transpose":
        axes = [axis for axis in op.permutation if old[axis] != 1]
        return axes == sorted(axes)
    if name == "broadcast_in_dim":
        return math.prod(old) == math.prod(new) and list(op.broadcast_dimensions) == sorted(op.broadcast_dimensions)
    return True


def _action(name: str, op: Any) -> Callable[..., object]:
    """A function of an op's operands and then its results. It keeps nothing of MLIR's alive."""
    match name:
        case mosaic_compiler.PLAIN_CALL | mosaic_compiler.CHAINED_CALL:
            module = op.attributes["mhlo.backend_config"]["module"].value_bytes
            return lambda *buffers: mosaic_launch.launch(module, buffers)
        case "AllocateBuffer":
            return lambda out: None
        case "constant" if op.value.is_splat:
            number = op.value.get_splat_value().value
            return lambda out: out.fill_(number)
        case "convert":
            return _copy
        case "transpose":
            order = list(op.permutation)
            return lambda x, out: out.copy_(x.permute(order))
        case "broadcast_in_dim" if (axes := list(op.broadcast_dimensions)) == sorted(axes):
            return lambda x, out: out.copy_(x[tuple(slice(None) if i in axes else None for i in range(out.ndim))])
        case "slice":
            index = tuple(map(slice, op.start_indices, op.limit_indices, op.strides))
            return lambda x, out: out.copy_(x[index])
        case "concatenate":
            axis = op.dimension.value
            return lambda *buffers: torch.cat(buffers[:-1], axis, out=buffers[-1])
        case "pad" if min(*op.edge_padding_low, *op.edge_padding_high) >= 0 and not any(op.interior_padding):
            return functools.partial(_pad, list(op.edge_padding_low))
    raise NeedsXlaError(name)


def _copy(x: Tensor, out: Tensor) -> None:
    out.copy_(x)


def _pad(before: list[int], x: Tensor, filler: Tensor, out: Tensor) -> None:
    out.copy_(filler)[tuple(slice(first, first + size) for first, size in zip(before, x.shape, strict=True))] = x

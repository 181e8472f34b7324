"""Run a JAX backend on torch tensors, as `torch.library` ops that write in place.

Torch owns all the memory. An op is lowered with each result's tensor donated. If that program is Mosaic GPU kernels
alone, they are launched on torch's stream. Else XLA runs it, through DLPack. A tensor that JAX cannot use as it is goes
through a dense copy, and so does a result that XLA put elsewhere.
"""

import functools
import itertools
from collections.abc import Hashable
from typing import Any, NamedTuple

import jax
import torch
from jax._src.config import trace_context

from ..contracts import Ops
from ..contracts.checks import dtype_name, expect_writable
from ..no_gradients import forbid_gradients
from ..replay import abandon, mark_written, overlap, replayed
from .lowered import NeedsXlaError, Program
from .sharing import ALIGNMENT, dense_copy, expect_tensor, jax_view, obstacle, torch_view
from .signatures import Op, Signature, as_returned, bridge_each

type _Layout = tuple[tuple[int, ...], str]

_INT32 = torch.iinfo(torch.int32)
_LIBRARY = torch.library.Library("gemel_from_jax", "FRAGMENT")
_serial_numbers = itertools.count()  # tell the operators of different backends apart


def for_torch(backend: Ops) -> Ops:
    """Make a JAX backend's ops callable with torch tensors.

    The ops behave like those of `torch_kernels`: they take any strides, write in place and return the caller's own
    tensors. They can be compiled with `torch.compile(fullgraph=True)`. On Hopper most run on torch's stream, and can be
    captured in a CUDA graph. The others return when their work is done, and raise in a capture.
    """
    return bridge_each(backend, _bridge)


def _bridge(signature: Signature, op: Op) -> Op:
    operator = _define(signature, op)

    def bridged(*args: Any, **kwargs: Any) -> Any:
        results = signature.contract(*args, **kwargs)
        tensors, options = signature.bind(args, kwargs)
        device = _common_device(tensors)
        present = [result for result in results if result is not None]
        targets = [
            tensors.pop(result.buffer)
            if result.buffer
            else torch.empty(result.shape, dtype=getattr(torch, result.dtype), device=device)
            for result in present
        ]
        if torch.is_grad_enabled():
            forbid_gradients(signature.name, targets, [*targets, *tensors.values()])
        buffers = ",".join([result.buffer or "" for result in present])
        operator(targets, buffers, *[tensors.get(name) for name in signature.arrays], *options.values())
        return as_returned(results, targets)

    return _replayed(bridged)


def _replayed(op: Op) -> Op:
    """JAX's settings, a forced target among them, choose the kernels too."""
    return replayed(op, ALIGNMENT["cuda"], trace_context)


def _common_device(tensors: dict[str, torch.Tensor]) -> torch.device:
    first = next(iter(tensors))
    for name, tensor in tensors.items():
        expect_tensor(name, tensor)
        if tensor.device != tensors[first].device:
            raise ValueError(f"{name} must be on {tensors[first].device}, like {first}, got {tensor.device}")
    return tensors[first].device


class _Jitted(NamedTuple):
    """An op as a function of its donated targets, its other arrays, `donated_as` and its options."""

    name: str
    function: Any
    in_place: bool


def _define(signature: Signature, op: Op) -> Op:
    """Register an operator that writes the results into `targets` and only reads its other tensors.

    `buffers` lists, with commas between, the argument that each target also is, or nothing for a new result.
    """
    function = jax.jit(
        functools.partial(_launch, signature, op),
        donate_argnums=0,
        static_argnames=("donated_as", *signature.options),
        keep_unused=True,
    )
    jitted = _Jitted(signature.name, function, getattr(op, "runs_in_place", False))

    def kernel(targets: list[torch.Tensor], buffers: str, *arguments: Any) -> None:
        given = dict(zip((*signature.arrays, *signature.options), arguments, strict=True))
        inputs = {name: given[name].detach() for name in signature.arrays if given[name] is not None}
        options = {name: given[name] for name in signature.options}
        names = buffers.split(",")
        for name, target in zip(names, targets, strict=True):
            expect_writable(name, target)
        _run(jitted, [target.detach() for target in targets], names, inputs, options)
        mark_written(targets)

    operator = f"{signature.name}_{next(_serial_numbers)}"
    parameters = [
        "Tensor(a!)[] targets",
        "str buffers",
        *(f"Tensor? {name}" for name in signature.arrays),
        *(f"{kind.__name__}? {name}" for name, kind in signature.options.items()),
    ]
    _LIBRARY.define(f"{operator}({', '.join(parameters)}) -> ()", tags=(torch.Tag.cudagraph_unsafe,))
    # A recording calls the kernel by its device's own key.
    for key in ("CPU", "CUDA"):
        _LIBRARY.impl(operator, _replayed(kernel), key)
    # The kernel resolves negative bits itself: torch's fallback cannot write back to a list.
    _LIBRARY.impl(operator, torch.library.fallthrough_kernel, "Negative")
    torch.library.register_fake(f"{_LIBRARY.ns}::{operator}", lambda *_: None, lib=_LIBRARY)
    return getattr(torch.ops.gemel_from_jax, operator).default


def _launch(
    signature: Signature,
    op: Op,
    donated: list[jax.Array],
    inputs: dict[str, jax.Array],
    donated_as: tuple[tuple[str, int], ...],
    **options: Any,
) -> list[jax.Array]:
    """jit pairs donated arrays with results of their shape in order, so each result lands in its own target."""
    return signature.call(op, inputs | {name: donated[index] for name, index in donated_as}, options)


def _run(
    op: _Jitted,
    targets: list[torch.Tensor],
    names: list[str],
    inputs: dict[str, torch.Tensor],
    options: dict[str, Any],
) -> None:
    donated_as = {name: index for index, name in enumerate(names) if name}
    # XLA takes its arguments to be disjoint. An input that is also a target, as in `out=x`, is passed once.
    for (name, tensor), (index, target) in itertools.product(inputs.items(), enumerate(targets)):
        if overlap(tensor, target) and _same_view(tensor, target):
            donated_as[name] = index
    # In the order in which JAX flattens them.
    inputs = {name: _readable(inputs[name]) for name in sorted(inputs) if name not in donated_as}
    donated: list[torch.Tensor] = []
    for target in targets:
        direct = _is_direct(target) and not any(overlap(target, other) for other in (*inputs.values(), *donated))
        donated.append(target if direct else dense_copy(target))

    statics = {"donated_as": tuple(donated_as.items()), **options}
    program: Program | str = "a CPU"
    if targets[0].is_cuda:
        layouts = tuple(map(_layout, donated)), tuple((name, _layout(tensor)) for name, tensor in inputs.items())
        program = _program(op, *layouts, tuple(statics.items()), trace_context())
    if isinstance(program, Program):
        program(donated, list(inputs.values()))
    elif targets[0].is_cuda and torch.cuda.is_current_stream_capturing():
        raise RuntimeError(f"{op.name} from for_torch needs XLA for {program}, so a CUDA graph cannot capture it")
    else:
        _run_in_xla(functools.partial(op.function, **statics), donated, inputs)
    for target, tensor in zip(targets, donated, strict=True):
        if tensor is not target:
            target.copy_(tensor)


def _layout(tensor: torch.Tensor) -> _Layout:
    return tensor.shape, dtype_name(tensor)


@functools.lru_cache(maxsize=4096)
def _program(
    op: _Jitted,
    donated: tuple[_Layout, ...],
    inputs: tuple[tuple[str, _Layout], ...],
    statics: tuple[tuple[str, Any], ...],
    settings: Hashable,
) -> Program | str:
    """The call as torch can run it, or else what it needs XLA for."""
    arrays = [jax.ShapeDtypeStruct(*each) for each in donated], {name: jax.ShapeDtypeStruct(*of) for name, of in inputs}
    module = op.function.trace(*arrays, **dict(statics)).lower(lowering_platforms=("cuda",)).compiler_ir()
    try:
        with module.context:
            return Program(module, in_place=op.in_place)
    except NeedsXlaError as error:
        return str(error)


def _run_in_xla(launch: Op, donated: list[torch.Tensor], inputs: dict[str, torch.Tensor]) -> None:
    abandon()
    outputs = launch([jax_view(tensor) for tensor in donated], {name: jax_view(each) for name, each in inputs.items()})
    # Torch may overwrite or free an input as soon as we return.
    jax.block_until_ready(outputs)
    moved = False
    for tensor, output in zip(donated, outputs, strict=True):
        if tensor.numel() and output.unsafe_buffer_pointer() != tensor.data_ptr():
            tensor.copy_(torch_view(output))
            moved = True
    if moved and donated[0].is_cuda:  # XLA reuses the memory of `outputs` as soon as they are dropped
        torch.cuda.current_stream(donated[0].device).synchronize()


def _readable(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.dtype == torch.int64:  # saturated, so that an index that was out of range stays so
        return tensor.clamp(_INT32.min, _INT32.max).to(torch.int32, memory_format=torch.contiguous_format)
    return tensor if _is_direct(tensor) else dense_copy(tensor)


def _is_direct(tensor: torch.Tensor) -> bool:
    """Row-major only: XLA would copy any other layout too, and compile again for it."""
    return tensor.is_contiguous() and obstacle(tensor) is None


def _same_view(a: torch.Tensor, b: torch.Tensor) -> bool:
    first, second = ((t.data_ptr(), t.dtype, t.shape, t.stride(), t.is_neg()) for t in (a, b))
    return first == second

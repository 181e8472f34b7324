"""Run a JAX backend on torch tensors, as `torch.library` ops that write in place.

Torch owns all the memory. Each result's tensor is donated to a jitted call, so that on a GPU XLA writes straight into
it. A tensor that JAX cannot use as it is goes through a dense copy, and so does a result that XLA put elsewhere.
"""

import functools
import itertools
from typing import Any

import jax
import torch

from .contracts import Ops
from .contracts.checks import expect_writable
from .no_gradients import forbid_gradients
from .sharing import dense_copy, expect_tensor, jax_view, obstacle, torch_view
from .signatures import Op, Signature, as_returned, bridge_each

_INT32 = torch.iinfo(torch.int32)
_LIBRARY = torch.library.Library("gemel_from_jax", "FRAGMENT")
_serial_numbers = itertools.count()  # tell the operators of different backends apart


def for_torch(backend: Ops) -> Ops:
    """Make a JAX backend's ops callable with torch tensors.

    The ops behave like those of `torch_kernels`: they take any strides, write in place and return the caller's own
    tensors. A call returns when its work is done. It can be compiled with `torch.compile(fullgraph=True)`, but not
    captured in a CUDA graph.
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

    return bridged


def _common_device(tensors: dict[str, torch.Tensor]) -> torch.device:
    first = next(iter(tensors))
    for name, tensor in tensors.items():
        expect_tensor(name, tensor)
        if tensor.device != tensors[first].device:
            raise ValueError(f"{name} must be on {tensors[first].device}, like {first}, got {tensor.device}")
    return tensors[first].device


def _define(signature: Signature, op: Op) -> Op:
    """Register an operator that writes the results into `targets` and only reads its other tensors.

    `buffers` lists, with commas between, the argument that each target also is, or nothing for a new result.
    """
    launch = jax.jit(
        functools.partial(_launch, signature, op),
        donate_argnums=0,
        static_argnums=2,
        static_argnames=tuple(signature.options),
        keep_unused=True,
    )

    def kernel(targets: list[torch.Tensor], buffers: str, *arguments: Any) -> None:
        given = dict(zip((*signature.arrays, *signature.options), arguments, strict=True))
        inputs = {name: given[name].detach() for name in signature.arrays if given[name] is not None}
        options = {name: given[name] for name in signature.options}
        names = buffers.split(",")
        _expect_runnable(signature.name, targets, names)
        _run(functools.partial(launch, **options), [target.detach() for target in targets], names, inputs)
        torch.autograd.graph.increment_version(targets)

    operator = f"{signature.name}_{next(_serial_numbers)}"
    parameters = [
        "Tensor(a!)[] targets",
        "str buffers",
        *(f"Tensor? {name}" for name in signature.arrays),
        *(f"{kind.__name__}? {name}" for name, kind in signature.options.items()),
    ]
    _LIBRARY.define(f"{operator}({', '.join(parameters)}) -> ()", tags=(torch.Tag.cudagraph_unsafe,))
    _LIBRARY.impl(operator, kernel, "CompositeExplicitAutograd")
    # The kernel resolves negative bits itself: torch's fallback cannot write back to a list.
    _LIBRARY.impl(operator, torch.library.fallthrough_kernel, "Negative")
    torch.library.register_fake(f"{_LIBRARY.ns}::{operator}", lambda *_: None, lib=_LIBRARY)
    return getattr(torch.ops.gemel_from_jax, operator).default


def _expect_runnable(op_name: str, targets: list[torch.Tensor], names: list[str]) -> None:
    if targets[0].is_cuda and torch.cuda.is_current_stream_capturing():
        raise RuntimeError(f"{op_name} from for_torch runs on XLA's stream, so a CUDA graph cannot capture it")
    for name, target in zip(names, targets, strict=True):
        expect_writable(name, target)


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


def _run(launch: Op, targets: list[torch.Tensor], names: list[str], inputs: dict[str, torch.Tensor]) -> None:
    donated_as = {name: index for index, name in enumerate(names) if name}
    # XLA takes its arguments to be disjoint. An input that is also a target, as in `out=x`, is passed once.
    for (name, tensor), (index, target) in itertools.product(inputs.items(), enumerate(targets)):
        if _same_view(tensor, target):
            donated_as[name] = index
    inputs = {name: _readable(tensor) for name, tensor in inputs.items() if name not in donated_as}
    donated: list[torch.Tensor] = []
    for target in targets:
        direct = _is_direct(target) and not any(_overlap(target, other) for other in (*inputs.values(), *donated))
        donated.append(target if direct else dense_copy(target))

    arrays = {name: jax_view(tensor) for name, tensor in inputs.items()}
    outputs = launch([jax_view(tensor) for tensor in donated], arrays, tuple(donated_as.items()))
    # Torch may overwrite or free an input as soon as we return.
    jax.block_until_ready(outputs)

    moved = False
    for target, tensor, output in zip(targets, donated, outputs, strict=True):
        if target.numel() == 0:
            continue
        if output.unsafe_buffer_pointer() != tensor.data_ptr():
            target.copy_(torch_view(output))
            moved = True
        elif tensor is not target:
            target.copy_(tensor)
    if moved and targets[0].is_cuda:  # XLA reuses the memory of `outputs` as soon as they are dropped
        torch.cuda.current_stream(targets[0].device).synchronize()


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


def _overlap(a: torch.Tensor, b: torch.Tensor) -> bool:
    """Whether two contiguous tensors share a byte."""
    return a.data_ptr() < b.data_ptr() + b.nbytes and b.data_ptr() < a.data_ptr() + a.nbytes

"""How a Triton kernel becomes a torch op, and how it is launched."""

import contextlib
import contextvars
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, cast

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.backends.compiler import GPUTarget
from triton.experimental.gluon._runtime import GluonASTSource
from triton.runtime.jit import JITFunction, create_function_from_signature

from ..interop import replay
from ..interop.contracts.checks import Result, expect_writable
from ..interop.no_gradients import forbid_gradients
from .interpreter import interpret

_LIBRARY = torch.library.Library("gemel", "FRAGMENT")


class Device(NamedTuple):
    """What launch heuristics may know of the hardware."""

    capability: int
    processors: int
    # Names the table of tuned settings. A device that is only imagined has none.
    card: str = ""

    @property
    def rounds_to_fp8(self) -> bool:
        """Whether a cast from float32 gives the nearest code. Before Hopper, Triton has no fp8 or rounds twice."""
        return self.capability >= 90


class Strided(NamedTuple):
    """A tensor as a kernel sees it. Triton specializes a stride of 1, so unit strides cost nothing."""

    base: Any
    strides: Any


class _DryRun(NamedTuple):
    device: Device
    compiled: list[Any]


_DRY_RUN = contextvars.ContextVar[_DryRun | None]("dry_run", default=None)
_PLAIN = (Tensor, type(None), int, float, str, tl.constexpr, tl.dtype, JITFunction)
_INTERPRETER = Device(capability=0, processors=8)


def current_target() -> str:
    """What runs the kernels on the default device: "triton" where there is a GPU, else "interpret"."""
    return "triton" if torch.cuda.is_available() else "interpret"


def torch_op[F: Callable[..., None]](*mutates: str) -> Callable[[F], F]:
    """Register a function that only writes into the arguments `mutates` as a `torch.library` op.

    The public op checks its arguments and allocates in plain Python, which `torch.compile` traces. That leaves nothing
    for the fake implementation to describe.
    """

    def register(function: F) -> F:
        name = function.__name__.lstrip("_")
        places = {argument: list(inspect.signature(function).parameters).index(argument) for argument in mutates}

        def write(*arguments: Any) -> None:
            written = {argument: arguments[i] for argument, i in places.items() if arguments[i] is not None}
            for argument, tensor in written.items():
                expect_writable(argument, tensor)
            function(*arguments)
            replay.mark_written(list(written.values()))

        _LIBRARY.define(name + torch.library.infer_schema(function, mutates_args=mutates))
        for key in ("CPU", "CUDA"):
            _LIBRARY.impl(name, replay.replayed(write), key)
        torch.library.register_fake(f"gemel::{name}", lambda *args, **kwargs: None, lib=_LIBRARY)
        operator = getattr(torch.ops.gemel, name).default

        def call(*arguments: Any) -> None:
            if torch.is_grad_enabled():
                forbid_gradients(name, [arguments[i] for i in places.values() if arguments[i] is not None], arguments)
            operator(*arguments)

        return cast(F, call)

    return register


def allocate(result: Result | None, given: Tensor | None, like: Tensor) -> Tensor:
    """The caller's buffer for `result`, or a new one on the device of `like`."""
    assert result is not None
    return like.new_empty(result.shape, dtype=getattr(torch, result.dtype)) if given is None else given


def strided(tensor: Tensor | None) -> Strided | None:
    """Pair a tensor with its strides."""
    return None if tensor is None else Strided(tensor, tensor.stride())


def fixed_strides(tensor: Tensor) -> Strided:
    """As `strided`, with the strides compiled in. For caches, which are addressed in inner loops and never change."""
    return Strided(tensor, tuple(map(tl.constexpr, tensor.stride())))


def device_of(tensor: Tensor) -> Device:
    """The hardware that will run a kernel on `tensor`."""
    if dry_run := _DRY_RUN.get():
        return dry_run.device
    return _gpu(tensor.device.index) if tensor.is_cuda else _INTERPRETER


def warps_for(elements: int, per_thread: int) -> int:
    """The warps that give each thread about `per_thread` of a tile's elements."""
    return min(triton.next_power_of_2(triton.cdiv(elements, 32 * per_thread)), 16)


def launch(
    kernel: JITFunction,
    grid: tuple[int, ...],
    /,
    *,
    warps: int,
    stages: int = 1,
    registers: int | None = None,
    **arguments: Any,
) -> None:
    """Run `kernel` where its tensors are. It must take `PDL`, and pass it to `await_inputs` before any load or store.

    `registers` caps those of a thread, so that more programs share a processor.
    """
    first = expect_one_device(arguments)
    if 0 in grid:
        return
    arguments["PDL"] = pdl = device_of(first).capability >= 90
    options = {"num_warps": warps, "num_stages": stages, "maxnreg": registers, "launch_pdl": pdl}
    if dry_run := _DRY_RUN.get():
        dry_run.compiled.append(_compile(kernel, dry_run.device.capability, arguments, options))
    elif first.is_cuda:
        with torch.cuda.device(first.device):
            compiled = kernel[grid](**arguments, **options)
        if replay.is_recording():
            _note_launch(
                compiled, grid, tuple(None if each.is_constexpr else arguments.get(each.name) for each in kernel.params)
            )
    else:
        interpret(kernel, grid, arguments)


@contextlib.contextmanager
def compile_only(capability: int) -> Iterator[list[Any]]:
    """Make ops compile their kernels for a GPU of `capability`, and run nothing. Yields the compiled kernels."""
    dry_run = _DryRun(Device(capability, processors=132), [])
    token = _DRY_RUN.set(dry_run)
    try:
        with replay.suspended():
            yield dry_run.compiled
    finally:
        _DRY_RUN.reset(token)


@functools.cache
def _gpu(index: int) -> Device:
    properties = torch.cuda.get_device_properties(index)
    return Device(10 * properties.major + properties.minor, properties.multi_processor_count, properties.name)


def expect_one_device(arguments: dict[str, Any]) -> Tensor:
    """The first of the tensors among `arguments`, which must share its device."""
    (first_name, first), *others = _tensors_in(arguments)
    for name, tensor in others:
        if tensor.device != first.device:
            raise ValueError(f"{name} must be on the device of {first_name}, {first.device}, got {tensor.device}")
    return first


def _tensors_in(arguments: dict[str, Any]) -> Iterator[tuple[str, Tensor]]:
    for name, argument in arguments.items():
        value = argument.base if isinstance(argument, Strided) else argument
        if isinstance(value, Tensor):
            yield name, value
        elif isinstance(value, tuple) and hasattr(value, "_asdict"):
            yield from _tensors_in(value._asdict())
        elif isinstance(value, tuple):
            for each in value:
                yield from _tensors_in({name: each})


def _note_launch(compiled: Any, grid: tuple[int, ...], arguments: tuple[Any, ...]) -> None:
    """Record a call of the kernel's C launcher, with no scratch and no hooks."""
    launcher = compiled.run
    # Other vendors' launchers take other arguments.
    if torch.version.hip or launcher.global_scratch_size or launcher.profile_scratch_size or not _is_plain(arguments):
        return replay.abandon()
    where = (*(*grid, 1, 1)[:3], replay.STREAM, compiled.function)
    how = (
        launcher.launch_cooperative_grid,
        launcher.launch_pdl,
        None,
        None,
        compiled.packed_metadata,
        None,
        None,
        None,
    )
    return replay.note_launch(launcher.launch, *where, *how, *arguments)


def _is_plain(value: Any) -> bool:
    """Whether it shows its tensors. A descriptor hides one."""
    return all(map(_is_plain, value)) if isinstance(value, tuple) else isinstance(value, _PLAIN)


def _compile(kernel: JITFunction, capability: int, arguments: dict[str, Any], options: dict[str, Any]) -> Any:
    """Specialize as a launch would, so that the code compiled is the code that would run."""
    target = GPUTarget("cuda", capability, 32)
    backend = triton.compiler.make_backend(target)
    bound, specialization, _ = create_function_from_signature(kernel.signature, kernel.params, backend)(**arguments)
    _, signature, constants, attributes = kernel._pack_args(backend, options, bound, specialization, options)
    source = GluonASTSource if kernel.is_gluon() else triton.compiler.ASTSource
    return triton.compile(source(kernel, signature, constants, attributes), target, options)

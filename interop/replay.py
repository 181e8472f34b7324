"""Repeat a torch op's launches without its Python.

An op's checks and heuristics take far longer than a launch, but they read only the layouts of its tensors and its
options. So the second call with those is recorded, and later ones only allocate and launch, at their own addresses.
A call that does anything else on the device, such as a copy, is not replayed, and runs as it did.
"""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode

# Takes a raw CUDA stream, the call's tensors and their addresses. Gives what the op returns, or `STALE`.
type Replay = Callable[[int, list[Tensor], list[int]], Any]

# In a launch's arguments, this stands for the stream.
STREAM = object()
# A replay did nothing, because its tensors do not overlap as they did when it was recorded.
STALE = object()

_MAX_LAYOUTS = 4096
_TENSORS, _OPTIONS = (Tensor, torch.nn.Parameter), frozenset((type(None), bool, int, float, str))
_ALLOCATORS = ("empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided")
_RECORDING = contextvars.ContextVar["Recording | None"]("recording", default=None)


def replayed[F: Callable[..., Any]](op: F, alignment: int = 16, context: Callable[[], Hashable] = tuple) -> F:
    """Replay the eager calls of `op` on a GPU. It may also heed `context`, and addresses modulo `alignment`."""
    # False after the first call with a key, and None if the second could not be recorded.
    replays: dict[Hashable, Replay | bool | None] = {}

    def call(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or not (described := _describe(args, kwargs, alignment)):
            return op(*args, **kwargs)
        device, layouts, tensors, addresses = described
        key = (device, context(), *layouts)
        replay = replays.get(key, True)
        if callable(replay):
            returned = replay(torch._C._cuda_getCurrentRawStream(device), tensors, addresses)
            return op(*args, **kwargs) if returned is STALE else returned
        if replay is False:
            returned, replays[key] = record(op, args, kwargs)
            return returned
        if replay:
            if len(replays) >= _MAX_LAYOUTS:
                replays.clear()
            replays[key] = False
        return op(*args, **kwargs)

    # `torch.compile` limits recompilations per code object, which the ops would otherwise share.
    call.__code__ = call.__code__.replace(co_name=op.__name__)
    return cast(F, functools.wraps(op)(call))


def _describe(
    args: tuple[Any, ...], kwargs: dict[str, Any], alignment: int
) -> tuple[int, list[Any], list[Tensor], list[int]] | None:
    """The device, all that an op may read of its arguments, and its tensors. None if torch must see the call."""
    if (
        torch._C._len_torch_dispatch_stack()
        or torch._C._are_functorch_transforms_active()
        or torch._C._is_tracing()
        or forward_ad._current_level >= 0
        or _RECORDING.get()
    ):
        return None
    device, layouts, tensors, addresses = None, list[Any](kwargs), [], []
    values = [*args, *kwargs.values()]
    for value in values:
        kind = type(value)
        if kind in _OPTIONS:
            layouts += kind, value
            continue
        if kind is list:
            layouts += kind, len(value)
            values += value
            continue
        if kind not in _TENSORS or not value.is_cuda or value.is_neg():
            return None
        device = torch._C._cuda_getDevice() if device is None else device
        if value.get_device() != device or (value.requires_grad and torch.is_grad_enabled()):
            return None
        try:
            address = value.data_ptr()
            layouts += value.shape, value.stride(), value.dtype, address % alignment
        except RuntimeError:  # sparse or nested
            return None
        tensors.append(value)
        addresses.append(address)
    return None if device is None else (device, layouts, tensors, addresses)


def record(op: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Any, Replay | None]:
    """Call `op`. Gives what it returns, and its replay if it has one."""
    args, kwargs, given, aliases = list(args), dict(kwargs), [], []
    places: list[tuple[Any, Any]] = [*((args, i) for i in range(len(args))), *((kwargs, name) for name in kwargs)]
    for holder, place in places:  # in the order of `_describe`
        if type(value := holder[place]) is list:
            holder[place] = list(value)
            places += [(holder[place], i) for i in range(len(value))]
        elif isinstance(value, Tensor):
            # A tensor that is passed twice must be told from itself, since later calls may pass two.
            holder[place] = value.detach()
            given.append(value)
            aliases.append(holder[place])
    recording = Recording(aliases)
    with _current(recording), recording:
        returned = op(*args, **kwargs)
    originals = {id(alias): tensor for alias, tensor in zip(aliases, given, strict=True)}
    restored = [originals.get(id(each), each) for each in (returned if type(returned) is tuple else [returned])]
    return tuple(restored) if type(returned) is tuple else restored[0], recording.finish(returned)


def note_launch(launch: Callable[..., object], *arguments: Any) -> None:
    """Tell a recording that `launch(*arguments)` repeats what was just launched, given addresses for the tensors."""
    if (recording := _RECORDING.get()) and recording.is_whole:
        recording.add_launch(launch, arguments)


def mark_written(tensors: list[Tensor]) -> None:
    """Tell autograd of a kernel's writes, in case it has saved one of these tensors."""
    torch.autograd.graph.increment_version(tensors)
    if recording := _RECORDING.get():
        recording.add_writes(tensors)


def is_recording() -> bool:
    """Whether launches are worth noting."""
    return (recording := _RECORDING.get()) is not None and recording.is_whole


def abandon() -> None:
    """Keep the call under way from being replayed."""
    if recording := _RECORDING.get():
        recording.is_whole = False


def suspended() -> contextlib.AbstractContextManager[None]:
    """Within this, every op runs its Python."""
    recording = Recording([])
    recording.is_whole = False
    return _current(recording)


def overlap(a: Tensor, b: Tensor) -> bool:
    """Whether the address ranges of two tensors meet. An op may compare addresses only once this has said so."""
    meet = -_extent(a) < a.data_ptr() - b.data_ptr() < _extent(b)
    if recording := _RECORDING.get():
        recording.add_guard(a, b, meet=meet)
    return meet


def _extent(tensor: Tensor) -> int:
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return (last + 1) * tensor.itemsize if tensor.numel() else 0


@contextlib.contextmanager
def _current(recording: "Recording") -> Iterator[None]:
    token = _RECORDING.set(recording)
    try:
        yield
    finally:
        _RECORDING.reset(token)


class _View(NamedTuple):
    """A tensor, kept alive so that its identity is not reused, and the number of the buffer that it lies in."""

    tensor: Tensor
    buffer: int


class Recording(TorchDispatchMode):
    """Watches a call, and writes it down as Python source. Its buffers are the arguments, then the allocations."""

    def __init__(self, arguments: list[Tensor]) -> None:
        super().__init__()
        self.is_whole = not torch._C._dispatch_tls_is_dispatch_key_excluded(torch.DispatchKey.Python)
        self._arguments, self._buffers = len(arguments), list(arguments)
        self._views = {tensor._cdata: _View(tensor, i) for i, tensor in enumerate(arguments)}
        self._constants: dict[str, Any] = {"STALE": STALE, "mark_written": torch._C._increment_version}
        self._guards: list[str] = []
        self._lines: list[str] = []
        self._written: set[int] = set()

    # The base class also sets flags for the whole process, which two threads would leave wrong.
    def __enter__(self) -> None:
        torch._C._push_on_torch_dispatch_stack(self)

    def __exit__(self, *_: object) -> None:
        torch._C._pop_torch_dispatch_stack(None)

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Nothing is recorded under `torch.compile`, and shutting it out would take seconds to import it."""
        return False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.namespace.startswith("gemel"):
            on_gpu = any(isinstance(each, Tensor) and each.is_cuda for each in args)
            with self:  # to keep watching inside the operator
                return func._op_dk(torch.DispatchKey.CUDA if on_gpu else torch.DispatchKey.CPU, *args, **kwargs or {})
        returned = func(*args, **kwargs or {})
        if func.overloadpacket.__name__ in _ALLOCATORS:
            self._add_buffer(returned)
            return returned
        results = returned if isinstance(returned, list | tuple) else [returned]
        if not func._schema.is_mutable and args and all(_shares_storage(each, args[0]) for each in results):
            self._views |= {each._cdata: _View(each, self._buffer_of(args[0])) for each in results}
        else:
            self.is_whole = False
        return returned

    def add_launch(self, launch: Callable[..., object], arguments: Sequence[Any]) -> None:
        self._lines.append(f"{self._constant(launch)}({', '.join(map(self._argument, arguments))})")

    def add_writes(self, tensors: list[Tensor]) -> None:
        self._written.update(map(self._buffer_of, tensors))

    def add_guard(self, a: Tensor, b: Tensor, *, meet: bool) -> None:
        """Tensors that meet must lie as they do now, and others only apart. An allocation meets nothing."""
        if max(self._buffer_of(a), self._buffer_of(b)) < self._arguments:
            gap = f"{self._address(a)} - {self._address(b)}"
            moved = f"{gap} != {a.data_ptr() - b.data_ptr()}" if meet else f"{-_extent(a)} < {gap} < {_extent(b)}"
            self._guards.append(f"if {moved}: return STALE")

    def finish(self, returned: Any) -> Replay | None:
        """The function that does the same again."""
        results = "".join(f"{self._result(each)}, " for each in (returned if type(returned) is tuple else [returned]))
        if not self.is_whole:
            return None
        lines = [*self._guards, *self._lines]
        if written := [f"tensors[{i}]" for i in self._written if i < self._arguments]:
            lines.append(f"mark_written([{', '.join(written)}])")
        lines.append(f"return ({results})" if type(returned) is tuple else f"return {results.removesuffix(', ')}")
        # Source, because walking nested arguments on each call would cost more than the launch.
        source = "\n    ".join(["def replay(stream, tensors, addresses):", *lines])
        exec(source, self._constants)
        return cast(Replay, self._constants.pop("replay"))

    def _add_buffer(self, tensor: Tensor) -> None:
        self._views[tensor._cdata] = _View(tensor, len(self._buffers))
        self._buffers.append(tensor)
        layout = (tuple(tensor.shape), tensor.stride())
        # Inductor's allocator, which skips the dispatcher.
        empty = getattr(torch._C._dynamo.guards, f"_empty_strided_{tensor.device.type}")
        allocate = functools.partial(empty, *layout, tensor.dtype)
        self._lines += [f"tensors.append({self._constant(allocate)}())", "addresses.append(tensors[-1].data_ptr())"]

    def _buffer_of(self, tensor: Tensor) -> int:
        if view := self._views.get(tensor._cdata):
            return view.buffer
        self.is_whole = False
        return 0

    def _address(self, tensor: Tensor) -> str:
        buffer = self._buffer_of(tensor)
        if not (self.is_whole and tensor.numel()):
            return "0"
        return f"(addresses[{buffer}] + {tensor.data_ptr() - self._buffers[buffer].data_ptr()})"

    def _argument(self, value: Any) -> str:
        if isinstance(value, Tensor):
            return self._address(value)
        if isinstance(value, tuple) and _holds_tensors(value):
            return f"({''.join(f'{self._argument(each)}, ' for each in value)})"
        return "stream" if value is STREAM else self._constant(value)

    def _result(self, value: Any) -> str:
        if value is None:
            return "None"
        if isinstance(value, Tensor):
            buffer = self._buffer_of(value)
            whole = self._buffers[buffer]
            if value is whole:
                return f"tensors[{buffer}]"
            if buffer >= self._arguments and value.dtype == whole.dtype:
                layout, own = ((tuple(each.shape), each.stride(), each.storage_offset()) for each in (value, whole))
                return f"tensors[{buffer}]" + f".as_strided{layout}" * (layout != own)
        self.is_whole = False
        return "None"

    def _constant(self, value: Any) -> str:
        name = f"constant_{len(self._constants)}"
        self._constants[name] = value
        return name


def _shares_storage(a: Any, b: Any) -> bool:
    return isinstance(a, Tensor) and isinstance(b, Tensor) and a.untyped_storage()._cdata == b.untyped_storage()._cdata


def _holds_tensors(value: Any) -> bool:
    return isinstance(value, Tensor) or (isinstance(value, tuple) and any(map(_holds_tensors, value)))

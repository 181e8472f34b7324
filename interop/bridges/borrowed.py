"""A tensor over a JAX array's memory that moves to a copy before torch writes to it, since arrays must not change."""

from collections.abc import Callable, Iterator
from typing import Any
from weakref import WeakKeyDictionary, WeakValueDictionary

import torch
from torch._compile import _disable_dynamo
from torch.utils._pytree import tree_leaves, tree_map_only

_WRITING_OPERATORS = frozenset(
    f"__i{operator}__"
    for operator in ("add", "sub", "mul", "div", "truediv", "floordiv", "mod", "pow", "and", "or", "xor")
) | {"__ilshift__", "__irshift__", "__setitem__"}
# These do not write, but would carry the subclass into a copy or a file.
_SERIALIZERS = frozenset({"__deepcopy__", "__reduce_ex__"})

# The live views of each borrowed storage, by id. They move together, so that they stay views of one another.
_views: WeakKeyDictionary[torch.UntypedStorage, WeakValueDictionary[int, torch.Tensor]] = WeakKeyDictionary()


class BorrowedTensor(torch.Tensor):
    """Copied on write. Its views are borrowed too, and whatever is computed from it is a plain tensor."""

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        written = [t for t in tree_leaves(list(_written_arguments(func, args, kwargs))) if isinstance(t, cls)]
        if not written:
            return _call(func, args, kwargs)
        if torch.compiler.is_compiling():
            torch._dynamo.graph_break("this tensor shares a JAX array's memory: write to to_torch(array, copy=True)")
        return _move_and_call(written, func, args, kwargs)

    def __dlpack__(self, **kwargs: Any) -> Any:
        # The consumer holds on to the tensor that it is given, which must therefore never move.
        return _plain_alias(self).__dlpack__(**kwargs)

    def __format__(self, spec: str) -> str:
        # Torch formats a scalar as a number only if its type is exactly `Tensor`.
        return format(_plain_alias(self), spec)


def borrow(tensor: torch.Tensor) -> torch.Tensor:
    """Turn a tensor that has no other views into a `BorrowedTensor`."""
    _views[tensor.untyped_storage()] = WeakValueDictionary()
    _track(tensor)
    return tensor


def _call(func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    with torch._C.DisableTorchFunctionSubclass():
        if torch.compiler.is_compiling():
            return func(*args, **kwargs)
        if torch._C._len_torch_dispatch_stack():  # a compiled graph first runs in a mode that rejects subclasses
            args, kwargs = tree_map_only(BorrowedTensor, _plain_alias, (args, kwargs))
        result = func(*args, **kwargs)
        for tensor in tree_leaves(result):
            _track(tensor)
    return result


@_disable_dynamo
def _move_and_call(
    written: list[BorrowedTensor], func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    with torch._C.DisableTorchFunctionSubclass():
        for tensor in written:
            if tensor.untyped_storage() in _views:
                _move_views(tensor.untyped_storage())
    return _call(func, args, kwargs)


def _move_views(borrowed: torch.UntypedStorage) -> None:
    owned = borrowed.clone()
    for view in list(_views.pop(borrowed).values()):
        if view.untyped_storage() is borrowed:  # assigning to `data` may have taken it elsewhere
            view.data = view.new_empty(0).set_(owned, view.storage_offset(), view.shape, view.stride())
        view.__class__ = torch.Tensor


def _track(tensor: object) -> None:
    if type(tensor) is torch.Tensor and tensor.layout == torch.strided and tensor.untyped_storage() in _views:
        _views[tensor.untyped_storage()][id(tensor)] = tensor
        tensor.__class__ = BorrowedTensor


def _plain_alias(tensor: torch.Tensor) -> torch.Tensor:
    return torch.Tensor._make_subclass(torch.Tensor, tensor, tensor.requires_grad)


def _written_arguments(func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Iterator[Any]:
    """What a call may write to, by its schema or else by torch's naming rules. A false alarm only costs a copy."""
    if isinstance(func, torch._ops.OpOverloadPacket):
        for overload in func.overloads():
            yield from _written_arguments(getattr(func, overload), args, kwargs)
    elif isinstance(func, torch._ops.OpOverload):
        for index, parameter in enumerate(func._schema.arguments):
            if parameter.is_write:
                yield args[index] if index < len(args) else kwargs.get(parameter.name)
    else:
        name = getattr(func, "__name__", "")
        in_place = (name.endswith("_") and not name.endswith("__")) or kwargs.get("inplace")
        if in_place or name in _WRITING_OPERATORS or name in _SERIALIZERS:
            yield args[0] if args else kwargs
        yield kwargs.get("out")

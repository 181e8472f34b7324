"""Autograd cannot see into Gemel's kernels, and would take what they write for a constant. This makes it raise."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from .contracts.checks import no_gradient

_LIBRARY = torch.library.Library("gemel", "FRAGMENT")


def forbid_gradients(op: str, written: Sequence[Tensor], arguments: Sequence[Any]) -> None:
    """Before `op` runs, make a backward pass through `written` raise. `arguments` include those."""
    tensors = [each for each in arguments if isinstance(each, Tensor)]
    # Forward mode has no later pass in which to raise.
    if forward_ad._current_level >= 0 and any(forward_ad.unpack_dual(each).tangent is not None for each in tensors):
        raise no_gradient(op)
    if tracked := [each for each in tensors if each.requires_grad]:
        for tensor in written:
            if tensor.is_floating_point():
                torch.ops.gemel.forbid_gradient(op, tensor, tracked)


class _Forbidden(torch.autograd.Function):
    @staticmethod
    def forward(op: str, written: Tensor, *tracked: Tensor) -> Tensor:
        return written

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.op, *tensors = inputs
        ctx.layouts = [(tensor.shape, tensor.dtype) for tensor in tensors]
        ctx.mark_dirty(output)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return None, *(torch.ops.gemel.refuse_gradient(ctx.op, gradient, *layout) for layout in ctx.layouts)


def _forbid(op: str, written: Tensor, tracked: list[Tensor]) -> None:
    # Under `torch.func`, the gradient has been asked for already.
    if torch._C._are_functorch_transforms_active():
        raise no_gradient(op)
    _Forbidden.apply(op, written, *(tensor for tensor in tracked if tensor is not written))


def _refuse(op: str, *_: Any) -> Tensor:
    raise no_gradient(op)


# Both are ops for the sake of `torch.compile`. It cannot trace `mark_dirty`, and it traces a backward pass before
# anyone has asked for one.
_LIBRARY.define("forbid_gradient(str op, Tensor(a!) written, Tensor[] tracked) -> ()")
_LIBRARY.impl("forbid_gradient", _forbid, "CompositeImplicitAutograd")
_LIBRARY.define("refuse_gradient(str op, Tensor gradient, SymInt[] shape, ScalarType dtype) -> Tensor")
_LIBRARY.impl("refuse_gradient", _refuse, "CompositeExplicitAutograd")
torch.library.register_fake(
    "gemel::refuse_gradient", lambda op, gradient, shape, dtype: gradient.new_empty(shape, dtype=dtype), lib=_LIBRARY
)

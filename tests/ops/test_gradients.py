"""A gradient through an op raises. It is never a silent zero."""

import jax
import jax.numpy as jnp
import pytest
import torch
from torch.autograd import forward_ad

from gemel import pallas_kernels, torch_kernels
from gemel.interop import for_jax, for_torch
from gemel.torch_kernels import runtime

from .harness import THOROUGH, TORCH_DEVICE, call, converted, over, torch_tensor

on_torch = pytest.mark.parametrize("ops", [torch_kernels, for_torch(pallas_kernels)], ids=["triton", "pallas"])
on_jax = pytest.mark.parametrize("ops", [pallas_kernels, for_jax(torch_kernels)], ids=["pallas", "triton"])


def refused():
    return pytest.raises(NotImplementedError, match=r"Gemel is for inference, so \w+ has no gradient")


def ones(*shape):
    return torch.ones(shape, device=TORCH_DEVICE)


@over(THOROUGH)
def test_every_float_result_refuses(case, monkeypatch):
    # The values do not matter here.
    monkeypatch.setattr(runtime, "interpret", lambda *_: None)

    def tracked(array):
        tensor = torch_tensor(array)
        return tensor.requires_grad_().clone() if tensor.is_floating_point() else tensor

    given = converted(case.build(0), tracked)
    has_floats = any(getattr(argument, "requires_grad", False) for argument in given.values())
    for result in call(torch_kernels, case.op, given):
        assert result is None or result.requires_grad == (has_floats and result.is_floating_point())
        if result is not None and result.requires_grad:
            with refused():
                result.backward(torch.zeros_like(result))


@on_torch
@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
def test_torch_runs_forward_and_refuses_backward(ops, compiled):
    """The residual's path has a gradient, which would hide that the norm's was missing."""

    def layer(x, weight):
        return (x * weight + ops.rms_norm(x, weight)).sum()

    loss = (torch.compile(layer, fullgraph=True) if compiled else layer)(ones(2, 8), torch.nn.Parameter(ones(8)))
    assert loss.item() == pytest.approx(32)
    with refused():
        loss.backward()


@on_torch
def test_an_overwritten_view_refuses_through_its_base(ops):
    whole = ones(2, 16).requires_grad_() * 2
    ops.rms_norm(ones(2, 8), out=whole[:, :8])
    with refused():
        whole.sum().backward()


@on_torch
def test_torchs_other_ways_to_differentiate_refuse(ops):
    with refused():
        torch.func.grad(lambda x: ops.rms_norm(x).sum())(ones(2, 8))
    with refused(), forward_ad.dual_level():
        ops.rms_norm(forward_ad.make_dual(ones(2, 8), ones(2, 8)))


@on_torch
def test_torch_can_train_what_comes_after_an_op(ops):
    weight = torch.nn.Parameter(ones(8))
    (ops.rms_norm(ones(2, 8), eps=0.0) * weight).sum().backward()
    assert weight.grad.tolist() == pytest.approx([2] * 8)


@on_jax
def test_jax_refuses_unless_the_gradient_is_stopped(ops):
    x = jnp.ones((2, 8))
    with refused():
        jax.grad(lambda x: (x + ops.rms_norm(x)).sum())(x)
    with refused():
        jax.jvp(jax.jit(ops.rms_norm), (x,), (x,))
    gradient = jax.grad(lambda x: (x * ops.rms_norm(jax.lax.stop_gradient(x), eps=0.0)).sum())(x)
    assert gradient.ravel().tolist() == pytest.approx([1] * 16)

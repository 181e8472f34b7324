"""Makes a kernel fail on a CPU where, on a GPU, it would touch memory that is not its own."""

import contextlib
import functools
import itertools
import operator
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax.experimental import pallas as pl
from triton.runtime.interpreter import GridExecutor, InterpreterBuilder

from gemel.pallas_kernels import targets
from gemel.pallas_kernels.targets.triton import TritonProgram

# Far more than a small case needs, and far fewer than a loop up to a wild length makes.
MOST_ACCESSES = 20_000
# Part of the key of JAX's caches, so that a program without the guard is not found again.
_GUARDED = jax.make_user_context(False)
# Shared, since a cached program reports to the list that it was traced with.
_STRAYS = []


def spans_of(value):
    """The first and last address of each tensor in it."""
    if isinstance(value, tuple):
        return [span for each in value for span in spans_of(each)]
    if not isinstance(value, torch.Tensor) or not value.numel():
        return []
    last = sum((size - 1) * stride for size, stride in zip(value.shape, value.stride(), strict=True))
    return [(value.data_ptr(), value.data_ptr() + last * value.itemsize)]


@contextlib.contextmanager
def guarded_triton():
    """Raise before a load or a store outside the tensors of its launch."""
    spans, accesses = [], itertools.count()

    def note(executor, positional, named):
        spans[:] = spans_of((*positional, *named.values()))
        return positional, named

    def guarded(name, mask_at):
        access = getattr(InterpreterBuilder, name)

        def guard(builder, pointers, *others):
            assert next(accesses) < MOST_ACCESSES, "a loop runs away"
            addresses = pointers.data[np.broadcast_to(others[mask_at].data, pointers.data.shape).astype(bool)]
            low, high = addresses.min(initial=2**63), addresses.max(initial=0)
            assert any(first <= low and high <= last for first, last in spans), f"{name} is out of bounds"
            return access(builder, pointers, *others)

        return mock.patch.object(InterpreterBuilder, name, guard)

    with (
        # The interpreter's copies to the host and back are of no use here.
        mock.patch.multiple(GridExecutor, _init_args_hst=note, _restore_args_dev=lambda *_: None),
        guarded("create_masked_load", mask_at=0),
        guarded("create_masked_store", mask_at=1),
    ):
        yield


@contextlib.contextmanager
def guarded_pallas():
    """Simulate a GPU, and fail on a tile that leaves its array. The simulator alone would clamp or drop it."""
    locate = TritonProgram._way

    def guard(program, access, way):
        *rows, column = access.indices
        places = zip((*rows, column + way), access.ref.shape, strict=True)
        outside = functools.reduce(operator.or_, ((index < 0) | (index >= size) for index, size in places))
        note = functools.partial(_STRAYS.append, f"an array of shape {access.ref.shape}")
        pl.when(jnp.any(outside if access.mask is None else outside & access.mask))(lambda: jax.debug.callback(note))
        return locate(program, access, way)

    _STRAYS.clear()
    with mock.patch.object(TritonProgram, "_way", guard), targets.use("triton_simulator"), _GUARDED(True):
        yield
    assert not _STRAYS, f"out of bounds in {set(_STRAYS)}"

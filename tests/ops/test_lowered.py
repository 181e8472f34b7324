"""Pallas programs as `for_torch` runs them on Hopper, with the launches themselves left out."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from jax import lax
from jax.sharding import AbstractDevice, AbstractMesh, use_abstract_mesh

from gemel import pallas_kernels
from gemel.interop.bridges import mosaic_launch
from gemel.interop.bridges.lowered import NeedsXlaError, Program
from gemel.pallas_kernels import targets

from .harness import NEED_XLA, THOROUGH, arrays_in, as_function, over

pytestmark = pytest.mark.no_gpu
HOPPER = AbstractMesh((), (), abstract_device=AbstractDevice("NVIDIA H100", 1, "cuda"))


def program_of(function, targets_, inputs, **options):
    with targets.use("mosaic_gpu"), use_abstract_mesh(HOPPER):
        traced = jax.jit(function, keep_unused=True).trace(targets_, inputs)
        module = traced.lower(lowering_platforms=("cuda",)).compiler_ir()
    with module.context:
        return Program(module, **options)


def launches_of(function, outputs, inputs, monkeypatch, **options):
    """For each launch, which of the tensors each buffer is, or None for other memory."""
    tensors = [torch.ones(4, 128) for _ in range(outputs + inputs)]
    shapes = [jax.ShapeDtypeStruct((4, 128), jnp.float32)] * len(tensors)
    numbers, launches = {tensor.data_ptr(): i for i, tensor in enumerate(tensors)}, []
    monkeypatch.setattr(
        mosaic_launch, "launch", lambda _, buffers: launches.append([numbers.get(each.data_ptr()) for each in buffers])
    )
    program_of(function, shapes[:outputs], shapes[outputs:], **options)(tensors[:outputs], tensors[outputs:])
    return launches


@over(THOROUGH)
def test_only_the_listed_ops_need_xla(case):
    arguments = case.build(0)
    function = as_function(pallas_kernels, case.op, arguments)
    results = jax.tree.leaves(jax.eval_shape(function, arrays_in(arguments)))
    try:
        program_of(lambda _, arrays: function(arrays), results, arrays_in(arguments))
    except NeedsXlaError as error:
        assert case.op in NEED_XLA, error
    else:
        assert case.op not in NEED_XLA


def test_a_new_result_is_written_straight_into_its_target(monkeypatch):
    def twice(_, inputs):
        return pallas_kernels.rms_norm(pallas_kernels.rms_norm(*inputs))

    assert launches_of(twice, 1, 1, monkeypatch) == [[1, None, None], [None, 0, 0]]


def test_a_kernel_overwrites_only_a_copy_of_an_input(monkeypatch):
    def update_an_input(outputs, inputs):
        return pallas_kernels.add_rms_norm(*inputs, out=outputs[0])[0]

    assert launches_of(update_an_input, 1, 2, monkeypatch) == [[1, None, 0, None, 0]]


def test_a_kernel_overwrites_only_a_copy_of_what_is_read_later(monkeypatch):
    def read_the_old(outputs, inputs):
        return pallas_kernels.rms_norm(*inputs, out=outputs[0]), pallas_kernels.rms_norm(outputs[0])

    assert launches_of(read_the_old, 2, 1, monkeypatch) == [[2, None, None], [0, 1, 1]]


@pytest.mark.parametrize(("in_place", "written"), [(False, None), (True, 0)])
def test_a_kernel_reads_what_it_writes_only_if_it_may(in_place, written, monkeypatch):
    def onto_itself(outputs, _):
        return pallas_kernels.rms_norm(outputs[0], out=outputs[0])

    assert launches_of(onto_itself, 1, 0, monkeypatch, in_place=in_place) == [[0, written, written]]


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.T,
        lambda x: x[None].transpose(1, 0, 2),
        lambda x: x[1:, ::2],
        lambda x: jnp.broadcast_to(x[:, None], (3, 2, 4)),
        lambda x: lax.pad(x, -jnp.inf, ((1, 0, 0), (2, 1, 0))),
        lambda x: jnp.concatenate([x, jnp.full((3, 1), 0.1)], 1),
        lambda x: jnp.full(5, -3, jnp.int8),
        lambda x: jnp.full(5, 200, jnp.uint8),
        lambda x: jnp.ones(5, bool),
        lambda x: x.astype(jnp.float16),
        lambda x: lax.bitcast_convert_type(x, jnp.uint8),
    ],
)
def test_operands_are_rearranged_as_by_xla(function):
    x = np.arange(12, dtype=np.float32).reshape(3, 4) / 7
    wanted = np.asarray(function(jnp.array(x)))
    target = torch.from_numpy(np.zeros_like(wanted))
    program_of(lambda _, x: function(x), wanted, x)([target], [torch.from_numpy(x)])
    np.testing.assert_array_equal(target.numpy(), wanted)

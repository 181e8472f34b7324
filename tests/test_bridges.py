"""What is particular to `for_torch` and `for_jax`. The case tables go through both in `ops/test_equivalence.py`."""

import inspect
import re
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from ops.harness import TORCH_DEVICE, numpy_array

from gemel import pallas_kernels, torch_kernels
from gemel.interop import for_jax, for_torch, reference, to_jax
from gemel.interop.bridges import signatures
from gemel.interop.contracts import CONTRACTS
from gemel.interop.contracts.checks import Array, Result, Results, updated

pallas, triton = for_torch(pallas_kernels), for_jax(torch_kernels)

ROWS, WIDTH = 3, 128
CACHE, TOKENS = (2, 16, 2, 64), (4, 2, 64)
GPU_PAUSE = 5_000_000  # cycles, or about 3 ms


def normal(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(TORCH_DEVICE)


def expected(op, *arrays, **options):
    """The reference's results, from the arguments as they are now."""
    arrays = (numpy_array(a.detach().resolve_neg() if isinstance(a, torch.Tensor) else a) for a in arrays)
    return getattr(reference, op)(*arrays, **options)


def assert_close(got, want):
    got = got.detach().resolve_neg() if isinstance(got, torch.Tensor) else got
    np.testing.assert_allclose(numpy_array(got), want, atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("name", CONTRACTS)
@pytest.mark.parametrize("ops", [pallas, triton], ids=["for_torch", "for_jax"])
def test_an_op_keeps_its_name_and_signature(ops, name):
    op = getattr(ops, name)
    assert op.__name__ == name and inspect.signature(op) == inspect.signature(CONTRACTS[name])


@pytest.mark.parametrize(("ops", "ones"), [(pallas, torch.ones), (triton, jnp.ones)], ids=["for_torch", "for_jax"])
def test_an_op_keeps_its_errors(ops, ones):
    with pytest.raises(ValueError, match=re.escape("weight must have shape [8], got [7]")):
        ops.rms_norm(ones((2, 8)), ones(7))
    with pytest.raises(TypeError, match="unexpected keyword argument 'epsilon'"):
        ops.rms_norm(ones((2, 8)), epsilon=0.1)


def test_the_wrong_framework_and_a_non_backend_are_refused():
    with pytest.raises(TypeError, match=r"weight must be a torch.Tensor"):
        pallas.rms_norm(torch.ones(8), jnp.ones(8))
    with pytest.raises(TypeError, match="weight must be a JAX or NumPy array"):
        triton.rms_norm(jnp.ones(8), torch.ones(8))
    with pytest.raises(TypeError, match="backend must have Gemel's ops"):
        for_torch("pallas")


def test_bridging_again_gives_the_same_compiled_ops():
    assert for_torch(pallas_kernels).sample is pallas.sample and for_jax(torch_kernels).sample is triton.sample


def test_a_new_op_needs_only_its_contract(monkeypatch):
    def step(state: Array, *, by: int = 1) -> Results:
        return Result(tuple(state.shape), "float32"), None, updated("state", state)

    monkeypatch.setattr(signatures, "CONTRACTS", {"step": step})
    in_jax = SimpleNamespace(step=lambda state, by: (-state, None, state + by))
    in_torch = SimpleNamespace(step=lambda state, by: (-state, None, state.add_(by)))
    for ops, state in ((for_torch(in_jax), torch.ones(2, device=TORCH_DEVICE)), (for_jax(in_torch), jnp.ones(2))):
        negated, nothing, stepped = ops.step(state, by=2)
        assert (negated.tolist(), nothing, stepped.tolist()) == ([-1, -1], None, [3, 3])


# Each takes `x` and `residual` from one buffer of 1024 elements.
VIEWS = {
    "adjacent": lambda buffer: buffer[: 2 * ROWS * WIDTH].view(2, ROWS, WIDTH).unbind(),
    "misaligned": lambda buffer: buffer[1 : 2 * ROWS * WIDTH + 1].view(2, ROWS, WIDTH).unbind(),
    "column slices": lambda buffer: buffer[: ROWS * 300].view(ROWS, 300)[:, 8 : 8 + 2 * WIDTH].chunk(2, dim=1),
    "interleaved": lambda buffer: buffer[: 2 * ROWS * WIDTH].view(ROWS, WIDTH, 2).unbind(-1),
    "transposed": lambda buffer: buffer[: 2 * ROWS * WIDTH].view(2, WIDTH, ROWS).mT.unbind(),
    "negative bit": lambda buffer: VIEWS["adjacent"](torch._neg_view(buffer)),
}


@pytest.mark.parametrize("views", VIEWS.values(), ids=VIEWS)
def test_writes_land_in_the_callers_views_and_nowhere_else(views):
    buffer, wanted = normal(1024), normal(1024)
    x, residual = views(buffer)
    for view, values in zip(views(wanted), expected("add_rms_norm", x, residual), strict=True):
        view.copy_(torch.from_numpy(values))
    normed, summed = pallas.add_rms_norm(x, residual, out=x)
    assert normed is x and summed is residual
    assert_close(buffer, numpy_array(wanted))


def test_an_output_may_overlap_an_input():
    rows = normal(ROWS + 1, WIDTH)
    wanted = expected("rms_norm", rows[:-1])
    assert_close(pallas.rms_norm(rows[:-1], out=rows[1:]), wanted)


def test_an_expanded_tensor_is_read_but_not_written():
    x, residual = normal(WIDTH).expand(ROWS, WIDTH), normal(ROWS, WIDTH)
    assert_close(pallas.rms_norm(x), expected("rms_norm", x))
    with pytest.raises(ValueError, match="out is overwritten, so it must not be expanded"):
        pallas.add_rms_norm(x, residual, out=x)
    assert torch.equal(residual, normal(ROWS, WIDTH))


def test_parameters_are_read_and_autograd_learns_of_writes():
    x, weight = normal(ROWS, WIDTH), torch.nn.Parameter(normal(WIDTH))
    wanted, product = expected("rms_norm", x, weight), (x * weight).sum()
    assert_close(pallas.rms_norm(x, weight, out=x), wanted)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.backward()
    with torch.inference_mode():
        assert_close(pallas.rms_norm(normal(ROWS, WIDTH), weight), wanted)


def test_a_64_bit_slot_never_wraps_into_range():
    slots = np.array([2**32 + 5, 3, -(2**32) + 7, 2**31], np.int64)
    k, v, cache = normal(*TOKENS), normal(*TOKENS, seed=1), torch.zeros(CACHE, device=TORCH_DEVICE)
    from_torch = pallas.write_cache(k, v, cache.clone(), cache.clone(), torch.from_numpy(slots).to(TORCH_DEVICE))
    from_jax = triton.write_cache(*map(to_jax, (k, v, cache, cache)), slots)
    for caches in (from_torch, from_jax):
        for written, tokens in zip(caches, (k, v), strict=True):
            wanted = cache.clone()
            wanted[0, 3] = tokens[1]
            assert written.tolist() == wanted.tolist()


def test_zero_tokens_cross_both_bridges():
    assert pallas.rms_norm(normal(0, WIDTH)).shape == triton.rms_norm(jnp.ones((0, WIDTH))).shape == (0, WIDTH)


def test_any_strides_share_one_compilation():
    traces = []
    ops = for_torch(SimpleNamespace(gated_activation=lambda x, **_: traces.append(x) or x[:, :2]))
    for x in (normal(1, 4), normal(4, 1).T, normal(1, 9)[:, :4], normal(1, 8)[:, ::2]):
        assert torch.equal(ops.gated_activation(x), x[:, :2])
    assert len(traces) == 1


def test_inputs_may_be_overwritten_or_freed_straight_after_a_call():
    source = normal(ROWS, WIDTH)
    results = []
    for _ in range(50):
        x = source.clone()
        results.append(pallas.rms_norm(x))
        x.fill_(1)
        results.append(pallas.rms_norm(source.clone()))
        torch.ones_like(source)
    assert_close(torch.stack(results), np.stack([expected("rms_norm", source)] * 100))


def test_torch_compile_takes_bridged_ops_whole():
    def layer(packed, eps):
        x, residual = packed.chunk(2, dim=1)
        pallas.add_rms_norm(x, residual, eps=eps, out=x)
        return pallas.gated_activation(packed)

    compiled = torch.compile(layer, fullgraph=True, backend="inductor" if TORCH_DEVICE == "cuda" else "aot_eager")
    for rows, eps in ((ROWS, 1e-6), (ROWS + 2, 0.5)):
        packed = normal(rows, 2 * WIDTH)
        wanted = np.concatenate(expected("add_rms_norm", *packed.chunk(2, dim=1), eps=eps), axis=1)
        assert_close(compiled(packed, eps), reference.gated_activation(wanted))
        assert_close(packed, wanted)


@pytest.mark.parametrize("transform", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_jax_arrays_never_change(transform):
    x, residual = jnp.full((ROWS, WIDTH), 3.0), jnp.ones((ROWS, WIDTH))
    normed, summed = transform(lambda x, residual: triton.add_rms_norm(x, residual, out=x))(x, residual)
    # Sums, since a host copy that JAX has cached would hide a change.
    assert [float(array.sum()) / array.size for array in (x, residual, summed)] == [3, 1, 4]
    assert_close(normed, 1)


def test_a_donated_cache_is_updated_in_place():
    k, caches = jnp.ones(TOKENS), (jnp.zeros(CACHE), jnp.zeros(CACHE))
    addresses = [cache.unsafe_buffer_pointer() for cache in caches]
    caches = jax.jit(triton.write_cache, donate_argnums=(2, 3))(k, 2 * k, *caches, jnp.arange(4))
    assert [cache.unsafe_buffer_pointer() for cache in caches] == addresses
    assert [cache.sum() for cache in caches] == [k.size, 2 * k.size]


def test_torch_ops_run_under_scan_and_vmap_and_on_any_layout():
    x = to_jax(normal(WIDTH, ROWS).T)
    for normed in (triton.rms_norm(x), jax.lax.map(triton.rms_norm, x), jax.vmap(triton.rms_norm)(x)):
        assert_close(normed, expected("rms_norm", x))


@pytest.mark.gpu
def test_dense_gpu_tensors_are_not_copied(monkeypatch):
    k, v, x = normal(*TOKENS), normal(*TOKENS, seed=1), normal(ROWS, WIDTH)
    k_cache, v_cache = torch.zeros(2, *CACHE, device="cuda")
    slots, wanted = torch.arange(4, device="cuda"), expected("rms_norm", x)
    with monkeypatch.context() as patch:
        patch.setattr(torch.Tensor, "copy_", lambda *_: pytest.fail("the bridge made a copy"))
        pallas.write_cache(k, v, k_cache, v_cache, slots)
        normed = pallas.rms_norm(x)
        pallas.rms_norm(x, out=x)
    assert torch.equal(k_cache[0, :4], k) and torch.equal(v_cache[0, :4], v)
    assert_close(torch.stack([normed, x]), np.stack([wanted] * 2))


@pytest.mark.gpu
def test_for_torch_keeps_the_order_of_a_side_stream():
    with torch.cuda.stream(torch.cuda.Stream()):
        for value in range(1, 51):
            x, residual = torch.zeros(2, ROWS, WIDTH, device="cuda")
            torch.cuda._sleep(GPU_PAUSE)
            pallas.add_rms_norm(x.fill_(value), residual)
            x.fill_(-1)
            assert (residual == value).all()


@pytest.mark.gpu
@pytest.mark.parametrize("ops", [torch_kernels, pallas], ids=["triton", "pallas"])
def test_no_value_is_wrong_in_a_thousand_tries_on_busy_streams(ops):
    """Nothing waits for the GPU until the end. Inputs are overwritten, or freed and their memory taken."""
    streams, wrong = [torch.cuda.Stream() for _ in range(3)], []
    for value in range(1, 1001):
        with torch.cuda.stream(streams[value % 3]):
            torch.cuda._sleep(GPU_PAUSE // 100 * (value % 7))
            x, residual = (torch.full((ROWS, WIDTH), float(fill), device="cuda") for fill in (value, 1))
            normed, _ = ops.add_rms_norm(x, residual)
            if value % 2:
                x.fill_(-1)
            del x
            torch.full_like(residual, -1)
            wrong.append((residual != value + 1).any() | ((normed - 1).abs() > 1e-4).any())
    torch.cuda.synchronize()
    assert not torch.stack(wrong).any()


@pytest.mark.gpu
def test_for_jax_keeps_the_order_of_xlas_stream():
    @jax.jit
    def chain(square):
        for _ in range(4):
            slow_ones = jnp.sign(square @ square)
            _, square = triton.add_rms_norm(slow_ones, square)
        return square

    for value in range(1, 6):
        assert (chain(jnp.full((4096, 4096), value, jnp.float32)) == value + 4).all()


@pytest.mark.gpu
def test_capturing_an_op_that_needs_xla_is_refused():
    x, ops = normal(ROWS, WIDTH), for_torch(SimpleNamespace(rms_norm=lambda x, **_: jnp.tanh(x)))
    graph = torch.cuda.graph(torch.cuda.CUDAGraph(), capture_error_mode="thread_local")
    with graph, pytest.raises(RuntimeError, match="needs XLA for tanh, so a CUDA graph cannot capture it"):
        ops.rms_norm(x * 2)


@pytest.mark.gpu
@pytest.mark.parametrize("ops", [torch_kernels, pallas], ids=["triton", "pallas"])
def test_a_new_thread_may_call_an_op(ops):
    x, out = normal(ROWS, WIDTH), normal(ROWS, WIDTH)
    for _ in range(3):
        with ThreadPoolExecutor(1) as thread:
            assert_close(thread.submit(ops.rms_norm, x, out=out.zero_()).result(), expected("rms_norm", x))


@pytest.mark.gpu
def test_mixed_devices_are_refused():
    with pytest.raises(ValueError, match="weight must be on cuda:0"):
        pallas.rms_norm(normal(ROWS, WIDTH), torch.ones(WIDTH))

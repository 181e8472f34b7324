"""Pallas's launches as nodes of XLA's own graph."""

import ctypes
import hashlib
import logging
import os
import struct
import subprocess
import sys
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import use_abstract_mesh

from gemel import pallas_kernels
from gemel.interop import reference
from gemel.interop.mosaic_compiler import CHAINED_CALL, PLAIN_CALL
from gemel.pallas_kernels import targets
from gemel.pallas_kernels.targets import chaining, selection
from gemel.pallas_kernels.targets.chaining import driver, handler, kernel

from .test_lowered import HOPPER

X = np.linspace(-1, 1, 4 * 256, dtype=np.float32).reshape(4, 256)


def launch_of(parameters, grid=1):
    return driver.Launch("name", (grid, 1, 1, 128, 1, 1, 0, 0, 0), 64, parameters)


def test_a_kernel_can_be_launched_at_any_addresses_and_survives_the_disk():
    def parameters(at):
        descriptor = struct.pack("<4Q", at[0] + 4096, 7, 2**63 + 5, 3 << 40)
        return struct.pack("<Q", at[2]), struct.pack("<I", 9), descriptor

    made = kernel.relocatable(lambda at: launch_of(parameters(at)), b"\x7fELF\n\0")
    assert (made.parameter_bytes, made.buffers) == ([8, 4, 32], [2, -1, 0, -1, -1, -1])
    assert made.words == [0, 9, 4096, 7, 2**63 + 5, 3 << 40]
    assert kernel.Kernel.from_bytes(made.to_bytes()) == made


@pytest.mark.parametrize(
    "launch_on",
    [
        lambda at: launch_of((struct.pack("<Q", at[0] >> 4),)),
        lambda at: launch_of((struct.pack("<Q", at[0] + at[1]),)),
        lambda at: launch_of((struct.pack("<Q", at[0]),), grid=1 + at[0] % 1024),
    ],
)
def test_a_launch_that_does_more_with_an_address_is_refused(launch_on):
    with pytest.raises(RuntimeError, match="by more than their addresses"):
        kernel.relocatable(launch_on, b"")


def norms_in_a_loop(x):
    return jax.lax.fori_loop(0, 3, lambda _, x: pallas_kernels.rms_norm(x), jax.jit(pallas_kernels.rms_norm)(x))


@pytest.mark.no_gpu
def test_every_kernel_is_chained_unless_the_program_is_exported(monkeypatch):
    monkeypatch.setattr(selection, "_gpus", lambda: [SimpleNamespace(core_count=132, device_kind="")])
    monkeypatch.setattr(chaining, "start", lambda: True)
    with targets.use("mosaic_gpu"), use_abstract_mesh(HOPPER):
        lowered = jax.jit(norms_in_a_loop).trace(X).lower(lowering_platforms=("cuda",)).as_text()
        unchecked = [jax.export.DisabledSafetyCheck.custom_call(each) for each in (PLAIN_CALL, "AllocateBuffer")]
        exported = jax.export.export(jax.jit(norms_in_a_loop), platforms=["cuda"], disabled_checks=unchecked)(X)
    assert CHAINED_CALL in lowered and PLAIN_CALL not in lowered
    assert PLAIN_CALL in exported.mlir_module() and CHAINED_CALL not in exported.mlir_module()


@pytest.mark.no_gpu
def test_the_handler_loads_each_kernel_once_and_passes_on_a_failure(monkeypatch):
    def on_the_devices(digest, module):
        asked.append(module)
        if module == b"bad":
            raise RuntimeError("no such instruction")
        return kernel.Kernel("name", [1] * 9, 0, [8], [0], [0], b"cubin"), ctypes.c_void_p(1)

    def compile_twice(module):
        call = jax.ffi.ffi_call("handler_on_a_cpu", jax.ShapeDtypeStruct(X.shape, X.dtype))
        named = {"kernel_hash": hashlib.sha256(module).digest(), "module": module}
        jax.jit(lambda x: call(call(x, **named), **named)).lower(X).compile()

    asked = []
    monkeypatch.setattr(handler, "_on_the_devices", on_the_devices)
    jax.devices()
    handler.register("handler_on_a_cpu", "cpu")
    compile_twice(b"good\0module")
    compile_twice(b"good\0module")
    assert asked == [b"good\0module"]
    with pytest.raises(jax.errors.JaxRuntimeError, match="could not load a kernel: no such instruction"):
        compile_twice(b"bad")


@pytest.mark.parametrize(
    ("variable", "value", "warning"), [("CC", "no-such-compiler", "needs a C compiler"), (chaining.SWITCH, "0", None)]
)
def test_launches_are_left_plain_only_aloud_or_on_request(variable, value, warning, monkeypatch, caplog):
    monkeypatch.setattr(handler, "library", handler.library.__wrapped__)
    monkeypatch.setenv(variable, value)
    with caplog.at_level(logging.WARNING):
        assert not chaining.start.__wrapped__()
    assert warning in caplog.text if warning else not caplog.text


def test_the_switch_takes_only_its_two_values(monkeypatch):
    monkeypatch.setenv(chaining.SWITCH, "off")
    with pytest.raises(ValueError, match="GEMEL_CHAIN_LAUNCHES must be 0 or 1, got 'off'"):
        chaining.start.__wrapped__()


def layers(x, residual, weights):
    """Kernels with and without TMA, in place and not, between XLA's own and cuBLAS's."""
    for weight in weights:
        normed, residual = pallas_kernels.add_rms_norm(x, residual)
        x = pallas_kernels.skinny_matmul(pallas_kernels.rms_norm(normed) * 0.5, weight) @ weight
    return x, residual


@pytest.mark.gpu
def test_a_graph_gives_the_bits_of_launches_that_wait_even_as_its_buffers_move():
    def draw(seed):
        x, residual, weights = map(jax.random.normal, jax.random.split(jax.random.key(seed), 3), shapes)
        return x.astype(jnp.bfloat16), residual.astype(jnp.bfloat16), list((weights / 32).astype(jnp.bfloat16))

    shapes = (32, 1024), (32, 1024), (8, 1024, 1024)
    options = {"xla_gpu_enable_triton_gemm": False, "xla_gpu_autotune_level": 0}
    lowered = jax.jit(layers).lower(*draw(0))
    assert CHAINED_CALL in lowered.as_text()
    graph = lowered.compile(options)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(chaining, "start", lambda: False)
        plain = jax.jit(lambda *arrays: layers(*arrays)).lower(*draw(0))
    assert CHAINED_CALL not in plain.as_text()
    plain, kept = plain.compile(options), [draw(seed) for seed in range(6)]
    for arrays in kept * 20:
        for got, want in zip(graph(*arrays), plain(*arrays), strict=True):
            np.testing.assert_array_equal(got, want)


@pytest.mark.gpu
def test_another_process_takes_the_kernel_from_the_disk(tmp_path):
    program = f"""
import sys, numpy
from gemel import pallas_kernels
from gemel.pallas_kernels.targets.chaining import handler
if sys.argv[1] == "warm":
    handler.compile_kernel = None
numpy.save(sys.argv[2], pallas_kernels.rms_norm(numpy.array({X.tolist()}, "float32")))
"""
    for start in ("cold", "warm"):
        saved = tmp_path / f"{start}.npy"
        environment = os.environ | {"GEMEL_CACHE_DIR": str(tmp_path)}
        subprocess.run([sys.executable, "-c", program, start, saved], env=environment, check=True)
        np.testing.assert_allclose(np.load(saved), reference.rms_norm(X), rtol=1e-5)


@pytest.mark.gpu
def test_xlas_graph_has_the_kernels_as_nodes_with_programmatic_edges():
    program = """
import jax
from gemel import pallas_kernels
def norms(x):
    for _ in range(8):
        x = pallas_kernels.rms_norm(x)
    return x
norms, x = jax.jit(norms), jax.numpy.ones((4, 256))
for _ in range(3):
    norms(x).block_until_ready()
"""
    verbose = {"TF_CPP_MIN_LOG_LEVEL": "0", "TF_CPP_VMODULE": "cuda_command_buffer=5"}
    ran = subprocess.run([sys.executable, "-c", program], env=os.environ | verbose, capture_output=True, text=True)
    assert ran.returncode == 0, ran.stderr
    assert ran.stderr.count("Setting programmatic dependency") >= 7, ran.stderr[-2000:]

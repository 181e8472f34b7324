"""Parallel runs on the frameworks' own engines: CPU devices in one JAX process, and local processes of either."""

import json
import os
import socket
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import jax
import numpy as np
import pytest
import torch
from jax.sharding import AbstractDevice, AbstractMesh, AxisType, use_abstract_mesh
from safetensors.torch import load_file
from test_latent_models import V3
from tiny_models import ReferenceDevice, edit_tensors, in_block_fp8, reference_llm, save_model

from gemel.models import LLM
from gemel.models.layers.cache_types import CacheType, Coding
from gemel.models.limits import Bucket, Limits
from gemel.models.loading.source import Source
from gemel.models.runners import jax_device, jax_mesh, jax_ops, jax_runner, torch_group
from gemel.models.runners.step import layout_of
from gemel.pallas_kernels import targets

from .rank import GREEDY, PROMPTS, SMALL, load, results

# Everything stays on this machine's CPU and loopback.
LOCAL = {"CUDA_VISIBLE_DEVICES": "", "JAX_PLATFORMS": "cpu", "OMP_NUM_THREADS": "1"}
LOCAL |= {"MASTER_ADDR": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
PATIENCE_SECONDS = 900


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    new = tmp_path_factory.mktemp
    sizes = {"num_hidden_layers": 1, "hidden_size": 64, "head_dim": 16, "intermediate_size": 48, "attention_bias": True}
    dense, retrained = (save_model(new("llama"), "llama", **sizes) for _ in range(2))
    edit_tensors(retrained, {name: t.flip(0) for name, t in load_file(dense / "model.safetensors").items()})
    sizes = json.loads(json.dumps(V3)) | {"num_hidden_layers": 1, "first_k_dense_replace": 0}
    latent, _ = in_block_fp8(save_model(new("v3"), "deepseek_v3", **sizes), new("fp8"))
    return SimpleNamespace(dense=str(dense), retrained=str(retrained), latent=str(latent))


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def run(backend, folder, cases, variables, launcher=()):
    """Start a process with each set of variables. Returns their exit statuses, their errors, and the ranks' results."""
    command = [sys.executable, *launcher, "-m", "parallel.rank", backend, folder, json.dumps(cases)]
    with ExitStack() as stack:
        processes, logs = [], [folder / f"log{number}" for number in range(len(variables))]
        for each, log in zip(variables, logs, strict=True):
            options = {"env": os.environ | LOCAL | each, "stderr": stack.enter_context(log.open("w"))}
            processes.append(subprocess.Popen(command, cwd=Path(__file__).parents[1], **options))
            stack.callback(processes[-1].terminate)
        statuses = [process.wait(PATIENCE_SECONDS) for process in processes]
    found = [json.loads(path.read_text()) for path in sorted(folder.glob("[0-9]"))]
    return statuses, [log.read_text() for log in logs], found


def as_ranks(processes, **variables):
    variables |= {"WORLD_SIZE": str(processes), "MASTER_PORT": str(free_port())}
    return [variables | {"RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(processes)]


def assert_same(found, expected):
    for (token_ids, logprobs), (their_ids, their_logprobs) in zip(found, expected, strict=True):
        assert token_ids == their_ids
        np.testing.assert_allclose(logprobs, their_logprobs, atol=1e-4, rtol=0)


def assert_as_reference(found, models):
    """Of the dense model."""
    for name in found.keys() & {"greedy", "updated"}:
        llm = reference_llm(models.dense if name == "greedy" else models.retrained, **SMALL)
        assert_same(found[name], [(done.token_ids, done.logprobs) for done in llm.generate(PROMPTS, GREEDY)])


def latent_cases(models, ranks):
    """The reference could round an fp8 activation the other way, so the backend itself judges."""
    shared = {"model": models.latent, "tensor_parallel_size": ranks, "enable_expert_parallel": True}
    return [shared, {"model": models.latent}]


def test_two_and_four_jax_devices(models, tmp_path):
    cases = [{"model": models.dense, "tensor_parallel_size": 2}, *latent_cases(models, 4)]
    statuses, [log], found = run("jax", tmp_path, cases, [{"JAX_NUM_CPU_DEVICES": "4"}])
    assert statuses == [0], log
    [[dense, shared, alone]] = found
    assert_as_reference(dense, models)
    assert_same(shared["greedy"], alone["greedy"])


def test_two_jax_processes_of_which_one_then_dies(models, tmp_path):
    cases = [{"model": models.dense, "tensor_parallel_size": 4, "update": models.retrained, "dying": 1}]
    statuses, (log, _), found = run("jax", tmp_path, cases, as_ranks(2, JAX_NUM_CPU_DEVICES="2"))
    assert statuses[0] != 0 and statuses[1] == 9 and "JaxRuntimeError" in log, log
    assert found == 2 * found[:1]
    assert_as_reference(found[0][0], models)


def test_two_processes_under_torchrun(models, tmp_path):
    cases = [{"model": models.dense, "tensor_parallel_size": 2, "update": models.retrained}, *latent_cases(models, 2)]
    torchrun = f"-m torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 --master-port {free_port()}"
    statuses, [log], found = run("torch", tmp_path, cases, [{}], torchrun.split())
    assert statuses == [0], log
    assert found == 2 * found[:1]
    dense, shared, alone = found[0]
    assert_as_reference(dense, models)
    assert_same(shared["greedy"], alone["greedy"])


def test_four_torch_processes_of_which_one_then_dies(models, tmp_path):
    """No launcher stops the others."""
    cases = [{"model": models.dense, "tensor_parallel_size": 4, "dying": 2}]
    statuses, logs, found = run("torch", tmp_path, cases, as_ranks(4, OWN_GROUP="gloo"))
    assert statuses[2] == 9 and all(statuses) and sum("RuntimeError" in log for log in logs) == 3, logs
    assert found == 4 * found[:1]
    assert_as_reference(found[0][0], models)


@pytest.mark.gpu
def test_two_torch_processes_share_one_gpu_over_gloo(models, tmp_path):
    cases = [{"model": models.dense, "tensor_parallel_size": 2, "update": models.retrained}]
    gpu = {"CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", "0")}
    statuses, logs, found = run("torch", tmp_path, cases, as_ranks(2, OWN_GROUP="gloo", **gpu))
    assert statuses == [0, 0], logs
    assert found == 2 * found[:1]
    assert_as_reference(found[0][0], models)


@pytest.mark.gpu
def test_a_mesh_of_one_gpu(models):
    with mock.patch("gemel.models.llm.open_device", return_value=jax_mesh.MeshDevice(1)):
        assert_as_reference(results(load("jax", model=models.dense), models.retrained), models)


def test_a_cuda_graph_is_not_waited_for_without_end(monkeypatch):
    monkeypatch.setattr(torch_group, "PATIENCE_SECONDS", 0.01)
    monkeypatch.setattr(torch_group.threading, "Thread", lambda target, daemon: SimpleNamespace(start=target))
    device = mock.Mock()
    torch_group.GroupDevice.wait(device, mock.Mock(query=mock.Mock(side_effect=[False, True])))
    device.group.abort.assert_not_called()
    with pytest.raises(RuntimeError, match="for the other ranks; one has died"):
        torch_group.GroupDevice.wait(device, SimpleNamespace(query=lambda: False))
    device.group.abort.assert_called_once()


def test_ranks_that_are_not_there_are_refused(models, monkeypatch):
    on_four = partial(LLM, models.dense, tensor_parallel_size=4)
    with pytest.raises(ValueError, match="must be at most the 1 devices that JAX sees"):
        on_four(backend="jax")
    with pytest.raises(ValueError, match="needs the backend's own kernels, got 'triton'"):
        on_four(backend="jax", kernels="triton")
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: False)
    monkeypatch.delenv("RANK", raising=False)
    with pytest.raises(RuntimeError, match="torchrun --nproc-per-node 4"):
        on_four(backend="torch")
    with mock.patch.dict(os.environ, LOCAL | as_ranks(2)[0]), pytest.raises(ValueError, match="1 or the 2 processes"):
        on_four(backend="torch")


@contextmanager
def traced_for_hopper(folder, ranks, by_experts):
    """A decoding step, from the shapes of one rank's arrays."""
    limits, program, device = Limits(64, 8, 8, 64, 4), Bucket(8, 8, 1), ReferenceDevice()
    device.group = jax_mesh.AXIS
    params = Source.locate(folder, None, None, is_dummy=True).sharded(ranks, by_experts).load(device, "bfloat16", 64)
    held = device.runner(params, limits, Coding(CacheType("bfloat16"))).held
    joined = partial(jax.tree.map, lambda x: jax.ShapeDtypeStruct((ranks * len(x), *x.shape[1:]), x.dtype))
    hopper = AbstractDevice("NVIDIA H100", 1, "cuda")
    mesh = AbstractMesh((ranks,), (jax_mesh.AXIS,), (AxisType.Auto,), abstract_device=hopper)
    spread = partial(jax_mesh.over_ranks, mesh=mesh) if ranks > 1 else jax_device.JaxDevice().spread
    flat = jax_runner.FlatParams(*jax.tree.flatten(joined(params)))
    arrays = flat, held._replace(caches=joined(held.caches)), layout_of(program).padding()
    with targets.use("mosaic_gpu"), use_abstract_mesh(mesh):
        settings = spread, jax_ops.model_ops(on_gpu=True), program, limits.block_size, ("bfloat16",)
        yield jax_runner._packed_run.trace(*settings, *arrays)


@pytest.mark.no_gpu
def test_a_sharded_step_lowers_for_hopper_and_a_lone_one_exchanges_nothing(tmp_path):
    settings = {"model_type": "deepseek_v3", "vocab_size": 1000, "hidden_size": 256, "num_attention_heads": 32}
    settings |= {"num_hidden_layers": 1, "first_k_dense_replace": 0, "n_routed_experts": 16, "q_lora_rank": 128}
    blocks = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    (tmp_path / "config.json").write_text(
        json.dumps(settings | {"moe_intermediate_size": 128, "quantization_config": blocks})
    )
    with traced_for_hopper(tmp_path, 8, True) as shared:
        text = shared.lower(lowering_platforms=("cuda",)).as_text()
    # The embedding, attention, the experts and the logits.
    assert "@mosaic_gpu" in text and text.count('"stablehlo.all_gather"') == 4
    with traced_for_hopper(tmp_path, 1, False) as alone:
        for name in ("shard_map", "all_gather"):
            assert name in str(shared.jaxpr) and name not in str(alone.jaxpr)

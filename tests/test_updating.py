"""`update_weights`, judged by a fresh load of the new weights."""

import functools
import json
import os
import shutil
import subprocess
import sys
from types import SimpleNamespace
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import transformers
from ops.harness import TORCH_DEVICE, numpy_array
from safetensors.torch import load_file
from test_latent_models import INDEX, V3
from test_models import SMALL, compilations
from test_recurrent_models import KIMI, MAMBA, MAMBA2, NEXT
from tiny_models import ReferenceDevice, edit_tensors, greedy, in_block_fp8, random_prompts, reference_llm, save_model

from gemel.models import LLM
from gemel.models.architectures import MODEL_TYPES
from gemel.models.loading import arrays, updating
from gemel.models.loading.source import Source
from gemel.models.runners.backends import open_device

DENSE = {"hidden_size": 64, "intermediate_size": 48, "head_dim": 16}
# Wide enough for two ranks to hold whole groups of int4.
EXPERTS = DENSE | {"intermediate_size": 256, "head_dim": 64, "num_local_experts": 4, "num_experts_per_tok": 2}
MODELS = {
    "llama": DENSE | {"attention_bias": True, "mlp_bias": True},
    "mistral": DENSE | {"num_key_value_heads": 1},
    "qwen2": DENSE | {"num_hidden_layers": 1, "tie_word_embeddings": True},
    "qwen3": DENSE,
    "gemma2": DENSE,
    "granitemoe": EXPERTS,
    "mixtral": EXPERTS,
    "qwen3_moe": DENSE
    | {"num_hidden_layers": 1, "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64},
    "gpt_oss": EXPERTS,
    "deepseek_v3": V3,
    "deepseek_v32": V3 | INDEX,
    "mamba": MAMBA,
    "mamba2": MAMBA2,
    "qwen3_next": NEXT | {"attention_bias": True},
    "kimi_linear": KIMI | {"linear_num_heads": 4},
}
LAYER, EMBEDDING, HEAD = "model.layers.0", "model.embed_tokens.weight", "lm_head.weight"
Q, NORM = f"{LAYER}.self_attn.q_proj.weight", "model.norm.weight"
# The first fills a page, which the prefix cache keeps.
PROMPTS = random_prompts(18)

each_backend = pytest.mark.parametrize("backend", ["jax", "torch"])
each_type = pytest.mark.parametrize("model_type", MODELS)


def save_versions(folder, model_type):
    """Two checkpoints that differ in every tensor."""
    old, new = save_model(folder / "old", model_type, **json.loads(json.dumps(MODELS[model_type]))), folder / "new"
    generator = torch.Generator().manual_seed(1)
    tensors = on_disk(old).items()
    changes = {name: each + 0.05 * torch.randn(each.shape, generator=generator) for name, each in tensors}
    edit_tensors(shutil.copytree(old, new), changes)
    return old, new


@pytest.fixture(scope="module")
def versions(tmp_path_factory):
    return functools.cache(lambda model_type: save_versions(tmp_path_factory.mktemp(model_type), model_type))


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(updating, "BLOCK_ELEMENTS", 2500)


def on_disk(folder):
    return load_file(folder / "model.safetensors")


def in_memory(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder)


def load(folder, device, dtype="float32", quantization=None, ranks=1, by_experts=False):
    """Parameters with no engine around them, and a way to update them."""
    source = Source.locate(folder, None, quantization, is_dummy=False).sharded(ranks, by_experts)
    model = SimpleNamespace(params=source.load(device, dtype, 16))
    model.update = functools.partial(updating.update_weights, model, source, device, dtype)
    return model


def device_of(backend, rank=0):
    device = ReferenceDevice() if backend == "numpy" else open_device(backend)
    device.each_rank = lambda make: make(device, rank)
    return device


def leaves(params):
    return [leaf for leaf in jax.tree.leaves(params) if hasattr(leaf, "shape")]


def contents(params):
    return [(array.dtype, array.shape, array.tobytes()) for array in map(numpy_array, leaves(params))]


def addresses(params):
    return [leaf.data_ptr() if torch.is_tensor(leaf) else leaf.unsafe_buffer_pointer() for leaf in leaves(params)]


def expect_as_loaded(versions, weights, device, **options):
    """Update the first version by `weights`, a list of calls, and compare with a load of the second."""
    model, fresh = (load(folder, device, **options) for folder in versions)
    assert contents(model.params) != contents(fresh.params)
    for each in weights:
        model.update(each)
    assert contents(model.params) == contents(fresh.params)


def test_every_architecture_is_covered():
    assert {MODEL_TYPES[name] for name in MODELS} == set(MODEL_TYPES.values())


@each_type
@pytest.mark.parametrize("names", ["on_disk", "in_memory"])
@pytest.mark.parametrize("quantization", [None, "int4"])
def test_a_model_holds_what_it_would_have_loaded(versions, model_type, names, quantization, small_blocks):
    old, new = versions(model_type)
    weights = on_disk(new) if names == "on_disk" else in_memory(new).state_dict()
    quantization = "int8" if quantization and model_type == "mamba" else quantization  # Its widths are too odd.
    expect_as_loaded((old, new), [weights], device_of("numpy"), dtype="bfloat16", quantization=quantization)


@pytest.mark.parametrize("quantizes", [False, True])
@pytest.mark.parametrize(
    ("model_type", "ranks", "by_experts"),
    [
        ("llama", 4, False),  # Its KV heads are repeated, and the last rank's MLP is all padding.
        ("gemma2", 2, False),
        ("qwen3_next", 2, False),
        ("deepseek_v32", 2, True),
        *((model_type, 2, by_experts) for model_type in ("mixtral", "gpt_oss") for by_experts in (False, True)),
    ],
)
def test_each_rank_takes_its_share(versions, model_type, ranks, by_experts, quantizes, small_blocks):
    old, new = versions(model_type)
    quantization = ("int4" if MODELS[model_type] is EXPERTS else "fp8") if quantizes else None
    options = {"quantization": quantization, "ranks": ranks, "by_experts": by_experts}
    for weights in (on_disk(new), in_memory(new).state_dict()):
        for rank in range(ranks):
            expect_as_loaded((old, new), [weights], device_of("numpy", rank), **options)


@each_backend
@pytest.mark.parametrize(
    ("model_type", "options"),
    [
        ("gpt_oss", {"dtype": "bfloat16"}),
        ("qwen3_next", {"ranks": 2}),
        ("deepseek_v3", {"dtype": "float16"}),
        ("llama", {"quantization": "fp8", "ranks": 4}),
        ("qwen3_moe", {"quantization": "int4"}),
    ],
)
def test_a_backend_holds_what_it_would_have_loaded(versions, model_type, options, backend):
    old, new = versions(model_type)
    weights = in_memory(new).to(TORCH_DEVICE).state_dict()
    expect_as_loaded((old, new), [weights], device_of(backend, options.get("ranks", 1) - 1), **options)


@pytest.mark.parametrize("quantization", [None, "int8"])
@pytest.mark.parametrize("model_type", ["llama", "qwen3_moe", "qwen3_next"])
def test_tensors_may_come_one_at_a_time(versions, model_type, quantization):
    old, new = versions(model_type)
    calls = [[pair] for pair in reversed(on_disk(new).items())]
    expect_as_loaded((old, new), calls, device_of("numpy"), quantization=quantization)


@each_backend
def test_part_of_a_fused_weight_leaves_the_rest_alone(versions, backend, tmp_path):
    old, new = versions("mixtral")
    changes = {name: each for name, each in on_disk(new).items() if name.endswith(("v_proj.weight", ".2.w3.weight"))}
    edit_tensors(shutil.copytree(old, tmp_path / "mixed"), changes)
    expect_as_loaded((old, tmp_path / "mixed"), [changes, {}], device_of(backend))


KINDS = {
    "numpy": lambda tensor: tensor.numpy(),
    "numpy_float64": lambda tensor: tensor.double().numpy(),
    "numpy_reversed": lambda tensor: np.broadcast_to(tensor.flip(0).numpy()[::-1], tensor.shape),
    "jax": lambda tensor: jnp.array(tensor.numpy()),
    "jax_bfloat16": lambda tensor: jnp.array(tensor.numpy()).astype(jnp.bfloat16),
    "jax_offloaded": lambda tensor: jax.device_put(
        tensor.numpy(), jax.sharding.SingleDeviceSharding(jax.devices()[0], memory_kind="pinned_host")
    ),
    "parameter": lambda tensor: torch.nn.Parameter(tensor.to(TORCH_DEVICE, copy=True)),
    "torch_on_the_host": lambda tensor: tensor.bfloat16(),
    "torch_float64": lambda tensor: tensor.to(TORCH_DEVICE, torch.float64),
    "torch_strided": lambda tensor: torch.stack([tensor, tensor], -1).to(TORCH_DEVICE, torch.float16)[..., 1],
}


@each_backend
@pytest.mark.parametrize("kind", KINDS)
def test_any_array_of_floats_is_copied_into_place(versions, kind, backend, tmp_path):
    # Gemma's norms are made on the host. These values are exact in every dtype.
    old, new = versions("gemma2")
    tensors = {name: (on_disk(new)[name] * 32).round() / 32 for name in (Q, NORM, EMBEDDING)}
    edit_tensors(shutil.copytree(old, tmp_path / "mixed"), tensors)
    model, fresh = (load(folder, device_of(backend)) for folder in (old, tmp_path / "mixed"))
    given = {name: KINDS[kind](tensor) for name, tensor in tensors.items()}
    # On a CPU, JAX may have borrowed what it loaded from NumPy, and then moves it once.
    model.update(on_disk(old))
    before = addresses(model.params)
    model.update(given)
    for name, array in given.items():
        if isinstance(array, jax.Array):
            array.delete()
        elif torch.is_tensor(array):
            array.detach().zero_().untyped_storage().resize_(0)
        tensors[name].zero_()
    assert contents(model.params) == contents(fresh.params)
    assert addresses(model.params) == before


@each_backend
@pytest.mark.parametrize("kind", ["jax", "parameter"])
@pytest.mark.parametrize("quantization", [None, "fp8"])
def test_arrays_on_the_device_do_not_pass_through_the_host(versions, backend, kind, quantization):
    old, new = versions("qwen2")
    model = load(old, device := device_of(backend), quantization=quantization)
    weights = {name: KINDS[kind](tensor) for name, tensor in in_memory(new).state_dict().items()}
    device.put = device.get = None
    with mock.patch.object(arrays, "on_host", None):
        model.update(weights)


@each_backend
def test_results_are_a_fresh_llms_and_nothing_compiles(versions, backend):
    def answers(llm):
        return [(done.token_ids, done.logprobs) for done in llm.generate(PROMPTS, greedy(1))]

    old, new = versions("qwen2")
    llm, fresh = (LLM(folder, backend=backend, dtype="float32", **SMALL) for folder in (old, new))
    first, wanted = answers(llm), answers(fresh)
    programs, trainers = dict(llm.engine.runner.programs), [in_memory(each).to(TORCH_DEVICE) for each in (old, new)]
    # JAX compiles its copies, one for each shape, in the first update.
    llm.update_weights(trainers[0].named_parameters())
    with compilations() as seen:
        llm.update_weights(trainers[1].named_parameters())
        assert answers(llm) == wanted != first
    assert seen == [] and llm.engine.runner.programs == programs


def deleted(array):
    array.delete()
    return array


def freed(tensor):
    tensor.untyped_storage().resize_(0)
    return tensor


GATE_UP = f"{LAYER}.mlp.experts.gate_up_proj"
REFUSALS = {
    "unknown": (
        "llama",
        [(f"module.{Q}", np.ones(3))],
        f"module.{Q} is not a weight of this model; the nearest is {Q}",
    ),
    "further_layer": ("llama", [("model.layers.2.input_layernorm.weight", np.ones(64))], "layers.2.* is not a weight"),
    "shape": ("llama", [(Q, np.ones((32, 128)))], rf"{Q} must have shape \[64, 64\], got \[32, 128\]"),
    "not_transposed": ("gpt_oss", [(GATE_UP, np.ones((4, 512, 64)))], rf"{GATE_UP} must have shape \[4, 64, 512\]"),
    "integers": ("llama", [(Q, np.ones((64, 64), np.int8))], f"{Q} must be float64 or .*, got int8"),
    "codes": ("llama", [(Q, torch.ones(64, 64).to(torch.float8_e4m3fn))], f"{Q} must be .*, got float8_e4m3fn"),
    "list": ("llama", [(Q, [1.0])], f"{Q} must be a JAX, torch or NumPy array, got list"),
    "meta": ("llama", [(Q, torch.ones(64, 64, device="meta"))], f"{Q} holds no values"),
    "freed": ("llama", lambda: [(Q, freed(torch.ones(64, 64)))], f"{Q} holds no values"),
    "sparse": ("llama", [(Q, torch.ones(64, 64).to_sparse())], f"{Q} must be a strided tensor"),
    "deleted": ("llama", lambda: [(Q, deleted(jnp.ones((64, 64))))], f"{Q} has been deleted"),
    "no_name": ("llama", [np.ones(2)], "must give each array a name, but one entry is a ndarray"),
    "twice": ("llama", [(Q, np.ones((64, 64)))] * 2, f"{Q} is given twice"),
    "two_spellings": (
        "qwen3_moe",
        [(f"{LAYER}.mlp.experts.3.up_proj.weight", np.ones((64, 64))), (GATE_UP, np.ones((4, 128, 64)))],
        f"{GATE_UP} and .*experts.3.up_proj.weight name the same weights",
    ),
    "tied": (
        "qwen2",
        [(EMBEDDING, np.ones((261, 64))), (HEAD, torch.zeros(261, 64))],
        f"{EMBEDDING} and {HEAD} differ",
    ),
    "incomplete": (
        "kimi_linear",
        [(f"{LAYER}.self_attn.{name}_conv1d.weight", np.ones((64, 1, 4))) for name in "qv"],
        "q_conv1d.weight can be updated only together with .*k_conv1d.weight$",
    ),
}


@pytest.mark.parametrize("fault", REFUSALS)
def test_a_refused_update_changes_nothing(versions, fault):
    model_type, pairs, message = REFUSALS[fault]
    llm = reference_llm(versions(model_type)[0])
    before = contents(llm.engine.runner.params)
    with pytest.raises((TypeError, ValueError), match=message):
        llm.update_weights([(NORM, np.zeros(64)), *(pairs() if callable(pairs) else pairs)])
    assert contents(llm.engine.runner.params) == before


def test_a_model_in_place_of_its_weights_and_a_tracer_are_refused(versions):
    llm = reference_llm(old := versions("llama")[0])
    with pytest.raises(TypeError, match=r"a mapping or \(name, array\) pairs, got LlamaForCausalLM"):
        llm.update_weights(in_memory(old))
    with pytest.raises(TypeError, match=f"{NORM} must be concrete"):
        jax.jit(lambda weight: llm.update_weights({NORM: weight}))(np.ones(64))


def test_a_tied_embedding_goes_by_either_name_and_a_rope_buffer_is_ignored(versions):
    weights = on_disk(versions("qwen2")[1])
    weights |= {HEAD: weights.pop(EMBEDDING), "model.rotary_emb.inv_freq": torch.ones(8)}
    expect_as_loaded(versions("qwen2"), [weights], device_of("numpy"))


def test_a_quantized_checkpoint_takes_only_what_it_holds_in_floats(versions, tmp_path):
    old, new = versions("llama")
    quantized, _ = in_block_fp8(old, tmp_path)
    with pytest.raises(ValueError, match="weight cannot be updated, since the checkpoint's publisher quantized it"):
        reference_llm(quantized).update_weights(on_disk(new))
    floats = {name: tensor for name, tensor in on_disk(new).items() if not name.endswith("proj.weight")}
    edit_tensors(shutil.copytree(quantized, tmp_path / "mixed"), floats)
    expect_as_loaded((quantized, tmp_path / "mixed"), [floats], device_of("numpy"))


def test_an_update_that_is_interrupted_leaves_jax_a_whole_model(versions):
    old, new = versions("llama")
    model, write, calls = load(old, device_of("jax")), arrays.write, iter(range(1, 1000))

    def interrupted(device, held, values, corner, view):
        # Between the parts of a fused weight.
        if corner[0] and next(calls) == 3:
            raise KeyboardInterrupt
        return write(device, held, values, corner, view)

    with mock.patch.object(arrays, "write", interrupted), pytest.raises(KeyboardInterrupt):
        model.update(on_disk(new))
    model.update(on_disk(new))
    assert contents(model.params) == contents(load(new, device_of("jax")).params)


# In a process of its own, for two devices. The trainer's arrays are sharded, and it has set a mesh of its own.
UPDATE_A_MESH = """
import sys, jax, numpy as np
from safetensors.numpy import load_file
from gemel.models import LLM

jax.config.update("jax_num_cpu_devices", 2)
llm, fresh = (LLM(folder, backend="jax", tensor_parallel_size=2, num_gpu_blocks_override=9) for folder in sys.argv[1:])
old, new = (load_file(f"{folder}/model.safetensors") for folder in sys.argv[1:])
leaves = lambda llm: jax.tree.leaves(llm.engine.runner.params)
addresses = lambda: [shard.data.unsafe_buffer_pointer() for leaf in leaves(llm) for shard in leaf.addressable_shards]
llm.update_weights(old)
before = addresses()
with jax.set_mesh(jax.make_mesh((2,), ("data",))):
    llm.update_weights({name: jax.device_put(x, jax.P(*[None, "data"][: x.ndim])) for name, x in new.items()})
assert addresses() == before
for got, want in zip(leaves(llm), leaves(fresh), strict=True):
    assert got.sharding == want.sharding and np.array_equal(got, want)
"""


def test_a_mesh_of_devices_is_updated_in_place(versions):
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, "-c", UPDATE_A_MESH, *versions("deepseek_v3")]
    subprocess.run(command, env=environment, check=True, timeout=900)

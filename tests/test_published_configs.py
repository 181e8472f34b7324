"""The settings of published models, at their real sizes, read as transformers reads them. No weight is needed."""

import json

import numpy as np
import pytest
import torch
import transformers
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from gemel.models.architectures import describe_params, read_model_config
from gemel.models.files.folder import Folder
from gemel.models.files.generation_config import read_generation_config
from gemel.models.loading.params import weight_bytes
from gemel.models.quantization import read_quantization
from gemel.models.weights import list_weights


def sizes(layers, hidden, mlp, q_heads, kv_heads, vocabulary, context):
    return {
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "intermediate_size": mlp,
        "num_attention_heads": q_heads,
        "num_key_value_heads": kv_heads,
        "vocab_size": vocabulary,
        "max_position_embeddings": context,
    }


GEMMA2 = {
    "architectures": ["Gemma2ForCausalLM"],
    "model_type": "gemma2",
    "attention_bias": False,
    "attn_logit_softcapping": 50.0,
    "final_logit_softcapping": 30.0,
    "cache_implementation": "hybrid",
    "hidden_act": "gelu_pytorch_tanh",
    "hidden_activation": "gelu_pytorch_tanh",
    "rms_norm_eps": 1e-6,
    "rope_theta": 10000.0,
    "sliding_window": 4096,
    "torch_dtype": "bfloat16",
}
GPT_OSS = {
    "architectures": ["GptOssForCausalLM"],
    "model_type": "gpt_oss",
    "attention_bias": True,
    "eos_token_id": 200002,
    "experts_per_token": 4,
    "num_experts_per_tok": 4,
    "head_dim": 64,
    "hidden_act": "silu",
    "initial_context_length": 4096,
    "rms_norm_eps": 1e-5,
    "rope_scaling": {
        "beta_fast": 32.0,
        "beta_slow": 1.0,
        "factor": 32.0,
        "original_max_position_embeddings": 4096,
        "rope_type": "yarn",
        "truncate": False,
    },
    "rope_theta": 150000,
    "sliding_window": 128,
    "swiglu_limit": 7.0,
    "tie_word_embeddings": False,
    "quantization_config": {
        "quant_method": "mxfp4",
        "modules_to_not_convert": [
            "model.layers.*.self_attn",
            "model.layers.*.mlp.router",
            "model.embed_tokens",
            "lm_head",
        ],
    },
}
MISTRAL = {"model_type": "mistral", "hidden_act": "silu", "rms_norm_eps": 1e-5, "torch_dtype": "bfloat16"}
SLIDING, FULL = "sliding_attention", "full_attention"
# Each model's config.json, and its layers' windows.
PUBLISHED = {
    "gemma-2-2b-it": (
        GEMMA2 | sizes(26, 2304, 9216, 8, 4, 256000, 8192),
        {"head_dim": 256, "query_pre_attn_scalar": 256, "eos_token_id": [1, 107]},
        13 * (4096, None),
    ),
    "gemma-2-27b-it": (
        GEMMA2 | sizes(46, 4608, 36864, 32, 16, 256000, 8192),
        {"head_dim": 128, "query_pre_attn_scalar": 144, "sliding_window_size": 4096},
        23 * (4096, None),
    ),
    "gpt-oss-20b": (
        GPT_OSS | sizes(24, 2880, 2880, 64, 8, 201088, 131072),
        {"num_local_experts": 32, "layer_types": 12 * [SLIDING, FULL]},
        12 * (128, None),
    ),
    "gpt-oss-120b": (
        GPT_OSS | sizes(36, 2880, 2880, 64, 8, 201088, 131072),
        {"num_local_experts": 128, "layer_types": 18 * [SLIDING, FULL]},
        18 * (128, None),
    ),
    "Mistral-7B-v0.1": (
        MISTRAL | sizes(32, 4096, 14336, 32, 8, 32000, 32768),
        {"rope_theta": 10000.0, "sliding_window": 4096},
        32 * (4096,),
    ),
    "Qwen2.5-7B": (
        {"model_type": "qwen2", "torch_dtype": "bfloat16"} | sizes(28, 3584, 18944, 28, 4, 152064, 131072),
        {"rope_theta": 1e6, "sliding_window": 131072, "use_sliding_window": False, "max_window_layers": 28},
        28 * (None,),
    ),
}


def write(path, name, *, resaved=False):
    """As published, or as transformers now writes it. Returns the folder, and transformers' reading of it."""
    family, own, _ = PUBLISHED[name]
    (path / "config.json").write_text(json.dumps(family | own))
    theirs = transformers.AutoConfig.from_pretrained(path)
    if resaved:
        theirs.save_pretrained(path)
    return Folder(path), theirs


@pytest.mark.parametrize("resaved", [False, True])
@pytest.mark.parametrize("name", PUBLISHED)
def test_a_config_gives_the_windows_and_parameters_of_transformers(tmp_path, name, resaved):
    folder, theirs = write(tmp_path, name, resaved=resaved)
    config = read_model_config(folder)
    assert (config.windows, config.dtype) == (PUBLISHED[name][2], "bfloat16")
    assert (config.rope.base, config.rope.context) == (
        theirs.rope_parameters["rope_theta"],
        theirs.max_position_embeddings,
    )
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(theirs)
    weights = list_weights(describe_params(config, tied=config.tied_embeddings))
    ours = {name: weight.stored(shape).shape for weight in weights for name, shape in weight.spellings[0].items()}
    assert ours == {name: parameter.shape for name, parameter in model.named_parameters()}


@pytest.mark.parametrize("resaved", [False, True])
def test_gpt_oss_has_the_angles_of_transformers(tmp_path, resaved):
    folder, theirs = write(tmp_path, "gpt-oss-20b", resaved=resaved)
    frequencies, magnitude = ROPE_INIT_FUNCTIONS["yarn"](theirs)
    cos, sin = read_model_config(folder).rope.table(2)[1].reshape(2, -1)
    np.testing.assert_allclose(np.arctan2(sin, cos), frequencies, rtol=1e-5)
    np.testing.assert_allclose(np.hypot(sin, cos), magnitude, rtol=1e-6)


@pytest.mark.parametrize(("name", "gib"), [("gpt-oss-20b", 12.8), ("gpt-oss-120b", 60.8)])
def test_gpt_oss_takes_the_size_of_its_checkpoint(tmp_path, name, gib):
    folder, _ = write(tmp_path, name)
    assert round(weight_bytes(read_model_config(folder), read_quantization(folder, None), 2) / 2**30, 1) == gib


@pytest.mark.parametrize(
    ("name", "generation", "ends"),
    [
        ("gemma-2-2b-it", {"eos_token_id": 1}, {1, 107}),
        ("gpt-oss-20b", {"do_sample": True, "eos_token_id": [200002, 199999, 200012]}, {200002, 199999, 200012}),
    ],
)
def test_a_turn_ends_at_the_tokens_of_either_file(tmp_path, name, generation, ends):
    folder, _ = write(tmp_path, name)
    (tmp_path / "generation_config.json").write_text(json.dumps(generation))
    assert read_generation_config(folder).eos_token_ids == ends

"""`LLM(batch_invariant=True)`: requests alone, against the same ones crowded, chunked, preempted and cached."""

from dataclasses import replace
from functools import partial
from typing import NamedTuple
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import transformers
from test_latent_models import INDEX, V3
from test_recurrent_models import MAMBA, NEXT
from tiny_models import SIZES, assert_refused, random_prompts, reference_llm

from gemel.models import LLM, SamplingParams
from gemel.models.runners import jax_ops, jax_runner

TINY = SIZES | {"hidden_size": 96, "intermediate_size": 80, "head_dim": 32}
TINY_EXPERTS = TINY | {
    "num_experts": 3,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 48,
    "decoder_sparse_step": 2,
}
# Two layers each of Qwen3-8B, Qwen3-30B-A3B and DeepSeek-V2-Lite, with fewer tokens and experts.
REAL = {"vocab_size": 32000, "num_hidden_layers": 2, "max_position_embeddings": 2048, "num_attention_heads": 32}
DENSE = REAL | {"hidden_size": 4096, "intermediate_size": 12288, "num_key_value_heads": 8, "head_dim": 128}
EXPERTS = DENSE | {"hidden_size": 2048, "num_key_value_heads": 4, "num_experts": 32, "moe_intermediate_size": 768}
LATENT = REAL | {"hidden_size": 2048, "intermediate_size": 4096, "num_attention_heads": 16, "num_key_value_heads": 16}
LATENT |= {"first_k_dense_replace": 1, "n_routed_experts": 32, "moe_intermediate_size": 1408}

DRAWN = SamplingParams(seed=1, max_tokens=3, ignore_eos=True)
PLAIN = [DRAWN, replace(DRAWN, temperature=0.8, top_p=0.9), replace(DRAWN, temperature=0)]
SCORED = [
    replace(DRAWN, prompt_logprobs=2),
    PLAIN[1],
    replace(DRAWN, logprobs=3, repetition_penalty=1.3, frequency_penalty=0.5),
]

each_backend = pytest.mark.parametrize("backend", ["jax", "torch"])


class Model(NamedTuple):
    """Random weights of these sizes, what is asked of them, and further arguments of `LLM`."""

    model_type: str
    sizes: dict
    asked: list
    options: dict

    @property
    def is_real(self):
        return self.sizes["vocab_size"] == REAL["vocab_size"]


def model(model_type, sizes, asked=PLAIN, dtype="bfloat16", **options):
    """A test's parameter. Real sizes need a GPU."""
    made = Model(model_type, sizes, asked, options | {"dtype": dtype})
    name = "-".join([model_type, "real" if made.is_real else "tiny", *made.options.values()])
    return pytest.param(made, id=name, marks=[pytest.mark.gpu] * made.is_real)


def save_config(folder, model_type, sizes):
    transformers.AutoConfig.for_model(model_type, **sizes).save_pretrained(folder)


def alone_and_crowded(folder, model, load=LLM, **options):
    """Each request's completion by itself, with its prompt in one step, and among the others in too few pages."""
    # Real prompts are long enough for the keys of a lone decode to be split.
    page = 256 if model.is_real else 16
    first, second, third = random_prompts(2 * page, page, page - 2)
    prompts = [first, second, first[:page] + third]

    def engine(budget, sequences, **limits):
        limits |= {"max_num_batched_tokens": budget, "max_num_seqs": sequences, "block_size": page}
        llm = load(folder, load_format="dummy", max_model_len=3 * page, **model.options, **options, **limits)
        llm.engine.launcher.limits = replace(llm.engine.limits, shapes=((sequences, sequences), (budget, sequences)))
        return llm

    save_config(folder, model.model_type, model.sizes)
    single = engine(2 * page, 1, enable_prefix_caching=False)
    alone = [single.generate(*request)[0] for request in zip(prompts, model.asked, strict=True)]
    crowd = engine(page + page // 4 + 1, 3, num_gpu_blocks_override=4)
    scheduler = crowd.engine.scheduler
    with mock.patch.object(scheduler.pages, "share", wraps=scheduler.pages.share) as share:
        crowded = crowd.generate(prompts, model.asked)
    assert scheduler.preemptions
    assert any(call.args[0] for call in share.call_args_list)
    return alone, crowded


@each_backend
@pytest.mark.parametrize(
    "model",
    [
        model("qwen3", TINY, SCORED),
        # A sum's last bit seldom shows in so few 16-bit numbers.
        model("qwen3_moe", TINY_EXPERTS, dtype="float32"),
        model("qwen3", DENSE, SCORED),
        model("qwen3", DENSE, quantization="fp8", kv_cache_dtype="fp8"),
        model("qwen3_moe", EXPERTS),
        model("qwen3_moe", EXPERTS, quantization="int4"),
        model("deepseek_v3", LATENT),
    ],
)
def test_a_request_has_the_same_bits_in_any_batch(tmp_path, model, backend):
    alone, crowded = alone_and_crowded(tmp_path, model, backend=backend, batch_invariant=True)
    assert crowded == alone


@each_backend
@pytest.mark.parametrize("model", [model("qwen3", DENSE)])
def test_without_the_option_it_has_not(tmp_path, model, backend):
    alone, crowded = alone_and_crowded(tmp_path, model, backend=backend)
    assert crowded != alone


@pytest.mark.parametrize(
    "model",
    [
        model("qwen3", TINY, SCORED, "float32"),
        model("deepseek_v3", SIZES | V3, dtype="float32"),
        model("qwen3_moe", TINY_EXPERTS, dtype="float32", quantization="int4"),
    ],
)
def test_the_option_changes_only_the_last_bits(tmp_path, model):
    """The reference ops sum in float64, so with them only the framework's own products follow the batch."""
    usual, crowded = alone_and_crowded(tmp_path, model, reference_llm)
    assert crowded != usual
    pinned, crowded = alone_and_crowded(tmp_path, model, reference_llm, batch_invariant=True)
    assert crowded == pinned
    for got, want in zip(pinned, usual, strict=True):
        assert got.token_ids == want.token_ids
        assert got.logprobs == pytest.approx(want.logprobs, abs=1e-4)


def test_fp8_activations_are_quantized_however_few_they_are(tmp_path):
    [fp8] = model("qwen3_moe", TINY_EXPERTS, quantization="fp8").values
    alone, crowded = alone_and_crowded(tmp_path, fp8, reference_llm, batch_invariant=True)
    assert crowded == alone


@pytest.mark.no_gpu
@pytest.mark.parametrize("batch_invariant", [True, False])
def test_xla_on_a_cpu_treats_a_lone_row_like_the_others(batch_invariant):
    """Left to itself, it would merge the two kernels for one row, and sum in another order for many."""
    ops = jax_ops.model_ops(on_gpu=False, batch_invariant=batch_invariant)

    @partial(jax.jit, compiler_options=jax_runner.INVARIANT_OPTIONS["cpu"] if batch_invariant else None)
    def normed_twice(x):
        return ops.add_rms_norm(ops.rms_norm(x, jnp.linspace(0.5, 2, x.shape[1])), x)[0]

    x = np.random.default_rng(0).standard_normal((300, 576), np.float32)
    assert np.array_equal(normed_twice(x), np.concatenate([normed_twice(row[None]) for row in x])) == batch_invariant


@pytest.mark.no_gpu
def test_pallas_under_torch_is_refused_on_a_cpu(tmp_path):
    save_config(tmp_path, "qwen3", TINY)
    with pytest.raises(ValueError, match="batch_invariant on a CPU needs backend 'jax'"):
        LLM(tmp_path, backend="torch", kernels="pallas", batch_invariant=True)


@pytest.mark.parametrize(
    ("model_type", "sizes", "reason"),
    [("mamba", MAMBA, "recurrent"), ("qwen3_next", NEXT, "recurrent"), ("deepseek_v32", V3 | INDEX, "sparse")],
)
def test_what_cannot_is_refused_before_any_weight_is_read(tmp_path, model_type, sizes, reason):
    save_config(tmp_path, model_type, SIZES | sizes)
    assert_refused(tmp_path, f"batch_invariant is not supported for {model_type}: its {reason}", batch_invariant=True)

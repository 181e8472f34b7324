"""Gemel inside transformers' own models, against their eager attention and experts."""

import pytest
import torch
import transformers
from ops.harness import TORCH_DEVICE
from tiny_models import SIZES

from gemel import pallas_kernels, torch_kernels
from gemel.interop import for_torch
from gemel.interop.transformers import register
from gemel.interop.transformers.attention import attend

SMALL = SIZES | {"hidden_size": 64, "intermediate_size": 32, "head_dim": 16, "pad_token_id": 0}
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
MODELS = {
    "llama": {},
    "gemma2": {"sliding_window": 4, "attn_logit_softcapping": 0.5},
    "mixtral": EXPERTS | {"num_hidden_layers": 1, "hidden_act": "gelu"},
    "gpt_oss": EXPERTS | {"sliding_window": 4, "rope_parameters": {"rope_type": "default"}},
}
IDS = torch.randint(1, 256, (2, 9), generator=torch.Generator().manual_seed(0)).to(TORCH_DEVICE)
LEFT_PADDED = torch.tensor([[1] * 9, [0] * 3 + [1] * 6], device=TORCH_DEVICE)


@pytest.fixture(autouse=True)
def registered():
    register(torch_kernels)


def pair(model_type, auto=transformers.AutoModelForCausalLM, **options):
    """One model twice: on Gemel, and on eager code."""

    def build(name):
        config = transformers.AutoConfig.for_model(model_type, **SMALL | MODELS.get(model_type, {}) | options)
        experts = {"experts_implementation": name} if "num_local_experts" in MODELS.get(model_type, {}) else {}
        model, generator = auto.from_config(config, attn_implementation=name, **experts), torch.Generator()
        for path, parameter in model.named_parameters():
            parameter.data.normal_("norm" in path.lower(), 0.4 if "experts" in path else 0.2, generator=generator)
        return model.to(TORCH_DEVICE).eval().requires_grad_(False)

    return build("gemel"), build("eager")


def expect_same_results(models, kept=..., **inputs):
    ours, theirs = (model(IDS, **inputs)[0][kept] for model in models)
    torch.testing.assert_close(ours, theirs, atol=2e-4, rtol=1e-4)


@pytest.mark.parametrize("model_type", MODELS)
@pytest.mark.parametrize("padding", [None, LEFT_PADDED, LEFT_PADDED.flip(1)], ids=["none", "left", "right"])
def test_logits_match_with_any_padding(model_type, padding):
    expect_same_results(pair(model_type), ... if padding is None else padding.bool(), attention_mask=padding)


@pytest.mark.parametrize(("cache", "padding"), [("dynamic", LEFT_PADDED), ("static", LEFT_PADDED), ("static", None)])
def test_generation_matches_past_a_window(cache, padding):
    options = {"max_new_tokens": 3, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    options |= {"attention_mask": padding, "cache_implementation": cache, "disable_compile": True}
    ours, theirs = (model.generate(IDS, **options) for model in pair("gemma2"))
    assert torch.equal(ours.sequences, theirs.sequences)
    torch.testing.assert_close(ours.logits, theirs.logits, atol=2e-4, rtol=1e-4)


def test_packed_sequences_do_not_see_each_other():
    positions = torch.tensor([[0, 1, 2, 0, 0, 1, 2, 3, 4]], device=TORCH_DEVICE)
    expect_same_results(pair("llama"), position_ids=positions, use_cache=False)


def test_an_encoder_matches_with_and_without_a_window():
    padding = LEFT_PADDED.flip(1)
    sizes = {"local_attention": 4, "num_key_value_heads": 4, "cls_token_id": 1, "sep_token_id": 2}
    expect_same_results(pair("modernbert", transformers.AutoModel, **sizes), padding.bool(), attention_mask=padding)


def test_cross_attention_keeps_the_queries_beside_padded_keys():
    sizes = {
        f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in (("layers", 1), ("ffn_dim", 32))
    }
    models = pair("bart", transformers.AutoModel, decoder_attention_heads=4, **sizes)
    expect_same_results(models, attention_mask=LEFT_PADDED.flip(1), decoder_input_ids=IDS)


def test_the_pallas_kernels_serve_too():
    register(for_torch(pallas_kernels))
    expect_same_results(pair("mixtral"), LEFT_PADDED.bool(), attention_mask=LEFT_PADDED)
    with pytest.raises(TypeError, match="for_torch"):
        register(pallas_kernels)


def test_a_compiled_model_matches():
    ours, theirs = pair("mixtral")
    expect_same_results((torch.compile(ours, backend="aot_eager"), theirs), use_cache=False)


def attention_under(mask, **options):
    q, k, v = torch.randn(3, 1, 2, 5, 16, generator=torch.Generator().manual_seed(0)).to(TORCH_DEVICE)
    wanted = torch.nn.functional.scaled_dot_product_attention(q, k, v, mask).transpose(1, 2)
    torch.testing.assert_close(attend(torch_kernels, None, q, k, v, mask, **options)[0], wanted)


def causal():
    return torch.ones(1, 1, 5, 5, dtype=torch.bool, device=TORCH_DEVICE).tril()


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_mask_that_was_overwritten_is_read_again(mode):
    with mode():
        attention_under(mask := causal())
        attention_under(mask.fill_(True))
        attention_under(mask.fill_(False))


def test_a_mask_is_followed_exactly_or_refused():
    generator, followed = torch.Generator().manual_seed(0), 0
    for _ in range(40):
        flipped = (torch.rand(5, 5, generator=generator) < 0.05).to(TORCH_DEVICE)
        try:
            attention_under(torch.where(causal() ^ flipped, 0.0, -torch.inf))
            followed += 1
        except NotImplementedError as error:
            assert "all causal or all bidirectional" in str(error)
    assert 5 < followed < 35


@pytest.mark.parametrize(
    ("mask", "options", "message"),
    [
        (causal() * 0.5, {}, "adds a bias"),
        (causal(), {"dropout": 0.1}, "dropout"),
        (causal(), {"position_bias": causal()}, "position_bias"),
    ],
)
def test_what_attention_lacks_is_named(mask, options, message):
    with pytest.raises(NotImplementedError, match=message):
        attention_under(mask, **options)


@pytest.mark.parametrize("activation", ["silu", "gelu_pytorch_tanh", "relu2"])
def test_an_activation_is_recognised(activation):
    expect_same_results(pair("mixtral", hidden_act=activation))


def test_an_unknown_activation_is_refused():
    with pytest.raises(NotImplementedError, match="activation of MixtralExperts"):
        pair("mixtral", hidden_act="mish")[0](IDS)

"""DeepSeek-V3, and so Kimi-K2: latent attention, and after the first layers, groups of experts beside a shared one."""

import dataclasses
import math
from collections.abc import Iterable, Sequence

from ...interop.contracts.attention import MAX_HEAD_SIZE, MIN_HEAD_SIZE
from ...interop.contracts.routing import MAX_TOP_K
from ...interop.rope_table import rope_kind
from ..checks import expect_float, expect_int
from ..config import Latents, Mixture, ModelConfig, Rope
from ..files.entries import MAX_FACTOR, Entries
from ..layers.decoder import Layer
from ..layers.mlp import ExpertNames, Experts, Mlp
from ..weights import Weight
from .common import count_layers, decoder_config, read_mixture
from .qwen3_moe import SPELLINGS

DEFAULTS = {
    "max_position_embeddings": 4096,
    "intermediate_size": 18432,
    "moe_intermediate_size": 2048,
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "rope_interleave": True,
    "first_k_dense_replace": 3,
    "n_shared_experts": 1,
    "n_group": 8,
    "topk_group": 4,
    "num_experts_per_tok": 8,
    "norm_topk_prob": True,
    "routed_scaling_factor": 2.5,
}


def configure(entries: Entries) -> ModelConfig:
    latents, bias = _read_latents(entries), entries.flag("attention_bias")
    # Whatever the file says of these two, it is not about the cache.
    cached = Entries(entries, head_dim=latents.rope_size, num_key_value_heads=1)
    config = decoder_config(cached, latents=latents, qkv_bias=bias, o_bias=bias, mixture=_read_mixture(entries))
    if config.rope.size != latents.rope_size:
        raise ValueError("partial_rotary_factor must be 1, since qk_rope_head_dim says how much is rotated")
    scale = (latents.plain_size + latents.rope_size) ** -0.5 * _yarn_gain(config.rope) ** 2
    return dataclasses.replace(config, head_size=latents.kv_size + latents.rope_size, attention_scale=scale)


def describe_layer(config: ModelConfig, index: int) -> Layer:
    return Layer.describe(config, index, describe_mlp(config, index, SPELLINGS))


def describe_mlp(config: ModelConfig, index: int, spellings: Sequence[ExpertNames]) -> Mlp | Experts:
    """Whichever of the two a layer has. It lies in the module of the first of `spellings`."""
    mixture, prefix = config.mixture, f"model.layers.{index}"
    module = f"{prefix}.{spellings[0].module}"
    if mixture is None or index in mixture.dense_layers:
        return Mlp.describe(config, module)
    experts, count = Experts.describe(config, prefix, spellings), (mixture.experts,)
    return experts._replace(
        router=Weight(experts.router.shape, experts.router.spellings),
        choice_bias=Weight(count, [{f"{module}.gate.e_score_correction_bias": count}], dtype="float32"),
        shared=Mlp.describe(config, f"{module}.shared_experts", mixture.shared_size) if mixture.shared_size else None,
    )


def _read_latents(entries: Entries) -> Latents:
    def size(key: str, most: int = MAX_HEAD_SIZE) -> int:
        if (value := entries.size(key)) % MIN_HEAD_SIZE or value > most:
            raise ValueError(f"{key} must be a multiple of {MIN_HEAD_SIZE} up to {most}, got {value}")
        return value

    return Latents(
        q_size=None if entries["q_lora_rank"] is None else entries.size("q_lora_rank"),
        kv_size=size("kv_lora_rank"),
        plain_size=size("qk_nope_head_dim", MAX_HEAD_SIZE - 64),
        rope_size=size("qk_rope_head_dim", 64),
        value_size=size("v_head_dim"),
        interleaved=entries.flag("rope_interleave"),
    )


def _read_mixture(entries: Entries) -> Mixture:
    for key, supported in (("scoring_func", "sigmoid"), ("topk_method", "noaux_tc"), ("moe_layer_freq", 1)):
        entries.choice(key, supported)
    entries.refuse("mlp_bias")
    mixture = read_mixture(
        entries,
        default_experts=256,
        size_key="moe_intermediate_size",
        renormalize=entries.flag("norm_topk_prob"),
        dense_layers=_dense_layers(entries),
    )
    groups, kept = entries.size("n_group", default=1), entries.size("topk_group", default=1)
    if mixture.experts % groups or (groups > 1 and mixture.experts < 2 * groups):
        raise ValueError(f"n_group ({groups}) must cut the {mixture.experts} experts into equal groups of two or more")
    if not mixture.top_k <= kept * mixture.experts // groups <= mixture.experts:
        raise ValueError(f"topk_group ({kept}) must be at most n_group, and keep {mixture.top_k} experts or more")
    return dataclasses.replace(
        mixture,
        scoring="sigmoid",
        groups=groups if kept < groups else None,
        kept_groups=kept if kept < groups else None,
        scale=entries.factor("routed_scaling_factor"),
        shared_size=mixture.size * expect_int("n_shared_experts", entries["n_shared_experts"] or 0, 0, MAX_TOP_K),
    )


def _dense_layers(entries: Entries) -> Iterable[int]:
    layers = count_layers(entries)
    if entries.get("mlp_layer_types") is None:
        return range(min(expect_int("first_k_dense_replace", entries["first_k_dense_replace"] or 0, 0), layers))
    kinds = entries.names("mlp_layer_types")
    if len(kinds) != layers or not {*kinds} <= {"dense", "sparse"}:
        raise ValueError(f"mlp_layer_types must be dense or sparse for each of {layers} layers, got {kinds}")
    return [layer for layer, kind in enumerate(kinds) if kind == "dense"]


def _yarn_gain(rope: Rope) -> float:
    """What queries and keys both gain in all their elements, beside what the RoPE table gives the rotated ones."""
    if rope_kind(rope.scaling) == "default":
        return 1.0
    weight = expect_float("mscale_all_dim", rope.scaling.get("mscale_all_dim", 0), 0, MAX_FACTOR)
    return 1 + 0.1 * weight * math.log(max(rope.scaling.get("factor", 1), 1))

"""A whole decoder layer of DeepSeek-V3 while it decodes, as one of eight devices holds it. Nothing is exchanged."""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear, rms_norm, silu

from gemel import pallas_kernels
from gemel.interop.contracts import Ops
from gemel.interop.contracts.checks import Array
from gemel.models.architectures import deepseek_v3
from gemel.models.config import ModelConfig
from gemel.models.files.entries import Entries
from gemel.models.layers.base import Context, Linear
from gemel.models.layers.batch import Batch
from gemel.models.layers.caches import LatentCache
from gemel.models.layers.decoder import Layer
from gemel.models.layers.latent import Expansion, LatentAttention
from gemel.models.layers.mlp import Experts, Mlp
from gemel.models.runners import jax_ops, torch_ops

from ..frameworks import Framework
from ..peer import Call
from ..row import Row, normal
from . import moe, norm, routing
from .matmul import experts_hit

PAGE_SIZE = 64
EIGHTH = {"hidden_size": 7168, "num_attention_heads": 16, "moe_intermediate_size": 256}


def configure(**entries: Any) -> ModelConfig:
    one_layer = {"model_type": "deepseek_v3", "vocab_size": 1, "num_hidden_layers": 1}
    return deepseek_v3.configure(Entries(deepseek_v3.DEFAULTS | one_layer | entries))


def gemel_layer(backend: Ops, config: ModelConfig, **a: Array) -> tuple[Array, ...]:
    """The layer that `LLM` runs, on the same operations."""
    ops = (jax_ops if backend is pallas_kernels else torch_ops).model_ops(on_gpu=True)
    down, q, o, *shared = (Linear(a[name], None) for name in ("down", "q", "o", "shared_w1", "shared_w2"))
    attention = LatentAttention(down, a["q_norm"], a["kv_norm"], q, Expansion(a["keys"], a["values"]), o, None)
    experts = Experts(a["router"], a["w1"], a["w2"], None, None, None, a["choice_bias"], Mlp(*shared))
    context = Context(ops, config, Batch(*map(a.get, Batch._fields)), a["table"], is_padding=None)
    layer = Layer(None, attention, a["norm"], experts)
    x, residual, cache = layer(context, a["x"], a["residual"], LatentCache(a["cache"]), a["norm"])
    return x, residual, cache.rows


def plain_layer(_: Framework, config: ModelConfig, **arrays: Tensor) -> tuple[Tensor, ...]:
    """In float32, and in torch only: it judges, and is not raced."""
    sizes, mixture, tokens = config.latents, config.mixture, len(arrays["x"])
    assert sizes and sizes.q_size and mixture and mixture.groups and mixture.kept_groups
    a = {name: t.float() if t.is_floating_point() and name not in ("w1", "w2") else t for name, t in arrays.items()}
    cos, sin = a["table"][a["positions"], None].chunk(2, 2)

    def normed(x: Tensor, weight: str) -> Tensor:
        return rms_norm(x, x.shape[1:], a[weight], config.eps)

    def rotated(x: Tensor) -> Tensor:
        even, odd = x[..., ::2], x[..., 1::2]
        return torch.stack([even * cos - odd * sin, odd * cos + even * sin], 3).flatten(2)

    def mlp(x: Tensor, w1: Tensor, w2: Tensor) -> Tensor:
        gate, up = linear(x, w1.float()).chunk(2, -1)
        return linear(silu(gate) * up, w2.float())

    q, latent, k_rope = linear(a["x"], a["down"]).split([sizes.q_size, sizes.kv_size, sizes.rope_size], 1)
    q = linear(normed(q, "q_norm"), a["q"]).view(tokens, config.q_heads, -1)
    a["cache"].flatten(0, 1)[a["slots"]] = torch.hstack([normed(latent, "kv_norm"), rotated(k_rope[:, None])[:, 0]])
    absorbed = torch.einsum("thp,hpl->thl", q[..., : sizes.plain_size], a["keys"])
    q, rows = torch.cat([absorbed, rotated(q[..., sizes.plain_size :])], 2), a["cache"][a["block_table"]].flatten(1, 2)
    attended = (q @ rows.mT * config.attention_scale).softmax(2) @ rows[..., : sizes.kv_size]
    residual = a["residual"] + linear(torch.einsum("thl,hvl->thv", attended, a["values"]).flatten(1), a["o"])

    x = normed(residual, "norm")
    scores = linear(x, a["router"]).sigmoid()
    grouped = (scores + a["choice_bias"]).view(tokens, mixture.groups, -1)
    dropped = grouped.topk(2).values.sum(2).argsort(1)[:, : -mixture.kept_groups]
    grouped[torch.arange(tokens)[:, None], dropped] = -torch.inf
    residual += mlp(x, a["shared_w1"], a["shared_w2"])
    for token, ids in enumerate(grouped.flatten(1).topk(mixture.top_k).indices.tolist()):
        for expert, weight in zip(ids, mixture.scale * scores[token, ids] / scores[token, ids].sum(), strict=True):
            residual[token] += weight * mlp(x[token], a["w1"][expert], a["w2"][expert])
    return normed(residual, "norm"), residual, a["cache"]


def vllm_layer(config: ModelConfig, **a: Tensor) -> Call:
    """vLLM's kernels and cuBLAS. One of Kimi-K3's does the rotation, the join and the cache write at once."""
    sizes, mixture, kernels, tokens = config.latents, config.mixture, torch.ops._C, len(a["x"])
    assert sizes and sizes.q_size and mixture
    new, heads, cache = functools.partial(a["x"].new_empty, tokens), config.q_heads, a["cache"]
    down, queries, x, inner = (
        new(len(a["down"])),
        new(heads, cache.shape[2]),
        new(config.hidden_size),
        new(mixture.size),
    )
    q_latent, latent, values = new(sizes.q_size), new(sizes.kv_size), new(heads, sizes.value_size)
    q_down, kv_down, k_rope = down.split([sizes.q_size, sizes.kv_size, sizes.rope_size], 1)
    where = a["slots"].long(), PAGE_SIZE, a["positions"].long(), a["table"]
    paged = queries[:, None], cache[:, :, None], sizes.kv_size, a["kv_lengths"], a["block_table"]
    attend = functools.partial(torch.ops._flashmla_C.dense_decode_fwd, *paged, config.attention_scale, False)
    _, _, *schedule = attend(None, None, None)
    choice = (mixture.top_k, "sigmoid", True, a["choice_bias"], mixture.groups, mixture.kept_groups, mixture.scale)

    def call() -> tuple[Tensor, ...]:
        torch.mm(a["x"], a["down"].T, out=down)
        kernels.rms_norm(q_latent, q_down, a["q_norm"], config.eps)
        kernels.rms_norm(latent, kv_down, a["kv_norm"], config.eps)
        q, q_rope = linear(q_latent, a["q"]).view(tokens, heads, -1).split([sizes.plain_size, sizes.rope_size], 2)
        absorbed = torch.bmm(q.transpose(0, 1), a["keys"]).transpose(0, 1)
        insert = kernels.fused_kimi_k3_mla_decode_q_concat_kv_cache_insert
        insert(absorbed, q_rope, latent, k_rope, queries, cache, *where)
        torch.bmm(attend(*schedule, None)[0][:, 0].transpose(0, 1), a["values"].mT, out=values.transpose(0, 1))
        torch.mm(values.flatten(1), a["o"].T, out=x)
        norm.vllm_add_rms_norm(x, a["residual"], a["norm"])()
        weights, ids = routing.vllm_route(torch.mm(x, a["router"].T, out_dtype=torch.float32), *choice)()
        routed = moe.vllm_layer(x, a["w1"], a["w2"], weights, ids)()
        kernels.silu_and_mul(inner, linear(x, a["shared_w1"]))
        return *norm.vllm_add_rms_norm(routed.addmm_(inner, a["shared_w2"].T), a["residual"], a["norm"])(), cache

    return call


def layer(model: str, config: ModelConfig, tokens: int, context: int) -> Row:
    sizes, mixture, hidden, heads = config.latents, config.mixture, config.hidden_size, config.q_heads
    assert sizes and sizes.q_size and mixture and mixture.groups and mixture.kept_groups
    experts, inner, groups, kept_groups = mixture.experts, mixture.size, mixture.groups, mixture.kept_groups
    dense = {
        "down": (sizes.q_size + config.head_size, hidden),
        "q": (heads * (sizes.plain_size + sizes.rope_size), sizes.q_size),
        "keys": (heads, sizes.plain_size, sizes.kv_size),
        "values": (heads, sizes.value_size, sizes.kv_size),
        "o": (hidden, heads * sizes.value_size),
        "router": (experts, hidden),
        "shared_w1": (2 * inner, hidden),
        "shared_w2": (hidden, inner),
    }
    widths = {"q_norm": sizes.q_size, "kv_norm": sizes.kv_size, "norm": hidden}

    def build() -> dict[str, Tensor]:
        shapes = dense | {"w1": (experts, 2 * inner, hidden), "w2": (experts, hidden, inner)}
        arrays = {name: normal(*shape).mul_(shape[-1] ** -0.5) for name, shape in shapes.items()}
        # Attention averages its values. This brings it back to a size at which a fault in it would show.
        arrays["o"] *= context**0.5 / 4
        # Each token leans towards some experts, or near ties would send it to others in two correct runs.
        in_groups = torch.rand(tokens, kept_groups, experts // groups).topk(mixture.top_k // kept_groups).indices
        ids = torch.rand(tokens, groups).topk(kept_groups).indices[:, :, None] * (experts // groups) + in_groups
        table, angles = (
            torch.randperm(tokens * context // PAGE_SIZE).int(),
            6 * torch.rand(context, sizes.rope_size // 2),
        )
        return arrays | {
            **{name: 1 + normal(width) / 8 for name, width in widths.items()},
            "x": normal(tokens, hidden),
            "residual": normal(tokens, hidden) + 10 * arrays["router"][ids.flatten(1)].sum(1),
            "choice_bias": torch.randn(experts) / 4000,
            "cache": normal(len(table), PAGE_SIZE, config.head_size),
            "table": torch.hstack([angles.cos(), angles.sin()]),
            "block_table": table.view(tokens, -1),
            "slots": (table.view(tokens, -1)[:, -1] + 1) * PAGE_SIZE - 1,
            "positions": torch.full((tokens,), context - 1).int(),
            "kv_lengths": torch.full((tokens,), context).int(),
            "query_starts": torch.arange(tokens + 1).int(),
        }

    shared, each = sum(torch.Size(shape).numel() for shape in dense.values()), 3 * inner * hidden
    attention = context * heads * (config.head_size + sizes.kv_size)
    return Row(
        "model",
        "decoder layer",
        f"{model}, {tokens} x {context}",
        build,
        2 * (shared + each * experts_hit(tokens, mixture.top_k, experts) + tokens * context * config.head_size),
        plain_layer,
        vllm_layer,
        2 * tokens * (shared + each * mixture.top_k + attention),
        {"config": config},
        max_calls=4,
        composed=gemel_layer,
        updates=(None, "residual", "cache"),
        without=("xla", "torch.compile"),
    )


ROWS = [layer("an eighth of DeepSeek-V3", configure(**EIGHTH), tokens, 1024) for tokens in (1, 64)]

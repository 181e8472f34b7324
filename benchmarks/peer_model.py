"""The decode step's peer: a Qwen3 or Qwen3-MoE made of vLLM's kernels and cuBLAS, on Gemel's weights and cache."""

import torch
from torch import Tensor

from gemel.interop.formats import parse
from gemel.models.config import Mixture
from gemel.models.decoder import Params
from gemel.models.layer_cache import Cache
from gemel.models.layers import Experts, Mlp
from gemel.models.quantized import Quantized

from .families import attention, moe, norm, rope
from .peer import Call
from .row import PAGE_SIZE


def decoded(weight: Tensor | Quantized) -> Tensor:
    """A matrix in bfloat16. One that was quantized while loading is decoded by none of Gemel's kernels."""
    if not isinstance(weight, Quantized):
        return weight
    codes = weight.codes
    if parse(weight.formats.weight).element.bits == 4:
        codes = torch.stack([codes & 15, codes >> 4], dim=2)
    groups = codes.float().view(*weight.scales.shape, -1)
    if weight.zeros is not None:
        groups -= weight.zeros[..., None]
    return groups.mul_(weight.scales[..., None]).flatten(1).bfloat16()


class PeerStep:
    """One step over `token_ids` `[sequences, queries]`, the last of `length` tokens, in pages drawn at random.

    A call returns the logits of every query. Earlier keys and values are whatever those pages hold. Quantized weights
    are decoded at every call, which serves to check a result but not to time one.
    """

    def __init__(self, params: Params, caches: list[Cache], token_ids: Tensor, length: int) -> None:
        (sequences, queries), config = token_ids.shape, params.config
        with token_ids.device:
            pages = torch.randperm(len(caches[0].keys))[: sequences * -(-length // PAGE_SIZE)].int().view(sequences, -1)
            positions = torch.arange(length - queries, length)
            slots = (pages[:, positions // PAGE_SIZE] * PAGE_SIZE + positions % PAGE_SIZE).flatten()
            ragged = pages, queries * torch.arange(sequences + 1).int(), torch.full((sequences,), length).int()
        rotation = positions.repeat(sequences), slots, params.rope_table.bfloat16()

        self._params, self._token_ids = params, token_ids.flatten()
        self._x, self._residual, self._qkv = (
            params.embedding.new_empty(token_ids.numel(), width)
            for width in (
                config.hidden_size,
                config.hidden_size,
                (config.q_heads + 2 * config.kv_heads) * config.head_size,
            )
        )
        self._routes: list[Tensor] = []
        heads = self._qkv.view(len(self._x), -1, config.head_size)
        self._first_norm = norm.vllm_rms_norm(self._residual, params.layers[0].input_norm)
        self._layers = [
            (
                layer,
                rope.vllm_rope_and_cache(heads, *cache[:2], *rotation, layer.attention.q_norm, layer.attention.k_norm),
                attention.vllm_paged_attention(heads[:, : config.q_heads], *cache[:2], *ragged),
                self._experts(layer.mlp, config.mixture) if isinstance(layer.mlp, Experts) else self._mlp(layer.mlp),
            )
            for layer, cache in zip(params.layers, caches, strict=True)
        ]

    def __call__(self) -> Tensor:
        params, x, residual = self._params, self._x, self._residual
        next_norms = [layer.input_norm for layer in params.layers[1:]] + [params.final_norm]
        torch.index_select(params.embedding, 0, self._token_ids, out=residual)
        normed = self._first_norm()
        for (layer, rotate, attend, mlp), next_norm in zip(self._layers, next_norms, strict=True):
            torch.mm(normed, decoded(layer.attention.qkv.weight).T, out=self._qkv)
            rotate()
            torch.mm(attend().flatten(1), decoded(layer.attention.o.weight).T, out=x)
            norm.vllm_add_rms_norm(x, residual, layer.mlp_norm)()
            normed, _ = norm.vllm_add_rms_norm(mlp(), residual, next_norm)()
        return normed @ params.head.T

    def experts_hit(self) -> float:
        """How many distinct experts a layer used in the last call, on average."""
        return sum(len(ids.unique()) for ids in self._routes) / len(self._routes)

    def _mlp(self, mlp: Mlp) -> Call:
        x = self._x
        gate_up, activated = (x.new_empty(len(x), parts * self._params.config.mlp_size) for parts in (2, 1))

        def call() -> Tensor:
            torch.mm(x, decoded(mlp.gate_up.weight).T, out=gate_up)
            torch.ops._C.silu_and_mul(activated, gate_up)
            return torch.mm(activated, decoded(mlp.down.weight).T, out=x)

        return call

    def _experts(self, experts: Experts, mixture: Mixture) -> Call:
        x = self._x
        weights, ids, sources = (
            x.new_zeros(len(x), mixture.top_k, dtype=dtype) for dtype in (torch.float32, torch.int32, torch.int32)
        )
        self._routes.append(ids)
        layer = moe.vllm_layer(x, experts.gate_up, experts.down, weights, ids)

        def call() -> Tensor:
            torch.ops._moe_C.topk_softmax(weights, ids, sources, x @ experts.router.T, mixture.renormalize, None, None)
            return layer()

        return call

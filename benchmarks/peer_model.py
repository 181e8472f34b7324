"""The decode step's peer: a model of the Qwen3 family made of vLLM's kernels and cuBLAS, on Gemel's weights."""

from collections.abc import Callable

import torch
from torch import Tensor

from gemel.interop.formats import parse
from gemel.models.config import Mixture
from gemel.models.layers.attention import Attention
from gemel.models.layers.caches import AnyCache, Cache, States
from gemel.models.layers.decoder import Params
from gemel.models.layers.mlp import Experts, Mlp
from gemel.models.layers.quantized import Quantized
from gemel.models.layers.recurrent import DeltaRule

from . import peer
from .families import attention, moe, norm, rope
from .peer import Call
from .row import PAGE_SIZE

# From a layer's normed input to what it projects back to the residual stream.
type Mixer = Callable[[Tensor], Tensor]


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

    A call returns the logits of every query. Earlier keys and values are whatever those pages hold, and recurrent
    states start from zeros. Quantized weights are decoded at every call, which serves to check a result but not to
    time one.
    """

    def __init__(self, params: Params, caches: list[AnyCache], token_ids: Tensor, length: int) -> None:
        self._sequences, queries = token_ids.shape
        pool = next(len(cache.keys) for cache in caches if isinstance(cache, Cache))
        with token_ids.device:
            pages = torch.randperm(pool)[: self._sequences * -(-length // PAGE_SIZE)].int().view(self._sequences, -1)
            positions, starts = torch.arange(length - queries, length), torch.arange(self._sequences + 1).int()
            slots = (pages[:, positions // PAGE_SIZE] * PAGE_SIZE + positions % PAGE_SIZE).flatten()
            self._ragged = pages, queries * starts, torch.full((self._sequences,), length).int()
        self._rotation = positions.repeat(self._sequences), slots, params.rope_table.bfloat16()

        self._params, self._token_ids = params, token_ids.flatten()
        self._x, self._residual = params.embedding.new_empty(2, token_ids.numel(), params.config.hidden_size)
        self._routes: list[Tensor] = []
        self._first_norm = norm.vllm_rms_norm(self._residual, params.layers[0].input_norm.bfloat16())
        next_norms = [layer.input_norm for layer in params.layers[1:]] + [params.final_norm]
        self._layers = [
            (
                (self._delta_rule if isinstance(cache, States) else self._attention)(layer.attention, cache),
                layer.attention.o.weight,
                layer.mlp_norm.bfloat16(),
                self._experts(layer.mlp, params.config.mixture)
                if isinstance(layer.mlp, Experts)
                else self._mlp(layer.mlp, self._x),
                next_norm.bfloat16(),
            )
            for layer, cache, next_norm in zip(params.layers, caches, next_norms, strict=True)
        ]

    def __call__(self) -> Tensor:
        params, x, residual = self._params, self._x, self._residual
        torch.index_select(params.embedding, 0, self._token_ids, out=residual)
        normed = self._first_norm()
        for mix, projection, mlp_norm, mlp, next_norm in self._layers:
            torch.mm(mix(normed).flatten(1), decoded(projection).T, out=x)
            norm.vllm_add_rms_norm(x, residual, mlp_norm)()
            normed, _ = norm.vllm_add_rms_norm(mlp(), residual, next_norm)()
        return normed @ params.head.T

    def experts_hit(self) -> float:
        """How many distinct experts a layer used in the last call, on average."""
        return sum(len(ids.unique()) for ids in self._routes) / len(self._routes)

    def _attention(self, layer: Attention, cache: Cache) -> Mixer:
        config = self._params.config
        heads = self._x.new_empty(len(self._x), config.q_heads + 2 * config.kv_heads, config.head_size)
        norms, qkv = (layer.q_norm.bfloat16(), layer.k_norm.bfloat16()), heads.flatten(1)
        rotate = rope.vllm_rope_and_cache(heads, *cache[:2], *self._rotation, *norms)
        attend = attention.vllm_paged_attention(heads[:, : config.q_heads], *cache[:2], *self._ragged)

        def call(x: Tensor) -> Tensor:
            weight, width = decoded(layer.qkv.weight), qkv.shape[1]
            torch.mm(x, weight[-width:].T, out=qkv)
            rotate()
            return attend().flatten(1).mul_((x @ weight[:-width].T).sigmoid_()) if config.gates_attention else attend()

        return call

    def _delta_rule(self, layer: DeltaRule, cache: States) -> Mixer:
        """vLLM's decode kernels, once for each query. They keep slot 0 for padding, so the states are their own."""
        count, (_, heads, value_size, key_size), eps = self._sequences, cache.state.shape, self._params.config.eps
        state, history = (array.new_zeros(count + 1, *array.shape[1:]) for array in cache)
        starts, taps = torch.arange(count + 1, dtype=torch.int32, device=state.device), layer.conv.weight.T.contiguous()
        slots, out = starts[1:].clone(), self._x.new_empty(len(self._x) // count, count, heads, value_size)
        fixed = layer.a_log, layer.gate_bias, slots[:, None], starts, torch.ones_like(slots), state
        convolve = peer.module("model_executor.layers.mamba.ops.causal_conv1d").causal_conv1d_update
        advance = torch.ops._C.fused_gdn_decode_post_conv_mtp

        def call(x: Tensor) -> Tensor:
            large, small = ((x @ weight.T).unflatten(0, (count, -1)) for weight, _ in layer.inputs)
            for query, result in enumerate(out):
                qkv, norm_gate = large[:, query].tensor_split([len(taps)], 1)
                beta, gate = small[:, query].chunk(2, 1)
                qkv = convolve(qkv, history.mT, taps, None, "silu", conv_state_indices=slots)
                advance(qkv, gate, beta, *fixed, norm_gate.view_as(result), layer.norm, result, key_size**-0.5, eps)
            return out.transpose(0, 1).flatten(0, 1)

        return call

    def _mlp(self, mlp: Mlp, out: Tensor) -> Call:
        x, size = self._x, len(decoded(mlp.gate_up.weight)) // 2
        gate_up, activated = (x.new_empty(len(x), parts * size) for parts in (2, 1))

        def call() -> Tensor:
            torch.mm(x, decoded(mlp.gate_up.weight).T, out=gate_up)
            torch.ops._C.silu_and_mul(activated, gate_up)
            return torch.mm(activated, decoded(mlp.down.weight).T, out=out)

        return call

    def _experts(self, experts: Experts, mixture: Mixture) -> Call:
        x = self._x
        weights, ids, sources = (
            x.new_zeros(len(x), mixture.top_k, dtype=dtype) for dtype in (torch.float32, torch.int32, torch.int32)
        )
        self._routes.append(ids)
        layer = moe.vllm_layer(x, experts.gate_up, experts.down, weights, ids)
        shared = experts.shared and self._mlp(experts.shared, torch.empty_like(x))

        def call() -> Tensor:
            torch.ops._moe_C.topk_softmax(weights, ids, sources, x @ experts.router.T, mixture.renormalize, None, None)
            return layer().addcmul_(shared(), (x @ experts.shared_gate.T).sigmoid_()) if shared else layer()

        return call

"""vLLM's op names and schemas, mapped onto any backend that takes torch tensors. There is no arithmetic here."""

from . import (
    activation,
    aliases,
    attention,
    cache,
    collectives,
    convolution,
    copies,
    deepseek_v4,
    delta_chunks,
    delta_steps,
    dual_norm,
    fused_quantization,
    gated_norm,
    hadamard,
    index_keys,
    indexer,
    kimi_k3,
    latent_cache,
    latent_gather,
    mamba,
    matmul,
    merging,
    minimax_m3,
    mla,
    norm,
    quantization,
    quantized_products,
    repacking,
    residency,
    residuals,
    rope,
    routing,
    sorting,
    tokens,
)
from .registration import Registration

_FAMILIES = (
    norm,
    rope,
    activation,
    cache,
    copies,
    attention,
    merging,
    mla,
    dual_norm,
    latent_cache,
    latent_gather,
    deepseek_v4,
    kimi_k3,
    minimax_m3,
    index_keys,
    indexer,
    residency,
    residuals,
    convolution,
    delta_steps,
    gated_norm,
    delta_chunks,
    mamba,
    routing,
    sorting,
    matmul,
    quantization,
    fused_quantization,
    hadamard,
    repacking,
    quantized_products,
    tokens,
    collectives,
)
# Each Gemel op, with the vLLM names that run on it.
REPLACES: dict[str, tuple[str, ...]] = {
    op: tuple(name for other in _FAMILIES for name in other.REPLACES.get(op, ()))
    for family in _FAMILIES
    for op in family.REPLACES
}


class VllmOps(
    collectives.CollectiveOps,
    norm.NormOps,
    rope.RopeOps,
    activation.ActivationOps,
    cache.CacheOps,
    copies.CopyOps,
    attention.AttentionOps,
    merging.MergingOps,
    mla.MlaOps,
    dual_norm.DualNormOps,
    latent_cache.LatentCacheOps,
    latent_gather.LatentGatherOps,
    deepseek_v4.DeepseekV4Ops,
    kimi_k3.KimiK3Ops,
    minimax_m3.MinimaxM3Ops,
    index_keys.IndexKeysOps,
    indexer.IndexerOps,
    residency.ResidencyOps,
    residuals.ResidualOps,
    convolution.ConvolutionOps,
    delta_steps.DeltaStepOps,
    gated_norm.GatedNormOps,
    delta_chunks.DeltaChunkOps,
    mamba.MambaOps,
    routing.RoutingOps,
    sorting.SortingOps,
    matmul.MatmulOps,
    quantization.QuantizationOps,
    fused_quantization.FusedQuantizationOps,
    hadamard.HadamardOps,
    repacking.RepackingOps,
    quantized_products.QuantizedProductsOps,
    tokens.TokenOps,
    aliases.AliasOps,
):
    """vLLM 0.35's ops, with its names, argument order, defaults and in-place writes.

    The collectives run over `group`, or without it over all the processes.

    Example:
        >>> ops = VllmOps(torch_kernels)  # or VllmOps(for_torch(pallas_kernels))
        >>> ops.rms_norm(out, x, weight, 1e-6)
    """

    def register(self) -> Registration:
        """Define vLLM's compiled ops under `torch.ops._C` and its other namespaces, to run on this backend.

        Raises:
            RuntimeError: if any of them is defined already, by vLLM or by an earlier call. Nothing is then added.
        """
        return Registration(self)


__all__ = ["Registration", "VllmOps"]

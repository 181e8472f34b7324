"""vLLM's op names and schemas, mapped onto any backend that takes torch tensors. There is no arithmetic here."""

from . import (
    activation,
    attention,
    cache,
    fused_quantization,
    hadamard,
    index_keys,
    indexer,
    matmul,
    merging,
    mla,
    norm,
    quantization,
    quantized_products,
    repacking,
    rope,
    routing,
    sorting,
)

# Each Gemel op, with the vLLM names that run on it.
REPLACES: dict[str, tuple[str, ...]] = {
    op: names
    for family in (
        norm,
        rope,
        activation,
        cache,
        attention,
        merging,
        mla,
        index_keys,
        indexer,
        routing,
        sorting,
        matmul,
        quantization,
        fused_quantization,
        hadamard,
        repacking,
        quantized_products,
    )
    for op, names in family.REPLACES.items()
}


class VllmOps(
    norm.NormOps,
    rope.RopeOps,
    activation.ActivationOps,
    cache.CacheOps,
    attention.AttentionOps,
    merging.MergingOps,
    mla.MlaOps,
    index_keys.IndexKeysOps,
    indexer.IndexerOps,
    routing.RoutingOps,
    sorting.SortingOps,
    matmul.MatmulOps,
    quantization.QuantizationOps,
    fused_quantization.FusedQuantizationOps,
    hadamard.HadamardOps,
    repacking.RepackingOps,
    quantized_products.QuantizedProductsOps,
):
    """vLLM 0.35's ops, with its names, argument order, defaults and in-place writes.

    Example:
        >>> ops = VllmOps(torch_kernels)  # or VllmOps(for_torch(pallas_kernels))
        >>> ops.rms_norm(out, x, weight, 1e-6)
    """


__all__ = ["REPLACES", "VllmOps"]

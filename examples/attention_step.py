"""One attention step over a paged cache, written once and run on both backends."""

import jax
import numpy as np
import torch

from gemel import pallas_kernels, torch_kernels
from gemel.interop import rope_table, to_jax, to_torch

Q_HEADS, KV_HEADS, HEAD_SIZE, PAGE_SIZE = 8, 2, 64, 16


def step(ops, caches, qkv, positions, slots, table, block_table, query_starts, kv_lengths):
    """Rotate the new tokens, add them to the cache, and attend. Only the returned caches may be used afterwards."""
    q, *caches = ops.rope_and_cache(qkv, *caches, positions, slots, table)
    return ops.paged_attention(q, *caches, block_table, query_starts, kv_lengths), caches


with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
    caches = [torch.zeros(4, PAGE_SIZE, KV_HEADS, HEAD_SIZE, dtype=torch.float16) for _ in range(2)]
    # Two prompts, of 5 and 3 tokens, in pages 2 and 0.
    batch = {
        "qkv": torch.randn(8, Q_HEADS + 2 * KV_HEADS, HEAD_SIZE, dtype=torch.float16),
        "positions": torch.tensor([0, 1, 2, 3, 4, 0, 1, 2]).int(),
        "slots": torch.tensor([32, 33, 34, 35, 36, 0, 1, 2]).int(),
        "table": torch.tensor(rope_table(HEAD_SIZE, PAGE_SIZE)),
        "block_table": torch.tensor([[2], [0]]).int(),
        "query_starts": torch.tensor([0, 5, 8]).int(),
        "kv_lengths": torch.tensor([5, 3]).int(),
    }

# JAX updates the caches in place because they are donated, so it gets its own.
jitted = jax.jit(step, static_argnames="ops", donate_argnames="caches")
arrays = {name: to_jax(tensor) for name, tensor in batch.items()}
from_pallas, _ = jitted(pallas_kernels, [to_jax(cache, copy=True) for cache in caches], **arrays)
from_triton, _ = step(torch_kernels, caches, **batch)

np.testing.assert_allclose(to_torch(from_pallas).cpu(), from_triton.cpu(), atol=4e-3)
print("The backends agree on", tuple(from_triton.shape))

"""A Flax block with paged attention and routed experts, under `jit`. Its cache is updated in place."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from gemel import pallas_kernels as ops
from gemel.interop import rope_table

WIDTH, Q_HEADS, KV_HEADS, HEAD_SIZE, EXPERTS, INNER, PAGE_SIZE = 128, 4, 2, 32, 8, 64, 16


class Block(nnx.Module):
    def __init__(self, rngs):
        self.qkv = nnx.LinearGeneral(WIDTH, (Q_HEADS + 2 * KV_HEADS, HEAD_SIZE), precision="highest", rngs=rngs)
        self.router = nnx.Linear(WIDTH, EXPERTS, precision="highest", rngs=rngs)
        self.w1 = nnx.Param(rngs.normal((EXPERTS, 2 * INNER, WIDTH)) * WIDTH**-0.5)
        self.w2 = nnx.Param(rngs.normal((EXPERTS, WIDTH, INNER)) * INNER**-0.5)
        self.table = nnx.Variable(jnp.asarray(rope_table(HEAD_SIZE, PAGE_SIZE)))

    def __call__(self, x, caches, positions):
        """The next tokens of one sequence, which has page 0."""
        q, *caches = ops.rope_and_cache(self.qkv(ops.rms_norm(x)), *caches, positions, positions, self.table[...])
        pages, starts = jnp.zeros((1, 1), jnp.int32), jnp.array([0, len(x)])
        attended = ops.paged_attention(q, *caches, pages, starts, positions[-1:] + 1)
        normed, x = ops.add_rms_norm(attended.reshape(x.shape), x)
        weights, ids = ops.route(self.router(normed), top_k=2, renormalize=True)
        return x + ops.fused_experts(normed, self.w1[...], self.w2[...], weights, ids), caches


def empty_caches():
    return [jnp.zeros((1, PAGE_SIZE, KV_HEADS, HEAD_SIZE)) for _ in range(2)]


block, x = Block(nnx.Rngs(0)), jax.random.normal(jax.random.key(1), (6, WIDTH))
step = jax.jit(Block.__call__, donate_argnames="caches")

at_once, _ = step(block, x, empty_caches(), jnp.arange(6))
_, caches = step(block, x[:5], empty_caches(), jnp.arange(5))
decoded, caches = step(block, x[5:], caches, jnp.array([5]))

np.testing.assert_allclose(decoded, at_once[5:], atol=1e-4)
print("Decoding the sixth token from the cache gives what reading all six does.")

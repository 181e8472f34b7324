"""The collectives, in NumPy. With no group, each takes a list of the ranks' arrays and returns a list of results."""

from collections.abc import Sequence

import numpy as np

from ..contracts import collectives as contract
from .norm import rms_norm
from .precision import Array, rounded

__all__ = ["all_gather", "all_reduce", "reduce_scatter", "sharded_qk_norm"]


def all_reduce(x: Sequence[Array]) -> list[Array]:
    """See `contracts.collectives.all_reduce`. The sum is in float32, since its bits are promised."""
    contract.all_reduce(x[0], group=len(x))
    total = x[0].astype(np.float32)
    with np.errstate(invalid="ignore", over="ignore"):
        for term in x[1:]:
            total += term.astype(np.float32)
    return [rounded(total, x[0].dtype) for _ in x]


def all_gather(x: Sequence[Array]) -> list[Array]:
    """See `contracts.collectives.all_gather`."""
    contract.all_gather(x[0], group=len(x))
    return [np.concatenate(x) for _ in x]


def reduce_scatter(x: Sequence[Array]) -> list[Array]:
    """See `contracts.collectives.reduce_scatter`."""
    contract.reduce_scatter(x[0], group=len(x))
    return np.split(all_reduce(x)[0], len(x))


def sharded_qk_norm(
    qkv: Sequence[Array], q_weight: Sequence[Array], k_weight: Sequence[Array], *, eps: float = 1e-6
) -> list[tuple[Array, Array]]:
    """See `contracts.collectives.sharded_qk_norm`."""
    contract.sharded_qk_norm(qkv[0], q_weight[0], k_weight[0], group=len(qkv), eps=eps)

    def normed(start: int, weight: Sequence[Array]) -> list[Array]:
        whole = np.hstack([shard[:, start : start + len(weight[0])] for shard in qkv])
        return np.hsplit(rms_norm(whole, np.concatenate(weight), eps=eps), len(qkv))

    return list(zip(normed(0, q_weight), normed(len(q_weight[0]), k_weight), strict=True))

"""Sampling, for which vLLM has no compiled kernel."""

import torch
from torch import Tensor

from gemel.interop.contracts.checks import Array
from gemel.interop.contracts.sampling import GOLDEN, MIX_MULTIPLIERS

from ..frameworks import Framework
from ..row import Row, normal

TOP_K = 50


def plain_greedy(f: Framework, logits: Array, **_: Array) -> list[Array]:
    return _with_logprobs(f, logits, f.xp.argmax(logits, axis=1))


def plain_filtered(
    f: Framework, logits: Array, temperature: Array, top_k: Array, top_p: Array, seeds: Array, steps: Array
) -> list[Array]:
    """Sort, and draw among the first `TOP_K`, which every row asks for."""
    xp, wide = f.xp, f.cast(logits, f.xp.float32)
    order = xp.argsort(-wide, axis=1, stable=True)[:, :TOP_K]
    ranked = f.take(wide, order)
    scaled = (ranked - ranked[:, :1]) / temperature[:, None]
    weights, rank = xp.exp(scaled), f.arange(TOP_K, logits)
    # Inductor 2.11 crashes on a cumsum fused with a sum.
    ahead = (weights[:, None] * (rank < rank[:, None])).sum(axis=2)
    kept = ahead < top_p[:, None] * weights.sum(axis=1, keepdims=True)

    inner = _mix(seeds + _int32(GOLDEN))[:, None]
    outer = _mix(inner ^ _mix(steps + _int32(GOLDEN))[:, None])
    bits = _mix(_mix(f.cast(order, xp.int32) ^ inner) + outer)
    noise = -xp.log(-xp.log1p(-(_shifted(bits, 1) + 0.5) * 2.0**-31))
    winner = xp.argmax(xp.where(kept, scaled + noise, -xp.inf), axis=1)
    return _with_logprobs(f, logits, f.take(order, winner[:, None])[:, 0])


def _with_logprobs(f: Framework, logits: Array, tokens: Array) -> list[Array]:
    wide = f.cast(logits, f.xp.float32)
    shifted = wide - f.xp.amax(wide, axis=1, keepdims=True)
    logprobs = f.take(shifted, tokens[:, None])[:, 0] - f.xp.log(f.xp.exp(shifted).sum(axis=1))
    return [f.cast(tokens, f.xp.int32), logprobs]


def _mix(bits: Array) -> Array:
    for shift, multiplier in zip((16, 13), MIX_MULTIPLIERS, strict=True):
        bits = (bits ^ _shifted(bits, shift)) * _int32(multiplier)
    return bits ^ _shifted(bits, 16)


def _shifted(bits: Array, shift: int) -> Array:
    return (bits >> shift) & ((1 << (32 - shift)) - 1)


def _int32(word: int) -> int:
    return word - 2**32


def sampling(model: str, rows: int, vocabulary: int, *, greedy: bool) -> Row:
    def build() -> dict[str, Tensor]:
        return {
            "logits": 3 * normal(rows, vocabulary),
            "temperature": torch.full((rows,), 0.0 if greedy else 0.8),
            "top_k": torch.full((rows,), TOP_K).int(),
            "top_p": torch.full((rows,), 0.9),
            "seeds": torch.randint(2**31, (rows,)).int(),
            "steps": torch.arange(rows).int(),
        }

    label, plain = ("greedy sampling", plain_greedy) if greedy else ("top-k and top-p sampling", plain_filtered)
    shape = f"{model}, {rows} x {vocabulary}"
    # These calls are long for their bytes, so a few fill a replay.
    return Row("sampling", "sample", shape, build, 2 * rows * vocabulary, plain, label=label, max_calls=6)


ROWS = [sampling("Qwen3-8B", rows, 151936, greedy=greedy) for greedy in (True, False) for rows in (1, 64)]

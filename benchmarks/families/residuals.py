"""Attention over residuals, at Kimi-K3's width. vLLM's kernel needs Blackwell."""

from torch import Tensor

from gemel.interop.contracts.checks import Array

from ..frameworks import Framework
from ..row import TOKENS, Row, normal

WIDTH, COUNT = 7168, 7


def plain_attend(
    f: Framework,
    residual: Array,
    saved: Array,
    norm_weight: Array,
    query: Array,
    delta: Array,
    out_weight: Array,
    count: int,
    save_at: int,
) -> tuple[Array, Array, Array]:
    def unit(x: Array) -> Array:
        return x * ((x * x).mean(-1)[..., None] + 1e-6) ** -0.5

    xp, residual = f.xp, residual + delta
    sources = f.cast(xp.concatenate([saved[:, :count], residual[:, None]], 1), xp.float32)
    scores = (unit(sources) * norm_weight * query).sum(2)
    weights = xp.exp(scores - xp.amax(scores, 1)[:, None])
    mix = (sources * weights[:, :, None]).sum(1) / weights.sum(1)[:, None]
    return f.cast(unit(mix) * out_weight, residual.dtype), residual, f.put(saved, (slice(None), save_at), residual)


def attention(tokens: int) -> Row:
    def build() -> dict[str, Tensor]:
        rows = {
            "residual": normal(tokens, WIDTH),
            "saved": normal(tokens, COUNT + 1, WIDTH),
            "delta": normal(tokens, WIDTH),
        }
        return rows | {"norm_weight": normal(WIDTH), "query": normal(WIDTH) * WIDTH**-0.5, "out_weight": normal(WIDTH)}

    shape, size = f"Kimi-K3, {tokens} x {COUNT} saved", 2 * WIDTH * tokens * (COUNT + 5)
    return Row("norm", "attend_residuals", shape, build, size, plain_attend, options={"count": COUNT, "save_at": COUNT})


ROWS = [*map(attention, TOKENS)]

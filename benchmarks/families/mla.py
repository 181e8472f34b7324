"""Latent attention, at DeepSeek's sizes. One of eight devices has 16 of V3's heads, or all 128 and its own requests."""

import functools
from typing import Any

import torch
from torch import Tensor

from gemel.interop.contracts.checks import Array
from gemel.interop.records import RECORDS

from ..frameworks import Framework
from ..peer import Call
from ..row import Row, normal
from .attention import Run, decodes

LATENT, WIDTH, PAGE_SIZE, TOP_K = 512, 576, 64, 2048
SCALE = 0.135234  # DeepSeek-V3's, with YaRN
RECORD = "fp8_g128"
# Plain code gathers each token's rows, so it takes a long prefill in parts.
_TOKENS_AT_ONCE = 256


def attend(f: Framework, q: Array, rows: Array, scale: float, hidden: Array | None = None) -> Array:
    """From `[groups, queries, width]` to `[groups, keys, width]`."""
    scores = f.cast(q, f.xp.float32) @ f.cast(rows, f.xp.float32).mT * scale
    if hidden is not None:
        scores = f.xp.where(hidden, -f.xp.inf, scores)
    weights = f.xp.exp(scores - f.xp.amax(scores, -1)[..., None])
    return f.cast(weights / weights.sum(-1)[..., None], q.dtype) @ rows[..., :LATENT]


def plain_latent_attention(
    runs: list[Run], f: Framework, q: Array, cache: Array, block_table: Array, scale: float, **_: Array
) -> Array:
    results, token, first, heads = [], 0, 0, q.shape[1]
    for sequences, queries, keys in runs:
        rows = cache[block_table[first : first + sequences, : keys // PAGE_SIZE]].reshape(sequences, keys, WIDTH)
        own = q[token : token + sequences * queries].reshape(sequences, -1, WIDTH)
        hidden = f.arange(keys, q) > (keys - queries + f.arange(queries * heads, q) // heads)[:, None]
        results.append(attend(f, own, rows, scale, hidden if queries > 1 else None).reshape(-1, heads, LATENT))
        token, first = token + sequences * queries, first + sequences
    return f.xp.concatenate(results)


def plain_sparse_latent_attention(
    f: Framework, q: Array, cache: Array, slots: Array, scale: float, record: str | None = None
) -> Array:
    def part(tokens: slice) -> Array:
        rows = cache.reshape(-1, cache.shape[-1])[slots[tokens].clip(0)]
        return attend(f, q[tokens], decoded(f, rows) if record else rows, scale, slots[tokens, None] < 0)

    return f.xp.concatenate([part(slice(i, i + _TOKENS_AT_ONCE)) for i in range(0, len(q), _TOKENS_AT_ONCE)])


def decoded(f: Framework, records: Array) -> Array:
    layout, xp = RECORDS[RECORD], f.xp
    codes, scales, rope = (
        records[..., field.start : field.start + field.size].view(getattr(xp, field.dtype))
        for field in (layout.codes, layout.scales, layout.tail)
        if field
    )
    latent = f.cast(codes, xp.float32).reshape(*scales.shape, -1) * scales[..., None]
    return xp.concatenate([f.cast(latent.reshape(codes.shape), xp.bfloat16), rope], -1)


def scheduled(op: Any, before: tuple[Any, ...], after: tuple[Any, ...]) -> Call:
    """A first call makes FlashMLA's schedule, which vLLM then uses for every layer."""
    _, _, *schedule = op(*before, None, None, *after)
    return lambda: op(*before, *schedule, *after)[0].flatten(0, 1)


def vllm_latent_attention(
    q: Tensor, cache: Tensor, block_table: Tensor, query_starts: Tensor, kv_lengths: Tensor, scale: float
) -> Call:
    queries = q.unflatten(0, (len(kv_lengths), -1))
    arguments = (queries, cache[:, :, None], LATENT, kv_lengths, block_table, scale, True)
    return scheduled(torch.ops._flashmla_C.dense_decode_fwd, arguments, (None,))


def vllm_sparse_latent_attention(
    q: Tensor, cache: Tensor, slots: Tensor, scale: float, record: str | None = None
) -> Call:
    flash = torch.ops._flashmla_C
    if record is None:
        return lambda: flash.sparse_prefill_fwd(q, cache, slots[:, None], scale, LATENT, None, None, None)[0]
    lists = (q[:, None], cache[:, :, None], slots[:, None], None, None)
    return scheduled(flash.sparse_decode_fwd, lists, (None, None, None, LATENT, scale, None, False))


def dense(heads: int, *runs: Run) -> Row:
    tokens, stored = sum(n * queries for n, queries, _ in runs), sum(n * keys for n, _, keys in runs)

    def build() -> dict[str, Tensor]:
        queries, lengths = torch.tensor([run[1:] for run in runs for _ in range(run.sequences)]).T
        used = torch.arange(max(run.keys for run in runs) // PAGE_SIZE) < lengths[:, None] // PAGE_SIZE
        table = torch.zeros(used.shape, dtype=torch.int32).masked_scatter(
            used, torch.randperm(stored // PAGE_SIZE).int()
        )
        arrays = {"q": normal(tokens, heads, WIDTH), "cache": normal(stored // PAGE_SIZE, PAGE_SIZE, WIDTH)}
        starts = torch.nn.functional.pad(queries.cumsum(0), (1, 0))
        return arrays | {"block_table": table, "query_starts": starts.int(), "kv_lengths": lengths.int()}

    return Row(
        "mla",
        "latent_attention",
        f"DeepSeek-V3, {' and '.join(map(str, runs))}",
        build,
        2 * (stored * WIDTH + tokens * heads * (WIDTH + LATENT)),
        functools.partial(plain_latent_attention, list(runs)),
        vllm_latent_attention,
        2 * heads * (WIDTH + LATENT) * sum(n * queries * keys for n, queries, keys in runs),
        {"scale": SCALE},
        label=f"latent decode, {heads} heads",
    )


def random_lists(tokens: int, keys: int) -> Tensor:
    return torch.rand(tokens, keys).topk(TOP_K).indices.int()


def sparse(label: str, shape: str, build: Any, tokens: int, heads: int, read: int, **options: str) -> Row:
    return Row(
        "mla",
        "sparse_latent_attention",
        f"DeepSeek-V3.2, {heads} heads, {shape}",
        lambda: {"q": normal(tokens, heads, WIDTH)} | build(),
        read + 2 * tokens * heads * (WIDTH + LATENT),
        plain_sparse_latent_attention,
        vllm_sparse_latent_attention,
        2 * tokens * heads * TOP_K * (WIDTH + LATENT),
        {"scale": SCALE, **options},
        label=label,
    )


def sparse_prefill(tokens: int, keys: int, heads: int) -> Row:
    """One request's chunk, over its rows as vLLM gathers them."""

    def build() -> dict[str, Tensor]:
        return {"cache": normal(keys, 1, WIDTH), "slots": random_lists(tokens, keys)}

    return sparse(
        "sparse latent prefill", f"{tokens} tokens, {TOP_K} of {keys}", build, tokens, heads, 2 * keys * WIDTH
    )


def sparse_decode(requests: int, keys: int, heads: int) -> Row:
    def build() -> dict[str, Tensor]:
        pages = (requests * keys // PAGE_SIZE, PAGE_SIZE)
        codes = (64 * normal(*pages, LATENT)).clamp(-448, 448).to(torch.float8_e4m3fn)
        fields = (codes, 2.0 ** torch.randint(-7, -5, (*pages, 4)), normal(*pages, WIDTH - LATENT))
        slots = random_lists(requests, keys) + keys * torch.arange(requests).int()[:, None]
        return {"cache": torch.cat([field.view(torch.uint8) for field in fields], -1), "slots": slots}

    shape, read = f"{requests} x {TOP_K} of {keys}", requests * TOP_K * RECORDS[RECORD].size
    return sparse("sparse latent decode", shape, build, requests, heads, read, record=RECORD)


BATCHES = [
    *([run] for run in decodes((1, 32768), (16, 8192), (64, 4096), (200, 1024))),
    [Run(48, 2, 4096)],
    decodes((40, 1024), (4, 32768), (20, 4096)),
]
ROWS = [
    *(dense(heads, *runs) for heads in (16, 128) for runs in BATCHES),
    *(sparse_prefill(*shape) for shape in ((1024, 8192, 128), (4096, 65536, 128), (4096, 16384, 64))),
    *(sparse_decode(*shape) for shape in ((1, 32768, 128), (16, 16384, 128), (64, 8192, 128), (128, 4096, 64))),
]

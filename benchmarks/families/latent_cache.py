"""The latent cache's writes and its gather, the fused inserts, and the dual norm."""

from typing import Any

import torch
from torch import Tensor

from gemel.interop.contracts.checks import Array

from ..frameworks import Framework, halves
from ..peer import Call
from ..row import TOKENS, Row, normal
from .norm import EPS, normed, plain_rms_norm

LATENT, ROPE, PAGE = 512, 64, 64
WIDTH, RECORD = LATENT + ROPE, 656
_POSITIONS, _M3_PAGE = 8192, 128
_CACHE_OPS = torch.ops._C_cache_ops


def turned(f: Framework, x: Array, positions: Array, table: Array) -> Array:
    """Heads in float32, with their last columns rotated as interleaved pairs."""
    x, angles = f.cast(x, f.xp.float32), table[positions][:, None]
    a, b, cos, sin = x[..., -ROPE::2], x[..., 1 - ROPE :: 2], angles[..., : ROPE // 2], angles[..., ROPE // 2 :]
    rope = f.xp.stack([a * cos - b * sin, b * cos + a * sin], -1).reshape(*x.shape[:-1], ROPE)
    return f.xp.concatenate([x[..., :-ROPE], rope], -1)


def _codes(f: Framework, x: Array, group: int, least: float) -> tuple[Array, Array]:
    """The bytes of the fp8 codes of rows, and their groups' exponents."""
    groups = f.cast(x, f.xp.float32).reshape(len(x), -1, group)
    amax = f.xp.clip(f.xp.amax(abs(groups), -1), least, None)
    exponents = (amax.view(f.xp.int32) + 0x1FFFFF >> 23) - 8
    codes = f.cast(groups * (254 - exponents << 23).view(f.xp.float32)[..., None], f.xp.float8_e4m3fn)
    return codes.reshape(x.shape).view(f.xp.uint8), exponents


def _stored(f: Framework, rows: Array, cache: Array, slots: Array, record: str | None) -> Array:
    page, row, byte = slots // PAGE, slots % PAGE, f.xp.uint8
    tail = (rows[:, -ROPE:] * 1).view(byte)
    if record == "fp8_g128":
        codes, exponents = _codes(f, rows[:, :LATENT], 128, 448e-4)
        rows = f.xp.concatenate([codes, (exponents << 23).view(byte), tail], 1)
    if record != "fp8_g64":
        return f.put(cache, (page, row), rows)
    codes, exponents = _codes(f, rows[:, :-ROPE], 64, 1e-4)
    scales = f.cast(f.xp.concatenate([exponents, exponents[:, :1] * 0], 1), byte)
    pages = cache.reshape(len(cache), -1)
    for start, part in ((0, f.xp.concatenate([codes, tail], 1)), (PAGE * WIDTH, scales)):
        size = part.shape[1]
        pages = f.put(pages, (page[:, None], start + size * row[:, None] + f.arange(size, slots)), part)
    return pages.reshape(cache.shape)


def plain_write(f: Framework, latent: Array, k_rope: Array, cache: Array, slots: Array, record: str | None) -> Array:
    return _stored(f, f.xp.concatenate([latent, k_rope], 1), cache, slots, record)


def vllm_write(latent: Tensor, k_rope: Tensor, cache: Tensor, slots: Tensor, record: str | None) -> Call:
    unit = latent.new_ones(1, dtype=torch.float32)
    arguments = (latent, k_rope, cache, slots.long(), "fp8_ds_mla" if record else "auto", unit)
    return lambda: _CACHE_OPS.concat_and_cache_mla(*arguments) or cache


def plain_decode(
    f: Framework, q: Array, q_rope: Array, latent: Array, k_rope: Array, cache: Array, slots: Array, **angles: Any
) -> tuple[Array, Array]:
    def joined(*parts: Array) -> Array:
        return f.cast(turned(f, f.xp.concatenate(parts, -1), angles["positions"], angles["table"]), q.dtype)

    return joined(q, q_rope), _stored(f, joined(latent[:, None], k_rope[:, None])[:, 0], cache, slots, None)


def vllm_decode(
    q: Tensor, q_rope: Tensor, latent: Tensor, k_rope: Tensor, cache: Tensor, slots: Tensor, **angles: Any
) -> Call:
    out = q.new_empty(*q.shape[:2], WIDTH)
    arguments = (q, q_rope, latent, k_rope, out, cache, slots.long(), PAGE, angles["positions"].long(), angles["table"])
    return lambda: torch.ops._C.fused_kimi_k3_mla_decode_q_concat_kv_cache_insert(*arguments) or (out, cache)


def plain_v4(
    f: Framework, q: Array, latent: Array, cache: Array, slots: Array, positions: Array, table: Array, **_: Any
) -> tuple[Array, Array]:
    rows = f.cast(turned(f, latent[:, None], positions, table)[:, 0], q.dtype)
    return f.cast(turned(f, normed(f, q, 1), positions, table), q.dtype), _stored(f, rows, cache, slots, "fp8_g64")


def vllm_v4(
    q: Tensor, latent: Tensor, cache: Tensor, slots: Tensor, positions: Tensor, table: Tensor, **_: Any
) -> Call:
    arguments = (q, latent, cache.flatten(1), slots.long(), positions.long(), table, q.shape[1], EPS, PAGE)
    return lambda: (torch.ops._C.fused_deepseek_v4_qnorm_rope_kv_rope_quant_insert(*arguments), cache)


def plain_join(f: Framework, x: Array, rope: Array) -> Array:
    return f.xp.concatenate([x, f.xp.broadcast_to(rope[:, None], (*x.shape[:2], ROPE))], -1)


def vllm_join(x: Tensor, rope: Tensor) -> Call:
    out = x.new_empty(*x.shape[:2], x.shape[2] + ROPE)
    return lambda: torch.ops._C.fused_kimi_k3_mla_kv_concat(x, rope, out) or out


def plain_indexed(f: Framework, qkv: Array, positions: Array, table: Array, **a: Any) -> list[Array]:
    angles = f.cast(table[positions][:, None], f.xp.float32)
    cos, sin = halves(angles)

    def heads(first: int, end: int, weight: str) -> Array:
        x = normed(f, qkv[:, first:end], 1 + f.cast(a[weight], f.xp.float32))
        low, high = halves(x[..., :ROPE])
        return f.cast(f.xp.concatenate([low * cos - high * sin, high * cos + low * sin, x[..., ROPE:]], -1), qkv.dtype)

    q, k, v = heads(0, 64, "q_weight"), heads(64, 68, "k_weight"), qkv[:, 68:72]
    index_q, index_k = heads(72, 76, "index_q_weight"), heads(76, 77, "index_k_weight")
    (page, row), each = (a["slots"] // _M3_PAGE, a["slots"] % _M3_PAGE), slice(None)
    kv_cache = f.put(a["kv_cache"], (page, each, row), f.xp.concatenate([k, v], -1))
    index_cache = f.put(a["index_cache"], (a["index_slots"] // _M3_PAGE, a["index_slots"] % _M3_PAGE), index_k[:, 0])
    qkv = f.put(f.put(qkv, (each, slice(64, 68)), k), (each, slice(76, 77)), index_k)
    return [qkv, f.put(a["out_q"], ..., q), f.put(a["out_index_q"], ..., index_q), kv_cache, index_cache]


def vllm_indexed(qkv: Tensor, positions: Tensor, table: Tensor, **a: Any) -> Call:
    results = qkv, a["out_q"], a["out_index_q"], a["kv_cache"], a["index_cache"]
    arguments = (
        qkv.flatten(1), a["q_weight"], a["k_weight"], table, positions.long(), 64, 4, ROPE, EPS, a["index_q_weight"],
        a["index_k_weight"], 4, a["slots"].long(), a["index_slots"].long(), *results[3:], _M3_PAGE,
        *(out.flatten(1) for out in results[1:3]), "auto",
    )  # fmt: skip
    return lambda: torch.ops._C.fused_minimax_m3_qknorm_rope_kv_insert(*arguments) or results


def plain_gather(f: Framework, cache: Array, block_table: Array, starts: Array, rows: int, record: str | None) -> Array:
    row = f.arange(rows, starts)
    sequence = f.searchsorted(starts, row, side="right") - 1
    position = row - starts[sequence]
    found = cache[block_table[sequence, position // PAGE], position % PAGE]
    if not record:
        return found
    codes = f.cast(found[:, :LATENT].view(f.xp.float8_e4m3fn), f.xp.float32).reshape(rows, 4, -1)
    latent = codes * found[:, LATENT : LATENT + 16].view(f.xp.float32)[..., None]
    tail = found[:, LATENT + 16 :].view(f.xp.bfloat16)
    return f.xp.concatenate([f.cast(latent, tail.dtype).reshape(rows, LATENT), tail], 1)


def vllm_gather(cache: Tensor, block_table: Tensor, starts: Tensor, rows: int, record: str | None) -> Call:
    out, sequences = cache.new_empty(rows, WIDTH, dtype=torch.bfloat16), len(block_table)
    if record:
        arguments = (cache, out, block_table, starts[:-1], sequences, None)
        return lambda: _CACHE_OPS.cp_gather_and_upconvert_fp8_kv_cache(*arguments) or out
    owners = torch.arange(sequences, dtype=torch.int32, device=out.device).repeat_interleave(starts.diff())
    arguments = (cache, out, block_table, starts, owners, rows, "auto", out.new_ones(1, dtype=torch.float32), None)
    return lambda: _CACHE_OPS.gather_and_maybe_dequant_cache(*arguments) or out


def plain_dual_norm(f: Framework, x: Array, first_weight: Array, second_weight: Array) -> tuple[Array, Array]:
    width = len(first_weight)
    return plain_rms_norm(f, x[:, :width], first_weight), plain_rms_norm(f, x[:, width:-ROPE], second_weight)


def vllm_dual_norm(x: Tensor, first_weight: Tensor, second_weight: Tensor) -> Call:
    first, second, _ = x.split([len(first_weight), len(second_weight), ROPE], 1)
    outs = first.new_empty(first.shape), first.new_empty(second.shape)
    norm = torch.ops._C.rms_norm
    return lambda: norm(outs[0], first, first_weight, EPS) or norm(outs[1], second, second_weight, EPS) or outs


def scattered(tokens: int, size: int | None = None) -> dict[str, Tensor]:
    """A cache, of records if they have a `size`, and slots all over it."""
    pages = max(2 * tokens, 1024) // PAGE
    cache = normal(pages, PAGE, WIDTH) if size is None else torch.zeros(pages, PAGE, size, dtype=torch.uint8)
    return {"cache": cache, "slots": torch.randperm(pages * PAGE)[:tokens].int()}


def angles(tokens: int) -> dict[str, Tensor]:
    """The table has bfloat16's precision, so that every contender's products are exact, and its bytes the same."""
    turns = torch.rand(_POSITIONS, ROPE // 2) * 2 * torch.pi
    table = torch.cat([turns.cos(), turns.sin()], 1).bfloat16().float()
    return {"positions": torch.randint(_POSITIONS, (tokens,), dtype=torch.int32), "table": table}


def write(tokens: int, record: str | None) -> Row:
    def build() -> dict[str, Tensor]:
        return {"latent": normal(tokens, LATENT), "k_rope": normal(tokens, ROPE)} | scattered(tokens, record and RECORD)

    shape, moved = (
        f"DeepSeek-V3, {record or 'bfloat16'}, {tokens} tokens",
        2 * WIDTH + (RECORD if record else 2 * WIDTH),
    )
    return Row(
        "mla", "write_latent_cache", shape, build, tokens * moved, plain_write, vllm_write, options={"record": record}
    )


def decode(tokens: int, heads: int) -> Row:
    def build() -> dict[str, Tensor]:
        queries = {"q": normal(tokens, heads, LATENT), "q_rope": normal(tokens, heads, ROPE)}
        rows = {"latent": normal(tokens, LATENT), "k_rope": normal(tokens, ROPE)}
        return queries | rows | scattered(tokens) | angles(tokens)

    shape, moved = f"DeepSeek-V3, {heads} heads, {tokens} tokens", 4 * tokens * (heads + 1) * WIDTH
    options = {"interleaved": True}
    return Row(
        "mla", "latent_rope_and_cache", shape, build, moved, plain_decode, vllm_decode, options=options, label=FUSED
    )


def v4(tokens: int, heads: int) -> Row:
    def build() -> dict[str, Tensor]:
        arrays = {"q": normal(tokens, heads, LATENT), "latent": normal(tokens, LATENT)}
        return arrays | scattered(tokens, 584) | angles(tokens)

    shape, moved = f"DeepSeek-V4, {heads} heads, {tokens} tokens", tokens * (LATENT * (4 * heads + 2) + 584)
    options = {"q_rope": None, "k_rope": None, "interleaved": True, "q_eps": EPS, "record": "fp8_g64"}
    return Row("mla", "latent_rope_and_cache", shape, build, moved, plain_v4, vllm_v4, options=options, label=FUSED)


def join(tokens: int, heads: int) -> Row:
    def build() -> dict[str, Tensor]:
        return {"x": normal(tokens, heads, 128), "rope": normal(tokens, ROPE)}

    shape, moved = f"keys of {heads} heads, {tokens} tokens", 2 * tokens * (heads * (256 + ROPE) + ROPE)
    return Row("mla", "join_heads", shape, build, moved, plain_join, vllm_join, label=FUSED)


def indexed(tokens: int) -> Row:
    pages = max(2 * tokens, 1024) // _M3_PAGE

    def build() -> dict[str, Tensor]:
        arrays = {
            "qkv": normal(tokens, 77, 128),
            "out_q": normal(tokens, 64, 128),
            "out_index_q": normal(tokens, 4, 128),
        }
        arrays |= {f"{kind}_weight": normal(128) for kind in ("q", "k", "index_q", "index_k")}
        arrays |= {"kv_cache": normal(pages, 4, _M3_PAGE, 256), "index_cache": normal(pages, _M3_PAGE, 128)}
        arrays |= {name: torch.randperm(pages * _M3_PAGE)[:tokens].int() for name in ("slots", "index_slots")}
        arrays |= angles(tokens)
        return arrays | {"table": arrays["table"].bfloat16()}

    shape, moved = f"MiniMax-M3, {tokens} tokens", 256 * tokens * (2 * 77 + 5)
    options = {"q_heads": 64, "kv_heads": 4, "zero_centered": True}
    return Row(
        "mla", "indexed_rope_and_cache", shape, build, moved, plain_indexed, vllm_indexed, options=options, label=FUSED
    )


def gather(sequences: int, length: int, record: str | None) -> Row:
    rows, max_pages = sequences * length, -(-length // PAGE)
    pages = max(2 * sequences * max_pages, 16)

    def build() -> dict[str, Tensor]:
        cache = normal(pages, PAGE, WIDTH)
        if record:
            codes, scales = cache[..., :LATENT].to(torch.float8_e4m3fn), 2.0 ** torch.randint(-3, 3, (pages, PAGE, 4))
            cache = torch.cat([part.view(torch.uint8) for part in (codes, scales, cache[..., LATENT:])], 2)
        table = torch.randperm(pages)[: sequences * max_pages].view(sequences, -1).int()
        return {"cache": cache, "block_table": table, "starts": torch.arange(0, rows + 1, length, dtype=torch.int32)}

    shape = f"DeepSeek-V3, {record or 'bfloat16'}, {sequences} x {length} tokens"
    moved, options = rows * (2 * WIDTH + (RECORD if record else 2 * WIDTH)), {"rows": rows, "record": record}
    return Row("mla", "gather_latent_cache", shape, build, moved, plain_gather, vllm_gather, options=options)


def dual_norm(tokens: int) -> Row:
    def build() -> dict[str, Tensor]:
        return {"x": normal(tokens, 1536 + WIDTH), "first_weight": normal(1536), "second_weight": normal(LATENT)}

    shape, moved = f"DeepSeek-V3, {tokens} tokens", (4 * tokens + 2) * (1536 + LATENT)
    label = "dual_rms_norm, decode" if tokens <= 64 else "dual_rms_norm, prefill"
    return Row("norm", "dual_rms_norm", shape, build, moved, plain_dual_norm, vllm_dual_norm, label=label)


FUSED = "fused inserts"
ROWS = [
    *map(dual_norm, TOKENS),
    *(write(tokens, record) for record in (None, "fp8_g128") for tokens in TOKENS),
    *(decode(tokens, 16) for tokens in TOKENS),
    *(v4(tokens, 64) for tokens in TOKENS),
    *(join(tokens, 16) for tokens in TOKENS),
    *map(indexed, TOKENS),
    *(gather(*sizes, record) for record in (None, "fp8_g128") for sizes in ((1, 1), (1, 64), (4, 2048))),
]

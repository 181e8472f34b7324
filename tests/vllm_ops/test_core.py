"""vLLM's norms, rotations, cache write and attention, beyond their recordings."""

import pytest
import torch
from ops.harness import TORCH_DEVICE, numpy_array

from .harness import backend_calls, expect_refusal, expected, integers, normal, recorded_call, recordings

RECORDINGS = recordings("core")

# As vLLM 0.35 registers them.
SCHEMAS = [
    "rms_norm(Tensor! result, Tensor input, Tensor? weight, float epsilon) -> ()",
    "fused_add_rms_norm(Tensor! input, Tensor! residual, Tensor? weight, float epsilon) -> ()",
    "rotary_embedding(Tensor positions, Tensor! query, Tensor!? key, int head_size, Tensor cos_sin_cache,"
    " bool is_neox, int rope_dim_offset=0, bool inverse=False) -> ()",
    "rotary_embedding_out(Tensor positions, Tensor query, Tensor? key, Tensor! query_out, Tensor!? key_out,"
    " int head_size, Tensor cos_sin_cache, bool is_neox) -> ()",
    "fused_qk_norm_rope(Tensor! qkv, int num_heads_q, int num_heads_k, int num_heads_v, int head_dim, float eps,"
    " Tensor q_weight, Tensor k_weight, Tensor cos_sin_cache, bool is_neox, Tensor position_ids,"
    " int forced_token_heads_per_warp=-1) -> ()",
]


@pytest.mark.parametrize("path", RECORDINGS, ids=lambda path: path.stem)
def test_the_backend_gets_views_in_one_call(path):
    op, arguments = recorded_call(path.stem)
    [(_, args, kwargs)] = backend_calls(op, arguments)

    def storages(values):
        return {value.untyped_storage().data_ptr() for value in values if isinstance(value, torch.Tensor)}

    assert storages([*args, *kwargs.values()]) <= storages(arguments.values())


@pytest.mark.parametrize("name", ["reshape_and_cache_flash.hnd", "unified_attention.chunked_prefill"])
def test_an_hnd_cache_reaches_the_backend_dense(name):
    [(_, args, kwargs)] = backend_calls(*recorded_call(name))
    caches = [each for each in (*args, *kwargs.values()) if isinstance(each, torch.Tensor) and each.ndim == 4]
    assert kwargs["layout"] == "HND" and [cache.is_contiguous() for cache in caches] == [True, True]


def test_rms_norm_takes_a_weight_per_row_and_a_strided_result(ops):
    x, weight, result = normal(2, 3, 2, 48)[..., 8:40], normal(2, 32), normal(2, 2, 3, 32).transpose(1, 2)
    ops.rms_norm(result, x, weight, 0.1)
    torch.testing.assert_close([result], expected("rms_norm", x, weight, eps=0.1))


@pytest.mark.parametrize("tokens", [3, 2], ids=["dense batch", "padded batch"])
def test_rotary_embedding_rotates_a_batch_in_place(ops, tokens):
    packed, table = normal(2, 3, 4 * 40), normal(9, 16)
    positions = integers([[8, 0, 3], [1, 1, 5]])[:, :tokens]
    wanted = packed.clone()
    heads = wanted[:, :tokens, :120].unflatten(-1, (3, 40))
    [rotated] = expected("apply_rope", heads.flatten(0, 1), None, positions.flatten(), table, offset=8)
    heads.copy_(rotated.view(heads.shape))
    ops.rotary_embedding(positions, packed[:, :tokens, :80], packed[:, :tokens, None, 80:120], 40, table, True, 8)
    torch.testing.assert_close(packed, wanted)


def test_fused_qk_norm_rope_takes_any_head_size_and_row_stride(ops):
    buffer, weights, table, positions = normal(3, 5 * 48 + 8), normal(2, 48), normal(9, 24), integers([4, 0, 8])
    qkv, wanted = buffer[:, :-8], buffer.clone()
    options = {"q_heads": 2, "k_heads": 1, "eps": 0.1, "interleaved": True}
    [rotated] = expected("qk_norm_rope", qkv.unflatten(1, (5, 48)), *weights, positions, table, **options)
    wanted[:, :-8] = rotated.flatten(1)
    ops.fused_qk_norm_rope(qkv, 2, 1, 2, 48, 0.1, *weights, table, False, positions)
    torch.testing.assert_close(buffer, wanted)


def test_keys_and_values_packed_in_one_buffer_are_written_and_attended(ops):
    pages, tokens, one = normal(3, 2, 16, 2 * 64), normal(4, 8, 64), torch.ones(1, device=TORCH_DEVICE)
    (q, k, v), wanted = tokens.split([4, 2, 2], dim=1), pages.clone()
    wanted[2, :, 15], wanted[0, :, 0] = (torch.cat([k[token], v[token]], dim=1) for token in (0, 1))
    caches = pages.transpose(1, 2).chunk(2, dim=-1)
    ops.reshape_and_cache_flash(k, v, *caches, integers([47, 0, -1]), "auto", one, one)
    assert torch.equal(pages, wanted)

    table, starts, lengths = (integers(values, torch.int32) for values in ([[2, 0]], [0, 2], [17]))
    out = torch.full((4, 4, 64), 7.0, device=TORCH_DEVICE)
    [attended] = expected("paged_attention", q, *caches, table, starts, lengths, scale=0.2, out=numpy_array(out))
    descale = one.expand(1, 2)
    ops.unified_attention(
        q,
        *caches,
        out,
        starts,
        2,
        lengths,
        17,
        0.2,
        True,
        None,
        table,
        None,
        None,
        descale,
        descale,
        seq_threshold_3D=8,
    )
    torch.testing.assert_close(out, attended, atol=1e-4, rtol=1e-4)


ONES = torch.ones(2)
BAD_CALLS = [
    ("rms_norm.odd_width", {"weight": ONES}, "weight must have shape [769]"),
    ("fused_add_rms_norm.odd_width", {"residual": torch.ones(3, 131)}, "residual must be float16"),
    ("rotary_embedding.neox", {"positions": torch.arange(4)}, "query must have shape [4, heads * head_size]"),
    ("rotary_embedding.neox", {"positions": torch.tensor(0)}, "positions must have 1 or 2 axes"),
    ("rotary_embedding.neox", {"head_size": 96}, "query must have a width that is a multiple of 96"),
    ("rotary_embedding.neox", {"key": torch.ones(5, 192).bfloat16()}, "multiple of the 3 heads of key"),
    ("rotary_embedding.neox", {"rope_dim_offset": 2}, "head size 64, offset 2"),
    ("rotary_embedding.interleaved", {"head_size": 48}, "query must have shape [3, heads, 48]"),
    ("fused_qk_norm_rope.neox", {"num_heads_v": 2}, "qkv must have shape [tokens, 896]"),
    ("silu_and_mul.aligned", {"result": torch.ones(3, 1024).bfloat16()}, "must have shape [3, 512]"),
]


@pytest.mark.parametrize(("recording", "changes", "message"), BAD_CALLS, ids=[message for *_, message in BAD_CALLS])
def test_a_bad_call_is_refused_before_anything_is_written(ops, recording, changes, message):
    expect_refusal(ops, recording, changes, message)


@pytest.mark.parametrize("with_key", [True, False])
def test_the_out_of_place_rotation_is_the_other_on_copies(ops, with_key):
    _, given = recorded_call("rotary_embedding.neox")
    names = ("positions", "query", "key", "cos_sin_cache")
    positions, query, key, table = (given[name].to(TORCH_DEVICE) for name in names)
    key, key_out = (key, torch.zeros_like(key)) if with_key else (None, None)
    query_out, before = torch.zeros_like(query), query.clone()
    with pytest.raises(ValueError, match="table must have"):
        ops.rotary_embedding_out(positions, query, key, query_out, key_out, given["head_size"], table[0], True)
    assert not query_out.any()
    ops.rotary_embedding_out(positions, query, key, query_out, key_out, given["head_size"], table, True)
    assert torch.equal(query, before)
    ops.rotary_embedding(positions, query, key, given["head_size"], table, True)
    assert torch.equal(query_out, query) and (key is None or torch.equal(key_out, key))

"""vLLM's two attention functions, beyond their recordings: each argument against the option that it stands for."""

import numpy as np
import pytest
import torch
from ops.harness import TORCH_DEVICE, call, converted, expect_same, torch_tensor

from cases.attention import CROSS, DRAFTS
from cases.attention_inputs import E4M3, attention
from cases.case import with_out
from cases.data import BF16, F32
from gemel import torch_kernels
from gemel.interop import reference
from gemel.interop.vllm import VllmOps

from .harness import expect_refusal, integers, normal, recorded_call, recordings

RECORDINGS = recordings("attention", "unified_attention")

# Python functions in vLLM, here without the arguments that come only by keyword.
SCHEMAS = [
    "unified_attention(Tensor q, Tensor k, Tensor v, Tensor! out, Tensor cu_seqlens_q, int max_seqlen_q,"
    " Tensor seqused_k, int max_seqlen_k, float softmax_scale, bool causal, int[]? window_size, Tensor block_table,"
    " float? softcap, Tensor? q_descale, Tensor? k_descale, Tensor? v_descale, Tensor? alibi_slopes=None,"
    " Tensor? output_scale=None, Tensor? qq_bias=None, Tensor? sinks=None, Tensor? mm_prefix_range=None,"
    " bool use_alibi_sqrt=False, int chunk_lookback=-1) -> ()",
    "flash_attn_varlen_func(Tensor q, Tensor k, Tensor v, int max_seqlen_q, Tensor cu_seqlens_q, int max_seqlen_k,"
    " Tensor? cu_seqlens_k=None, Tensor? seqused_k=None, Tensor? q_v=None, float dropout_p=0.0,"
    " float? softmax_scale=None, bool causal=False, int[]? window_size=None, float softcap=0.0,"
    " Tensor? alibi_slopes=None, bool deterministic=False, bool return_attn_probs=False, Tensor? block_table=None,"
    " bool return_softmax_lse=False, Tensor!? out=None, Tensor? scheduler_metadata=None, Tensor? q_descale=None,"
    " Tensor? k_descale=None, Tensor? v_descale=None, int num_splits=0, Tensor? output_scale=None, int fa_version=2,"
    " Tensor? s_aux=None, int cp_world_size=1, int cp_rank=0, Tensor? cp_tot_seqused_k=None) -> Tensor",
]

SHARED_NAMES = {"k_cache": "k", "v_cache": "v", "query_starts": "cu_seqlens_q", "key_starts": "cu_seqlens_k"}
SHARED_NAMES |= {"kv_lengths": "seqused_k", "scale": "softmax_scale", "soft_cap": "softcap"}
SHARED_NAMES |= {"q_scale": "q_descale", "k_scale": "k_descale", "v_scale": "v_descale", "out_scale": "output_scale"}
UNIFIED_NAMES = {"tree_bias": "qq_bias", "prefix_ranges": "mm_prefix_range", "alibi_sqrt": "use_alibi_sqrt"}
UNIFIED_NAMES |= {"window_limits_ranges": "mm_prefix_clamp_sliding_window", "kept_keys": "rswa_prefix_lens"}
UNIFIED_NAMES |= {"causal_sequences": "causal"}
FLASH_NAMES = {"sinks": "s_aux", "return_lse": "return_softmax_lse", "causal_sequences": "dynamic_causal"}


def in_vllms_words(arguments, names):
    """Those arguments that differ only in name. The tests spell out the rest."""
    given = converted(arguments, torch_tensor)
    spelled_out = ("window", "lookahead", "chunk_size", "layout")
    renamed = {(SHARED_NAMES | names).get(name, name): given[name] for name in given if name not in spelled_out}
    if arguments.get("layout") == "HND":
        renamed |= {name: renamed[name].transpose(1, 2) for name in ("k", "v", "k_scale_cache", "v_scale_cache")}
    return {"max_seqlen_q": 40, "max_seqlen_k": 140, "causal": True} | renamed


def small(name, batch=DRAFTS, dtype=F32, **options):
    return with_out(attention(name, batch, (4, 2), 32, dtype, scale=0.2, padding=1, **options))


UNIFIED = [
    (small("window", window=9, soft_cap=4.0, sinks=True, tree_bias=True), {"window_size": (8, 0)}),
    (small("ahead_only", CROSS, causal=False, lookahead=2, alibi_slopes=True), {"window_size": (-1, 2)}),
    (small("flags", causal_sequences=True, window=4, lookahead=3), {"window_size": (3, 0)}),
    (small("chunks", chunk_size=8, chunk_lookback=1, alibi_slopes=True, alibi_sqrt=True), {"window_size": (16, 0)}),
    (small("images", prefix_ranges=True, window=3, window_limits_ranges=True), {"window_size": (2, 0)}),
    (small("kept", kept_keys=True, window=5), {"window_size": (1, 0), "rswa_window": 5}),
    (small("fp8", dtype=E4M3, cache=E4M3, scales="sequence", out_scale=True), {"kv_quant_mode": 1}),
]
UNSET = dict.fromkeys(("window_size", "softcap", "q_descale", "k_descale", "v_descale"))


@pytest.mark.parametrize(("case", "spelled_out"), UNIFIED, ids=[case.name.partition("-")[0] for case, _ in UNIFIED])
def test_unified_attention_gives_each_argument_its_meaning(ops, case, spelled_out):
    given = UNSET | in_vllms_words(case.build(0), UNIFIED_NAMES) | spelled_out
    assert ops.unified_attention(**given) is None
    expect_same(case, [given["out"]], call(reference, case.op, case.build(0)))


def test_scales_by_token_replace_the_descales(ops):
    case = small("by_token", cache="int8", layout="HND")
    arguments = case.build(0)
    given = UNSET | in_vllms_words(arguments, UNIFIED_NAMES)
    given |= {name: given[name][..., 0] for name in ("k_scale_cache", "v_scale_cache")}
    ops.unified_attention(**given, kv_quant_mode=2)
    [wanted] = call(reference, case.op, arguments | {"k_scale": None, "v_scale": None})
    # Without their heads' scales the values are ten times as large, and the scores too.
    np.testing.assert_allclose(given["out"].cpu(), wanted, atol=2e-3)


FLASH = [
    (small("encoder", CROSS, page_size=None, causal=False, window=5, lookahead=2), {"window_size": [4, 2]}),
    (small("prefill", dtype=BF16, page_size=None, value_size=16, sinks=True, return_lse=True), {}),
    (small("paged", soft_cap=3.0, alibi_slopes_by_sequence=True, causal_sequences=True, return_lse=True), {}),
    (small("fp8", dtype=E4M3, cache=E4M3, page_size=None), {"fa_version": 3, "mask_mod": None}),
]


@pytest.mark.parametrize(("case", "spelled_out"), FLASH, ids=[case.name.partition("-")[0] for case, _ in FLASH])
def test_flash_attention_gives_each_argument_its_meaning(ops, case, spelled_out):
    given = in_vllms_words(case.build(0), FLASH_NAMES) | spelled_out
    results = ops.flash_attn_varlen_func(**given)
    results = results if isinstance(results, tuple) else (results,)
    assert results[0] is given["out"]
    expect_same(case, results, call(reference, case.op, case.build(0)))


@pytest.mark.parametrize("by_head", [False, True], ids=["NHD", "HND"])
def test_nvfp4_pages_are_read_as_they_were_written(ops, by_head):
    """Values that NVFP4 holds exactly, with a scale of their own for every 16, so a misplaced one cannot hide."""
    rng = np.random.default_rng(0)
    codes = rng.choice([-6, -3, -1, 0, 0.5, 2, 4], (2, 20, 2, 4, 16))
    codes[..., 0] = 6
    k, v = torch_tensor((codes * 2.0 ** rng.integers(-6, 0, (2, 20, 2, 4, 1))).reshape(2, 20, 2, 64).astype(BF16))
    pages = torch.full((2, 3, *((2, 16) if by_head else (16, 2)), 36), 0xFF, dtype=torch.uint8, device=TORCH_DEVICE)
    caches, half = pages.transpose(2, 3) if by_head else pages, torch.full((1,), 0.5, device=TORCH_DEVICE)
    ops.reshape_and_cache_flash(k, v, *caches, integers([*range(32, 48), *range(4)]), "nvfp4", half, half)

    q, (starts, ends, table) = (
        normal(3, 4, 64).bfloat16(),
        (integers(x, torch.int32) for x in ([0, 3], [0, 20], [[2, 0]])),
    )
    out = torch.empty_like(q)
    ops.unified_attention(q, *caches, out, starts, 3, ends[1:], 20, 0.125, True, None, table, 0, None, half, half)
    wanted = ops.flash_attn_varlen_func(q, k, v, 3, starts, 20, ends, causal=True)
    torch.testing.assert_close(out, wanted, atol=4e-3, rtol=1e-2)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"window_size": (3, 0), "chunk_lookback": 4}, "window_size must hold 5 chunks, got 4 keys"),
        ({"window_size": (3,)}, "window_size must be (left, right)"),
        ({"sinks": torch.ones(3)}, "sinks must have shape"),
        ({"mm_prefix_range": torch.zeros(1, 2).int()}, "prefix_ranges must have shape"),
        ({"output_scale": torch.ones(1)}, "out must be float8_e4m3fn"),
    ],
)
def test_a_bad_call_is_refused_before_anything_is_written(ops, changes, message):
    expect_refusal(ops, "unified_attention.decode", changes, message)


@pytest.mark.parametrize(("name", "value"), [("kv_quant_mode", 6), ("new_argument", None)])
def test_unified_attention_refuses_by_name_what_gemel_lacks(name, value):
    _, arguments = recorded_call("unified_attention.decode")
    with pytest.raises(NotImplementedError, match=rf"unified_attention does not support {name}\b"):
        VllmOps(torch_kernels).unified_attention(**arguments | {name: value})


@pytest.mark.parametrize(
    ("name", "value"),
    [("q_v", torch.ones(1)), ("dropout_p", 0.1), ("return_attn_probs", True), ("cp_world_size", 2), ("mask_mod", max)],
)
def test_flash_attention_refuses_by_name_what_gemel_lacks(name, value):
    given = in_vllms_words(FLASH[0][0].build(0), FLASH_NAMES)
    with pytest.raises(NotImplementedError, match=rf"flash_attn_varlen_func does not support {name}$"):
        VllmOps(torch_kernels).flash_attn_varlen_func(**given | {name: value})


def test_flash_attention_needs_one_way_to_find_the_keys():
    given = in_vllms_words(FLASH[0][0].build(0), FLASH_NAMES)
    with pytest.raises(ValueError, match="needs either cu_seqlens_k, or block_table and seqused_k"):
        VllmOps(torch_kernels).flash_attn_varlen_func(**given | {"cu_seqlens_k": None})

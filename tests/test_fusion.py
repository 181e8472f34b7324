"""The passes of `torch.compile`: where they fire, where they must not, and how they live with Inductor."""

import contextlib
import sys
from unittest import mock

import pytest
import torch
from ops.harness import TORCH_DEVICE
from torch._dynamo.utils import counters
from torch._inductor import config
from torch._inductor.custom_graph_pass import CustomGraphPass
from torch._inductor.utils import fresh_cache
from torch.utils._pytree import tree_leaves

from gemel import torch_kernels as ops
from gemel.interop import replay, rope_table
from gemel.interop.vllm import VllmOps
from gemel.torch_kernels import runtime
from gemel.torch_kernels.fusion import enable_fusions

vllm = VllmOps(ops)
Q, C, P = 96, 32, 16


def normal(*shape, dtype=torch.bfloat16):
    generator = torch.Generator().manual_seed(sum(shape))
    return torch.randn(shape, generator=generator).to(TORCH_DEVICE, dtype)


@pytest.fixture(autouse=True)
def nothing_compiled():
    torch.compiler.reset()


@contextlib.contextmanager
def launches():
    """The names of Gemel's kernels, as they are launched. A replay would launch them unseen."""
    names, first_tensor = [], runtime.expect_one_device

    def note(arguments):
        names.append(sys._getframe(1).f_locals["kernel"].__name__.strip("_").removesuffix("_kernel"))
        return first_tensor(arguments)

    with mock.patch.object(runtime, "expect_one_device", note), replay.suspended():
        yield names


def expect_eager(compiled, function, arguments, tolerance=0.0):
    """The results, their strides and the arguments afterwards are those of eager code. Returns the launches."""
    mine, theirs = ([argument.clone() for argument in arguments] for _ in range(2))
    with launches() as launched:
        results = compiled(*mine)
    for got, want in zip(tree_leaves((results, mine)), tree_leaves((function(*theirs), theirs)), strict=True):
        if want is not None:
            assert (got.dtype, got.stride()) == (want.dtype, want.stride())
            torch.testing.assert_close(got.float(), want.float(), atol=tolerance, rtol=tolerance)
    return launched


def fused(function, *arguments, tolerance=0.0, dynamic=False, **switches):
    """The passes that fired, and the kernels that then ran."""
    with enable_fusions(**switches) as fusions:
        compiled = torch.compile(function, fullgraph=True, dynamic=dynamic)
        launched = expect_eager(compiled, function, arguments, tolerance)
    return {name: count for name, count in fusions.matches.items() if count}, launched


def latents(p, wq, wkv):
    """The first norm is used before the second split."""
    q, kv = p.split([Q, C + P], -1)
    q = ops.rms_norm(q, wq, eps=1e-3) * 2
    c, pe = kv.split([C, P], -1)
    return q, ops.rms_norm(c, wkv, eps=0.5), pe * 2


def latent_arguments(*leading):
    return normal(*leading, Q + C + P), normal(Q), normal(C)


@pytest.mark.parametrize("leading", [(5,), (2, 3)], ids=str)
def test_the_two_latent_norms_become_one_launch_at_any_token_count(leading):
    compiled = torch.compile(latents, fullgraph=True, dynamic=True)
    with enable_fusions() as fusions:
        for more in (0, 4):
            arguments = latent_arguments(leading[0] + more, *leading[1:])
            assert expect_eager(compiled, latents, arguments, 1e-2) == ["dual_rms_norm"]
    assert fusions.matches["mla_dual_norm"] == 1


def pieces(p):
    q, kv = p.split([Q, C + P], -1)
    return q, kv, *kv.split([C, P], -1)


def norms(q, c, wq, wkv):
    return ops.rms_norm(q, wq), ops.rms_norm(c, wkv)


def on_pieces(use):
    return lambda p, wq, wkv: use(*pieces(p), wq, wkv)


def in_another_order(p, wq, wkv):
    q, kv = p.split([Q, C + P], -1)
    pe, c = kv.split([P, C], -1)
    return norms(q, c, wq, wkv), pe


def along_rows(p, wq, wkv):
    q, kv = p[:, :Q].split([2, 3], 0)
    c, pe = kv.split([2, 1], 0)
    return norms(q, c, wq, wq), pe


def weighted_by_the_first(q, kv, c, pe, wq, wkv):
    q = ops.rms_norm(q, wq)
    return q, ops.rms_norm(c, q[0, :C] * 2), pe


NOT_LATENTS = {
    "no weight": on_pieces(lambda q, kv, c, pe, wq, wkv: (norms(q, c, wq, None), pe)),
    "a wider weight": on_pieces(lambda q, kv, c, pe, wq, wkv: (norms(q, c, wq.float(), wkv), pe)),
    "a weight for each row": on_pieces(lambda q, kv, c, pe, wq, wkv: (norms(q, c, wq.repeat(5, 1), wkv), pe)),
    "a weight from the first norm": on_pieces(weighted_by_the_first),
    "a residual": on_pieces(
        lambda q, kv, c, pe, wq, wkv: (ops.add_rms_norm(q, wq.repeat(5, 1), wq), ops.rms_norm(c, wkv), pe)
    ),
    "zero centered": on_pieces(
        lambda q, kv, c, pe, wq, wkv: (ops.rms_norm(q, wq, zero_centered=True), ops.rms_norm(c, wkv), pe)
    ),
    "part of a row": on_pieces(lambda q, kv, c, pe, wq, wkv: (norms(q[:, :C], c, wkv, wkv), pe)),
    "decomposed": on_pieces(lambda q, kv, c, pe, wq, wkv: (torch.rms_norm(q, [Q], wq), ops.rms_norm(c, wkv), pe)),
    "q is read elsewhere": on_pieces(lambda q, kv, c, pe, wq, wkv: (norms(q, c, wq, wkv), pe, q * 2)),
    "kv is read elsewhere": on_pieces(lambda q, kv, c, pe, wq, wkv: (norms(q, c, wq, wkv), pe, kv * 2)),
    "c is read elsewhere": on_pieces(lambda q, kv, c, pe, wq, wkv: (norms(q, c, wq, wkv), pe, c * 2)),
    "pe is unused": on_pieces(lambda q, kv, c, pe, wq, wkv: norms(q, c, wq, wkv)),
    "two projections": lambda p, wq, wkv: (norms(pieces(p)[0], (other := pieces(2 * p))[2], wq, wkv), other[3]),
    "slices": lambda p, wq, wkv: (norms(p[:, :Q], p[:, Q : Q + C], wq, wkv), p[:, Q + C :]),
    "one split": lambda p, wq, wkv: (norms(*(parts := p.split([Q, C, P], -1))[:2], wq, wkv), parts[2]),
    "another order": in_another_order,
    "another axis": along_rows,
}


@pytest.mark.parametrize("function", NOT_LATENTS.values(), ids=NOT_LATENTS)
def test_other_pairs_of_norms_are_left_alone(function):
    fired, launched = fused(function, *latent_arguments(5), tolerance=1e-2)
    assert not fired and "dual_rms_norm" not in launched


def heads(qkv, wq, wk, positions, table, k_eps=1e-6, **options):
    q, k, v = qkv.unflatten(-1, (-1, 32)).split([4, 2, 1], -2)
    q, k = ops.rms_norm(q, wq), ops.rms_norm(k, wk, eps=k_eps)
    return *ops.apply_rope(q.flatten(0, -3), k.flatten(0, -3), positions, table, **options), v * 2


def heads_by_vllms_names(qkv, wq, wk, positions, table):
    q, k = (part.unflatten(-1, (-1, 32)) for part in qkv.split([128, 64, 32], -1)[:2])
    normed = [q.new_empty(q.shape), k.new_empty(k.shape)]
    vllm.rms_norm(normed[0], q, wq, 1e-6)
    vllm.rms_norm(normed[1], k, wk, 1e-6)
    q, k = (part.flatten(1) for part in normed)
    vllm.rotary_embedding(positions, q, k, 32, table, True)
    return q, k


def head_arguments(*leading):
    table = torch.tensor(rope_table(16, 50), device=TORCH_DEVICE)
    positions = torch.tensor([7, 0, 49, 3, 4, 5], device=TORCH_DEVICE)
    return *(normal(*shape, dtype=torch.float32) for shape in ((*leading, 224), (32,), (1, 32))), positions, table


@pytest.mark.parametrize(
    ("function", "leading"),
    [(heads, (6,)), (lambda *given: heads(*given, interleaved=True), (2, 3)), (heads_by_vllms_names, (6,))],
    ids=["tokens", "batched", "vllm"],
)
def test_head_norms_and_rope_become_one_launch(function, leading):
    qkv, wq, wk, *rest = head_arguments(*leading)
    assert fused(function, qkv, wq, wk[0], *rest, tolerance=1e-5) == ({"qk_norm_rope": 1}, ["rope"])


@pytest.mark.parametrize("options", [{"k_eps": 0.5}, {"inverse": True}, {"offset": 8}], ids=str)
def test_a_rotation_that_the_fused_kernel_lacks_is_left_alone(options):
    qkv, wq, wk, *rest = head_arguments(6)
    assert fused(lambda *given: heads(*given, **options), qkv, wq, wk[0], *rest) == ({}, [*["rms_norm"] * 2, "rope"])


def block(x, weight, gain):
    """Two residual sums, of which only the second is quantized."""
    residual = x + x @ weight
    residual = ops.rms_norm(residual, gain) @ weight + residual
    return ops.quantize(ops.rms_norm(residual, gain, zero_centered=True).flatten(0, -2), format="fp8:row"), residual


def block_arguments(*leading):
    return normal(*leading, 64), normal(64, 64), normal(64)


@pytest.mark.parametrize(("leading", "dynamic"), [((5,), False), ((2, 3), True)], ids=str)
def test_a_sum_a_norm_and_a_quantizer_become_one_launch(leading, dynamic):
    fired, launched = fused(block, *block_arguments(*leading), dynamic=dynamic)
    assert (fired, launched) == ({"residual_norm": 2, "norm_quantize": 1}, ["rms_norm", "norm_and_quantize"])


@pytest.mark.parametrize("read_later", [False, True])
def test_a_term_that_is_part_of_a_larger_array_leaves_the_rest_of_it_alone(read_later):
    def layer(x, weight, gain):
        whole = x @ weight
        total = whole[1:3] + x[:2]
        return ops.quantize(ops.rms_norm(total, gain).flatten(0, 1), format="fp8:row"), total, [whole] * read_later

    assert fused(layer, *block_arguments(4, 3))[0] == {"residual_norm": 1, "norm_quantize": 1}


def test_parameters_that_need_gradients_still_fuse_and_refuse_them():
    x, weight, gain = block_arguments(5)
    with enable_fusions() as fusions:
        (_, scales, _), _ = torch.compile(block, fullgraph=True)(x, weight, torch.nn.Parameter(gain))
    assert fusions.matches["residual_norm"] and torch.equal(scales, block(x, weight, gain)[0][1])
    with pytest.raises(NotImplementedError, match="for inference"):
        scales.sum().backward()


def test_each_pass_can_be_switched_off():
    assert fused(block, *block_arguments(5), norm_quantize=False)[0] == {"residual_norm": 2}
    with pytest.raises(TypeError, match="residual_norm must be True or False"):
        enable_fusions(residual_norm="off")


def by_vllms_names(x, residual, gain):
    codes, scales = torch.empty_like(x, dtype=torch.float8_e4m3fn), x.new_empty(1, len(x), dtype=torch.float32).T
    x = x * 2
    vllm.fused_add_rms_norm(x, residual, gain, 1e-6)
    vllm.dynamic_per_token_scaled_fp8_quant(codes, x, scales, None)
    return codes, scales


def test_an_argument_that_was_overwritten_still_is():
    assert fused(by_vllms_names, normal(5, 64), normal(5, 64) + 1, normal(64)) == (
        {"norm_quantize": 1},
        ["norm_and_quantize"],
    )


def activated(x, format="fp8:128", **options):
    return ops.quantize(ops.gated_activation(x, **options).flatten(0, -2), format=format)


@pytest.mark.parametrize(
    ("shape", "options"),
    [((3, 512), {}), ((2, 2, 64), {"format": "nvfp4", "gate": "interleaved", "limit": 1.0, "alpha": 1.7, "beta": 1.0})],
    ids=["silu", "swigluoai"],
)
def test_an_activation_and_a_quantizer_become_one_launch(shape, options):
    assert fused(lambda x: activated(x, **options), normal(*shape)) == (
        {"activation_quantize": 1},
        ["activate_and_quantize"],
    )


def in_part(x):
    whole = x * 2
    ops.rms_norm(x[:2], out=whole[:2])
    return ops.quantize(whole, format="fp8:row")


LEFT_ALONE = {
    "a broadcast sum": lambda x: ops.rms_norm(x * 2 + x[0]),
    "a scaled sum": lambda x: ops.rms_norm(torch.add(x * 2, x, alpha=2)),
    "a widening sum": lambda x: ops.rms_norm(x * 2 + x.float()),
    "a sum of arguments": lambda x: ops.rms_norm(x[:2] + x[2:]),
    "a weight from the sum": lambda x: ops.rms_norm(total := x * 2 + x, total[0] * 2),
    "a norm that is also kept": lambda x: (normed := ops.rms_norm(x), ops.quantize(normed, format="fp8:row")),
    "other rows": lambda x: ops.quantize(ops.rms_norm(x).view(2, 128), format="fp8:row"),
    "part of a buffer": in_part,
    "a whole tensor's scale": lambda x: ops.quantize(ops.rms_norm(x), format="fp8:tensor"),
    "zero points": lambda x: activated(x, "int8:row:asymmetric"),
    "no gate": lambda x: ops.quantize(ops.activate(x), format="fp8:row"),
    "a capped amax": lambda x: ops.quantize(ops.gated_activation(x), format="fp8:row", max_amax=x[0, :1].float().abs()),
}


@pytest.mark.parametrize("function", LEFT_ALONE.values(), ids=LEFT_ALONE)
def test_what_one_launch_would_change_is_left_alone(function):
    assert not fused(function, normal(4, 64))[0]


class Own(CustomGraphPass):
    def __init__(self, key):
        self.key, self.calls = key, 0

    def __call__(self, graph):
        self.calls += 1

    def uuid(self):
        return self.key


def test_the_programs_own_passes_still_run_and_come_back():
    before, after = Own(None), Own(None)
    with config.patch(post_grad_custom_pre_pass=before, post_grad_custom_post_pass=after):
        enable_fusions()
        assert fused(activated, normal(3, 256))[0] == {"activation_quantize": 1}
        assert (before.calls, after.calls) == (1, 1)
        assert config.post_grad_custom_pre_pass is before


def test_the_cache_key_tells_the_switches_and_an_earlier_pass_apart():
    def compile_again(earlier=None, **switches):
        torch.compiler.reset()
        hits = counters["inductor"]["fxgraph_cache_hit"]
        with config.patch(post_grad_custom_pre_pass=earlier):
            fired, launched = fused(activated, normal(3, 256), **switches)
        return counters["inductor"]["fxgraph_cache_hit"] - hits, sum(fired.values()), len(launched)

    with fresh_cache():
        assert compile_again() == (0, 1, 1)
        assert compile_again(activation_quantize=False) == (0, 0, 2)
        assert compile_again() == (1, 1, 1)
        assert compile_again(Own("one")) == compile_again(Own("two")) == (0, 1, 1)
        assert compile_again(Own("one")) == (1, 1, 1)

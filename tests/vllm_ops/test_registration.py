"""`VllmOps` as the operators of `torch.ops._C`, `_C_cache_ops`, `_C_custom_ar` and `_moe_C`."""

import types

import pytest
import torch
from ops.harness import TORCH_DEVICE
from vectors import replay

from gemel import torch_kernels
from gemel.interop.vllm import VllmOps
from gemel.interop.vllm.operators import OPERATORS
from gemel.torch_kernels.fusion import enable_fusions

from .harness import expected, normal
from .test_names import RECORDINGS, SCHEMAS

NAMESPACES = {name: namespace for namespace, names in OPERATORS.items() for name in names}
# The smallest recording of each name.
REPLAYED = {path.stem.partition(".")[0]: path for path in sorted(RECORDINGS, key=lambda path: -path.stat().st_size)}
vllm = VllmOps(torch_kernels)


def operator(name):
    return getattr(getattr(torch.ops, NAMESPACES[name]), name)


def test_each_operator_has_vllms_types_and_declares_its_writes():
    def written(schema):
        return {each.name for each in schema.arguments if each.is_write and "Tensor" in str(each.type)}

    with vllm.register():
        pairs = [(operator(schema.name).default._schema, schema) for schema in SCHEMAS if schema.name in NAMESPACES]
    assert len(pairs) == len([name for name in NAMESPACES if "." not in name])
    for ours, theirs in pairs:
        for own, wanted in zip(ours.arguments, theirs.arguments, strict=True):
            assert own.name == wanted.name and str(own.type) in (str(wanted.type), f"Optional[{wanted.type}]")
        assert [each.type for each in ours.returns] == [each.type for each in theirs.returns]
        assert written(ours) >= written(theirs)


@pytest.mark.parametrize("name", sorted(REPLAYED.keys() & NAMESPACES))
def test_a_recording_replays_through_torch_ops(name):
    with vllm.register():
        replay.check(types.SimpleNamespace(**{name: operator(name)}), REPLAYED[name], TORCH_DEVICE)


def test_either_backend_can_be_registered_and_removed(ops):
    x, out = normal(3, 64), normal(3, 64) * 0
    with ops.register():
        torch.ops._C.rms_norm(out, x, None, epsilon=1e-6)
        with pytest.raises(RuntimeError, match="registered already"):
            vllm.register()
    torch.testing.assert_close([out], expected("rms_norm", x))
    assert not hasattr(torch.ops._C, "rms_norm")


def test_the_out_overload_takes_the_buffers():
    x, scale = normal(2, 64).bfloat16(), normal(1).abs()
    with vllm.register():
        wanted = torch.ops._C.scaled_fp4_quant(x, scale, False)
        codes, scales = map(torch.zeros_like, wanted)
        torch.ops._C.scaled_fp4_quant.out(x, scale, False, output=codes, output_scale=scales)
    torch.testing.assert_close((codes, scales), wanted)


def test_nothing_is_registered_beside_vllms_own_ops():
    with torch.library._scoped_library("_moe_C", "FRAGMENT") as library:
        library.define("moe_sum(Tensor input, Tensor! output) -> ()")
        with pytest.raises(RuntimeError, match=r"torch.ops._moe_C.moe_sum is defined already"):
            vllm.register()
    assert not hasattr(torch.ops._C, "rms_norm")


def test_code_for_vllms_operators_compiles_and_fuses():
    def layer(x, weight, scale):
        normed, codes = torch.empty_like(x), torch.empty_like(x, dtype=torch.float8_e4m3fn)
        torch.ops._C.rms_norm(normed, x, weight, 1e-6)
        torch.ops._C.static_scaled_fp8_quant(codes, normed, scale)
        return codes

    arguments = normal(3, 64).bfloat16(), normal(64).bfloat16(), normal(1).abs()
    with vllm.register(), enable_fusions() as fusions:
        assert torch.equal(torch.compile(layer, fullgraph=True)(*arguments).float(), layer(*arguments).float())
    assert fusions.matches["norm_quantize"] == 1

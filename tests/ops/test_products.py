"""What the products need of the hardware at sizes too large to interpret: shared memory, and scratch."""

import jax
import pytest
import torch

from gemel import pallas_kernels, torch_kernels
from gemel.torch_kernels import runtime

from .harness import BACKENDS
from .scratch import allocated

pytestmark = pytest.mark.no_gpu

SHARED_MEMORY = {90: 227 * 1024, 89: 99 * 1024}
TOKENS, TOP_K, HIDDEN, INNER = 2048, 8, 1024, 256


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype)


def layer_shapes(experts, tokens=TOKENS):
    weights = [((experts, 2 * INNER, HIDDEN), "bfloat16"), ((experts, HIDDEN, INNER), "bfloat16")]
    return [((tokens, HIDDEN), "bfloat16"), *weights, ((tokens, TOP_K), "float32"), ((tokens, TOP_K), "int32")]


def layer_tensors(experts, tokens=TOKENS):
    return [empty(*shape, dtype=getattr(torch, dtype)) for shape, dtype in layer_shapes(experts, tokens)]


CALLS = {
    "float32 logits": lambda: torch_kernels.skinny_matmul(empty(512, 512), empty(151936, 512), out_dtype="float32"),
    "a float32 addend": lambda: torch_kernels.skinny_matmul(
        empty(8192, 512), empty(16383, 512), empty(8192, 16383, dtype=torch.float32)
    ),
    "several tiles a program": lambda: torch_kernels.fused_experts(
        *layer_tensors(16, 8192), w2_bias=empty(16, HIDDEN, dtype=torch.float32)
    ),
    "block fp8 to float32": lambda: torch_kernels.quantized_matmul(
        *(empty(4096, 512, dtype=torch.float8_e4m3fn) for _ in range(2)),
        empty(32, 4, dtype=torch.float32),
        weight_format="fp8:128x128",
        x_format="fp8:128",
        x_scales=empty(4096, 4, dtype=torch.float32),
        out_dtype="float32",
    ),
    "few routes an expert": lambda: torch_kernels.fused_experts(*layer_tensors(32, 64)),
}


@pytest.mark.parametrize("capability", SHARED_MEMORY)
@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_triton_fits_in_shared_memory(call, capability):
    with runtime.compile_only(capability) as kernels:
        call()
    assert max(kernel.metadata.shared for kernel in kernels) <= SHARED_MEMORY[capability]


def test_older_gpus_refuse_codes_whose_offsets_would_wrap():
    shapes = [((8, 2048), "bfloat16"), ((256, 7168, 2048), "int8"), ((256, 7168, 1), "float32"), ((257,), "int32")]

    def product(x, codes, scales, offsets):
        return pallas_kernels.quantized_matmul(x, codes, scales, weight_format="int8:row", offsets=offsets)

    with pallas_kernels.targets.use("triton_simulator"), pytest.raises(ValueError, match="2 to 4 GiB"):
        jax.jit(product).lower(*(jax.ShapeDtypeStruct(*each) for each in shapes))


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("experts", [8, 1024])
def test_scratch_does_not_grow_with_the_experts(backend, experts):
    """Two rows for each route, and a little for the result and the sort."""
    rows = 2 * TOKENS * TOP_K * (INNER + HIDDEN)
    assert rows <= allocated(backend, "fused_experts", layer_shapes(experts)) <= 1.15 * rows

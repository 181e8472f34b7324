"""A token's bits, in a whole batch and in parts of it that would each have been scheduled in another way."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pytest

from cases import activation, dual_norm, latent_cache, matmul, mla, moe, norm, quantization, rope, routing
from cases.attention_inputs import E4M3, attention
from cases.case import Case, batch_invariant, edited, on_gpu
from cases.compare import rounded_once, summed_in_fp8
from cases.data import BF16, F16, F32, bits, normal
from cases.quantized_products import product
from gemel.interop.contracts import CONTRACTS

from .harness import BACKENDS, call, check, converted, numpy_array
from .test_absent_hardware import compiled_kernels

# The arguments that have a row for each token.
BY_TOKEN = {"x", "x_scales", "residual", "weights", "ids", "logits", "qkv", "positions", "slots"}
BY_TOKEN |= {"q", "q_rope", "latent", "k_rope"}
# A sum's last bit seldom shows in 16 bits, so a short part is taken from this many tokens' worth of places.
LEAST_TOKENS = 16


class Rows(NamedTuple):
    """A case whose tokens are independent, and the sizes of the parts to cut from it."""

    case: Case
    sizes: tuple

    def parts(self, arguments):
        """Each part's name, its tokens, and the arguments that it has of its own."""
        own = {name: array for name, array in arguments.items() if name in BY_TOKEN and array is not None}
        tokens = len(next(iter(own.values())))
        for size in self.sizes:
            for turn in range(-(-LEAST_TOKENS // size) if self.case.gpu else 1):
                chosen = (3 + turn * size + np.arange(size)) % tokens
                yield f"{size} tokens", chosen, {name: array[chosen] for name, array in own.items()}


class Chunks(NamedTuple):
    """A case of attention that starts with a whole prefill, and batches of that one's `(start, stop)` of queries."""

    case: Case
    batches: tuple

    def parts(self, arguments):
        """As `Rows.parts`. Each chunk is a sequence of its own, over the same pages."""
        for batch in self.batches:
            starts, stops = np.array(batch, np.int32).T
            chosen = np.concatenate([np.arange(*chunk) for chunk in batch])
            own = {
                "q": arguments["q"][chosen],
                "block_table": arguments["block_table"][[0] * len(batch)],
                "query_starts": np.cumsum([0, *stops - starts], dtype=np.int32),
                "kv_lengths": stops.copy(),
            }
            yield f"{len(chosen)} tokens of {len(batch)} sequences", chosen, own


def differences(backend, table):
    """How many elements of each part have other bits than in the whole, where any do."""
    (ops, convert), case = BACKENDS[backend], table.case
    arguments = case.build(0)
    written = {result.buffer for result in CONTRACTS[case.op](**arguments) if result}
    shared = converted({name: value for name, value in arguments.items() if name not in written}, convert)

    def run(own):
        fresh = {name: arguments[name] for name in written if name} | own
        return call(ops, case.op, shared | converted(fresh, convert))

    def of_tokens(results, chosen):
        """The first result, and that of the second which belongs to these tokens."""
        first, *others = (numpy_array(result) for result in results[:2] if result is not None)
        if case.op.endswith("rope_and_cache"):
            rows, slots = others[0].reshape(-1, *others[0].shape[2:]), arguments["slots"][chosen]
            return first, rows[slots[(slots >= 0) & (slots < len(rows))]]
        return first, *(other.T if case.op.endswith("attention") else other for other in others)

    whole, found = run({}), {}
    for name, chosen, own in table.parts(arguments):
        wanted = of_tokens(whole, chosen)
        for i, (got, want) in enumerate(zip(of_tokens(run(own), chosen), wanted, strict=True)):
            is_cache = i and case.op.endswith("rope_and_cache")
            if count := np.count_nonzero(bits(got) != bits(want if is_cache else want[chosen])):
                found[name] = found.get(name, 0) + count
    return found


def exact_sums(arguments):
    """Tensor cores truncate, which over thousands of terms passes float32's tolerance. These terms lose no bit."""
    for name, unit in (("x", 2**-2), ("weight", 2**-8)):
        arguments[name][:] = np.rint(arguments[name].astype(F32) / unit) * unit


def any_logits(arguments):
    """Sums of sixteenths' exponentials would come out alike in too many orders."""
    arguments["logits"] = normal(np.random.default_rng(0), arguments["logits"].shape, arguments["logits"].dtype)


def long_angles(arguments):
    arguments["table"] *= np.float32(0.987654321)


def latent_rope(*arguments):
    """With short mantissas, it would not matter which of a rotation's products is rounded."""
    case = edited("long_angles", latent_cache.fused(*arguments), long_angles)
    return replace(case, compare=(rounded_once, rounded_once))


def router(tokens, experts, top_k, dtype, **options):
    return edited("any_logits", routing.routed(tokens, experts, top_k, dtype, **options), any_logits)


def coded(*arguments, **options):
    """The result is float32, so that a sum's last bit shows, but the operands have no more bits than bfloat16."""
    return replace(product(*arguments, to=F32, **options), compare=(summed_in_fp8,))


def prefill(tokens, *arguments, **options):
    return attention("prefill", [(tokens, tokens), (2, 40)], *arguments, return_lse=True, **options)


def latent_prefill(tokens, *arguments, **options):
    return mla.dense("prefill", [(tokens, tokens), (2, 40)], *arguments, return_lse=True, **options)


def decodes(*positions):
    return [(position, position + 1) for position in positions]


def pinned(table, case, parts):
    return table(batch_invariant(case), parts)


FEW_CHUNKS = (decodes(290), [*decodes(0, 128), (70, 97), (190, 259)])
SMALL = [
    pinned(Rows, matmul.skinny(140, 72, 640, F32, bias_axes=1), (1, 20)),
    pinned(Rows, coded(140, 64, 512, "uint4:128:asymmetric"), (1, 20)),
    pinned(Rows, coded(140, 64, 512, "fp8:128x128", "fp8:128"), (1,)),
    pinned(Rows, moe.layer(70, 2, 4, 96, 48, F32, biases=True, shared=32), (1,)),
    pinned(Rows, router(150, 40, 4, F32), (1, 20)),
    pinned(Rows, rope.fused(40, (4, 2), 64, F32, normed=True), (1, 9)),
    pinned(Rows, latent_rope(40, 4, (32, 16), F32), (1, 9)),
    pinned(Chunks, prefill(300, (4, 2), 32, F32, max_pages=64), FEW_CHUNKS),
    pinned(Chunks, prefill(300, (3, 1), 32, BF16, window=150, soft_cap=5.0, sinks=True), FEW_CHUNKS),
    pinned(Chunks, latent_prefill(300, 1, mla.TINY, F32, max_pages=64), FEW_CHUNKS),
]

# One size for each kernel and each size of block.
ROWS, ROUTES = (1, 12, 30, 60, 120, 400), (1, 40, 70, 150)
MANY_CHUNKS = (decodes(1099), decodes(*range(0, 1100, 19)), [*decodes(0, 1024), (70, 97), (300, 777)], [(37, 1100)])
# The widths are those of Qwen3-8B, Qwen3-30B-A3B, gpt-oss and DeepSeek-V3, with fewer experts.
REAL = [
    pinned(Rows, matmul.skinny(1100, 6144, 4096, BF16, out_dtype=F32), ROWS),
    pinned(Rows, matmul.skinny(1100, 4096, 12288, BF16), ROWS),
    pinned(Rows, matmul.skinny(130, 151936, 256, BF16), (1, 60)),
    pinned(Rows, matmul.skinny(1100, 128, 2048, BF16, out_dtype=F32, bias_axes=1), ROWS),
    pinned(Rows, matmul.skinny(300, 1000, 1096, F16, out_dtype=F32), (1, 30, 60)),
    pinned(Rows, matmul.skinny(300, 1536, 576, F32), (1, 30)),
    pinned(Rows, coded(1100, 4096, 4096, "fp8:row", "fp8:row", extras=["bias"]), (1, 60, 120)),
    pinned(Rows, coded(1100, 4096, 4096, "fp8:128x128", "fp8:128"), (1, 60, 120)),
    pinned(Rows, coded(1100, 4096, 4096, "int8:row"), ROWS[:5]),
    pinned(Rows, coded(1100, 4096, 4096, "uint4:128:asymmetric"), ROWS[:5]),
    pinned(Rows, coded(1100, 4096, 4096, "nvfp4"), (1, 60)),
    pinned(Rows, moe.layer(600, 8, 32, 2048, 768, BF16, shared=768), ROUTES),
    pinned(Rows, moe.quantized(moe.roughed(600, 4, 8, 1024, 512, BF16), "fp8:128x128", "fp8:128"), (1, 60)),
    pinned(Rows, moe.quantized(moe.layer(600, 4, 16, 2880, 320, BF16, **moe.GPT_OSS), "mxfp4"), (1, 150)),
    pinned(Rows, router(2000, 128, 8, BF16, renormalize=True), (1, 300)),
    pinned(Rows, router(2000, 64, 6, F32), (1, 300)),
    pinned(Rows, rope.fused(300, (32, 8), 128, F32, normed=True), (1, 100)),
    pinned(Rows, rope.fused(300, (32, 8), 128, BF16, normed=True), (1, 100)),
    pinned(Rows, latent_rope(300, 16, (512, 64), F32), (1, 30)),
    pinned(Chunks, prefill(1100, (32, 8), 128, BF16), MANY_CHUNKS),
    pinned(Chunks, prefill(1100, (7, 1), 128, BF16, cache=E4M3), MANY_CHUNKS),
    pinned(Chunks, prefill(1100, (16, 2), 64, BF16, window=128, sinks=True), MANY_CHUNKS),
    pinned(Chunks, prefill(1100, (4, 2), 256, BF16, window=300, soft_cap=50.0), MANY_CHUNKS),
    pinned(Chunks, prefill(300, (8, 2), 128, BF16, cache="int8"), FEW_CHUNKS),
    pinned(Chunks, prefill(300, (9, 3), 64, F32, max_pages=64), FEW_CHUNKS),
    pinned(Chunks, latent_prefill(1100, 16, mla.V3, BF16), MANY_CHUNKS),
    pinned(Chunks, latent_prefill(300, 16, mla.V3, BF16, cache="fp8_g128", max_pages=64), FEW_CHUNKS),
    # These have no option. Their tiles are fixed, or change no sum.
    Rows(norm.norm("add_rms_norm", (1100, 4096), F32), (1, 60)),
    Rows(dual_norm.dual(1100, (1536, 512), F32), (1, 60)),
    Rows(activation.gated((300,), 12288, F32), (1, 60)),
    Rows(quantization.activation("fp8:128", (300, 12288)), (1, 100)),
]
TABLES = [*SMALL, *(table._replace(case=on_gpu(table.case)) for table in REAL)]


def over(tables):
    marked = [pytest.param(table, marks=[pytest.mark.gpu] * table.case.gpu, id=str(table.case)) for table in tables]
    return pytest.mark.parametrize("table", marked)


@pytest.mark.parametrize("backend", BACKENDS)
@over(TABLES)
def test_a_token_is_right_and_has_the_same_bits_in_any_batch(table, backend):
    assert differences(backend, table) == {}
    is_product = table.case.op == "skinny_matmul"
    check(edited("exact", table.case, exact_sums) if is_product else table.case, *BACKENDS[backend])


@pytest.mark.parametrize("backend", BACKENDS)
@over([Chunks(prefill(300, (16, 8), 32, F32, max_pages=64), FEW_CHUNKS[:1])])
def test_without_the_option_it_has_not(table, backend):
    assert differences(backend, table)


@pytest.mark.no_gpu
@pytest.mark.parametrize("rows", [1, 130])
def test_triton_gives_decoded_weights_to_one_instruction(rows):
    [kernel] = compiled_kernels(batch_invariant(product(rows, 256, 256, "uint4:128:asymmetric")), 90)
    assert "wgmma.mma_async" in kernel.asm["ptx"]
    assert "mma.sync" not in kernel.asm["ptx"]

"""The chunked delta rule: against transformers, split up, over long sequences, and what it allocates."""

import itertools

import numpy as np
import pytest
import torch
from transformers.models.kimi_linear.modeling_kimi_linear import chunk_kimi_delta_attention
from transformers.models.qwen3_next.modeling_qwen3_next import torch_chunk_gated_delta_rule

from cases.compare import same_bits
from cases.data import BF16, F16, F32, normal
from cases.delta_chunks import ERRORS, close_in_norm, inputs
from gemel.interop import reference

from .harness import BACKENDS, call, run
from .scratch import allocated

pytestmark = pytest.mark.parametrize("backend", BACKENDS)
each_gate = pytest.mark.parametrize("by_channel", [False, True], ids=["gated_delta_rule", "kimi_delta_attention"])
TOKENS, BY_TOKEN = 150, ("q", "k", "v", "gate", "beta")


def sequence(by_channel):
    """Its gates are weak, so that the first state still shows in the last."""
    rng = np.random.default_rng(0)
    arguments = inputs(rng, TOKENS, (1, 1), (16, 8), F32, "weak", by_channel)
    return arguments | {"state": normal(rng, (1, 1, 8, 16), F32), "slots": np.int32([0])}


@each_gate
def test_any_split_into_prefills_and_steps_gives_what_transformers_computes(backend, by_channel):
    arguments = sequence(by_channel)
    want, want_state = (chunk_kimi_delta_attention if by_channel else torch_chunk_gated_delta_rule)(
        *(torch.tensor(arguments[name])[None] for name in BY_TOKEN),
        initial_state=torch.tensor(arguments["state"]).mT,
        output_final_state=True,
        use_qk_l2norm_in_kernel=True,
    )
    for cuts in ([0, TOKENS], [0, 1, 66, 67, 69, 133, 133, TOKENS - 1, TOKENS]):
        state, parts = arguments["state"], []
        for first, end in itertools.pairwise(cuts):
            # Padded to one size, as an engine would.
            part = {name: np.roll(arguments[name], -first, 0) for name in BY_TOKEN}
            part |= {"state": state, "query_starts": np.int32([0, end - first])}
            op = "delta_step" if end - first in (1, 2) else "chunked_delta_rule"
            out, state, _ = run(backend, op, arguments | part)
            parts.append(out[: end - first])
        close_in_norm(ERRORS[F32])(np.concatenate(parts), want[0].numpy())
        close_in_norm(ERRORS[F32])(state, want_state.mT.numpy())


@each_gate
@pytest.mark.parametrize(
    ("tokens", "size", "dtype"),
    [(130, 16, BF16), *(pytest.param(2**15, 128, dtype, marks=pytest.mark.gpu) for dtype in (BF16, F32))],
    ids=str,
)
def test_strong_decay_no_decay_and_near_equal_keys_stay_accurate(backend, by_channel, tokens, size, dtype):
    """Each is a head. Keys arrive normalized, so that the reference reads the same ones."""
    rng = np.random.default_rng(0)
    q, k, v = normal(rng, (3, tokens, 3, size), F32)
    k[:, 2] = k[0, 2] + 0.03 * k[:, 2]
    k /= np.linalg.norm(k, axis=2, keepdims=True)
    gate = np.zeros((tokens, 3, size)[: 2 + by_channel], F32)
    gate[:, 0] = -80
    arguments = {"q": q.astype(dtype), "k": k.astype(dtype), "v": v.astype(dtype), "gate": gate}
    arguments |= {"beta": np.full((tokens, 3), 0.95, F32), "state": normal(rng, (1, 3, size, size), F32)}
    arguments["slots"] = np.int32([0])
    results, wanted = run(backend, "chunked_delta_rule", arguments), call(reference, "chunked_delta_rule", arguments)
    for got, want in zip(results[:2], wanted, strict=False):
        for head, allowance in enumerate((1, 1, 5)):
            close_in_norm(allowance * ERRORS[dtype])(got[:, head], want[:, head])


def test_a_bfloat16_state_is_the_float32_one_rounded_once(backend):
    """It is coarser than float16 operands, so their tolerance could not judge it."""
    rng = np.random.default_rng(0)
    arguments = inputs(rng, TOKENS, (1, 1), (16, 16), F16, "resets", by_channel=True) | {"slots": np.int32([0])}
    state = normal(rng, (1, 1, 16, 16), BF16)
    narrow, wide = (run(backend, "chunked_delta_rule", arguments | {"state": state.astype(to)}) for to in (BF16, F32))
    same_bits(narrow[0], wide[0])
    same_bits(narrow[1], wide[1].astype(BF16))


@pytest.mark.no_gpu
@pytest.mark.parametrize("tokens", [2**10, 2**15])
def test_scratch_is_a_fixed_multiple_of_the_result(backend, tokens):
    """The chunks take 4.5 times the result. No state is kept for each."""
    keys, values, gates = ((tokens, 16, 128), "bfloat16"), ((tokens, 32, 128), "bfloat16"), ((tokens, 32), "float32")
    shapes = [keys, keys, values, gates, gates, ((2, 32, 128, 128), "float32"), ((1,), "int32")]
    assert 5.5 <= allocated(backend, "chunked_delta_rule", shapes) / (tokens * 32 * 128 * 2) <= 5.55


@each_gate
def test_a_gate_of_nan_is_not_taken_for_forgetting(backend, by_channel):
    arguments = sequence(by_channel)
    arguments["gate"][70] = np.nan
    out, state, *_ = run(backend, "chunked_delta_rule", arguments | {"query_starts": np.int32([0, TOKENS])})
    assert np.isfinite(out[:64]).all() and np.isnan(out[70:]).all() and np.isnan(state).all()

"""vLLM's three names for Mamba. Nothing was recorded, so transformers' functions judge them, a sequence at a time."""

import itertools
import re

import pytest
import torch
from ops.harness import TORCH_DEVICE
from transformers.models.mamba.modeling_mamba import mamba_selective_scan, mamba_selective_state_update
from transformers.models.mamba2.modeling_mamba2 import mamba2_chunk_scan, mamba2_selective_state_update

from gemel import torch_kernels
from gemel.interop.vllm import VllmOps

from .harness import backend_calls, integers

# The last two are Python functions in vLLM, which requires D and dt_bias of the first.
SCHEMAS = [
    "selective_scan_fwd(Tensor u, Tensor! delta, Tensor A, Tensor B, Tensor C, Tensor? D, Tensor!? z,"
    " Tensor? delta_bias, bool delta_softplus, Tensor? query_start_loc, Tensor? cache_indices,"
    " Tensor? has_initial_state, Tensor! ssm_states, int null_block_id, int block_size,"
    " Tensor? block_idx_first_scheduled_token, Tensor? block_idx_last_scheduled_token, Tensor? initial_state_idx,"
    " Tensor? cu_chunk_seqlen, Tensor? last_chunk_indices) -> ()",
    "selective_state_update(Tensor! state, Tensor x, Tensor dt, Tensor A, Tensor B, Tensor C, Tensor? D=None,"
    " Tensor? dt_bias=None, Tensor? z=None, bool dt_softplus=False, Tensor? state_batch_indices=None,"
    " Tensor? dst_state_batch_indices=None, int null_block_id=0, Tensor!? out=None, Tensor? num_accepted_tokens=None,"
    " Tensor? cu_seqlens=None, bool is_blackwell=False, bool enable_stochastic_rounding=False,"
    " int cache_philox_rounds=0) -> ()",
    "mamba_chunk_scan_combined_varlen(Tensor x, Tensor dt, Tensor A, Tensor B, Tensor C, int chunk_size,"
    " Tensor cu_seqlens, Tensor cu_chunk_seqlens, Tensor last_chunk_indices, Tensor seq_idx, Tensor! out,"
    " Tensor? D=None, Tensor? z=None, Tensor? dt_bias=None, Tensor? initial_states=None, bool dt_softplus=False,"
    " float[] dt_limit=[], bool return_intermediate_states=False, ScalarType? state_dtype=None,"
    " Tensor!? final_states_out=None, Tensor? final_state_indices=None) -> Tensor?",
]
RECORDINGS = []
DIM, HEADS, SIZE, GROUPS, STATE = 6, 4, 3, 2, 4


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def normal(*shape):
    return torch.randn(shape).to(TORCH_DEVICE)


def ints(*values):
    return integers(values, torch.int32)


def expect_close(got, want):
    torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-4, equal_nan=True)


def mamba_1(tokens, *batch):
    """The first nine arguments of `selective_scan_fwd`."""
    u, delta, z = normal(3, *batch, DIM, tokens)
    b, c = normal(2, *batch, 1, STATE, tokens)
    return [u, delta, -normal(DIM, STATE).abs() / 4, b, c, normal(DIM), z, normal(DIM), True]


def scanned(terms, first, end, *, gated=True):
    """The results of some tokens from a state of zeros, and the state after them."""
    u, delta, a, b, c, skip, z, bias, _ = terms
    u, delta, z, b, c = (each[None, :, first:end] for each in (u, delta, z, b[0], c[0]))
    out, state = mamba_selective_scan(u, delta, a, b, c, skip, z if gated else None, bias, True, True)
    return out[0], state[0]


def test_a_ragged_scan_overwrites_delta_and_z_except_in_a_null_sequence(ops):
    terms, states = mamba_1(10), torch.full((4, DIM, STATE), torch.nan, device=TORCH_DEVICE)
    delta, z, wanted = terms[1].clone(), terms[6].clone(), states.clone()
    # The third sequence carries on from the second's tokens, which are null in this call.
    delta[:, :3], wanted[3] = scanned(terms, 0, 3, gated=False)
    z[:, :3], states[1] = scanned(terms, 0, 3)[0], scanned(terms, 3, 5)[1]
    (gated, wanted[1]), (plain, _) = scanned(terms, 3, 9), scanned(terms, 3, 9, gated=False)
    z[:, 5:9], delta[:, 5:9] = gated[:, 2:], plain[:, 2:]
    ops.selective_scan_fwd(*terms, ints(0, 3, 5, 9), ints(3, 0, 1), ints(0, 1, 1).bool(), states, 0, 0, *[None] * 5)
    expect_close((terms[1], terms[6], states), (delta, z, wanted))


def test_a_batched_scan_without_indices_uses_slot_0(ops):
    (u, delta, a, b, c, skip, _, bias, _), states = mamba_1(3, 2), normal(2, DIM, STATE)
    wanted = mamba_selective_scan(u, delta, a, b[:, 0], c[:, 0], skip, None, bias, True, True)
    ops.selective_scan_fwd(u, delta, a, b, c, skip, None, bias, True, None, None, None, states, 0, 0, *[None] * 5)
    expect_close((delta, states), wanted)


@pytest.mark.parametrize(
    ("pieces", "kept"),
    [
        # By slot, the tokens whose state it gets. Without pieces, the first scheduled column is ignored.
        (None, {1: (0, 2), 2: (0, 4), 4: (0, 5), 5: (5, 7), 7: (5, 8)}),
        (([0, 1, 3, 5, 7, 8], [2, 4]), {2: (0, 1), 3: (0, 3), 4: (0, 5), 6: (5, 7), 7: (5, 8)}),
    ],
)
def test_a_scan_keeps_states_for_the_prefix_cache(ops, pieces, kept):
    terms, states = mamba_1(8), normal(9, DIM, STATE)
    wanted, table = states.clone(), ints(*range(1, 9)).view(2, 4)
    for slot, tokens in kept.items():
        wanted[slot] = scanned(terms, *tokens)[1]
    lists = [None, None] if pieces is None else [ints(*each) for each in pieces]
    ops.selective_scan_fwd(*terms, ints(0, 5, 8), table, None, states, 0, 2, ints(1, 1), ints(3, 2), ints(0, 3), *lists)
    expect_close(states, wanted)


def test_a_mamba_1_update_has_no_axis_of_heads_or_groups(ops):
    (x, dt, z, out), (b, c), (skip, bias) = normal(4, 2, DIM), normal(2, 2, STATE), normal(2, DIM)
    a, states = -normal(DIM, STATE).abs(), normal(2, DIM, STATE)
    wanted = states.clone()
    result = mamba_selective_state_update(wanted, x, dt, a, b, c, skip, bias, True, z)
    ops.selective_state_update(states, x, dt, a, b, c, skip, bias, z, True, out=out)
    expect_close((out, states), (result, wanted))


def mamba_2(tokens):
    """`x`, `dt`, `A`, `B`, `C`, `D` and `dt_bias`."""
    b, c = normal(2, tokens, GROUPS, STATE)
    return normal(tokens, HEADS, SIZE), normal(tokens, HEADS), -normal(HEADS).abs() / 8, b, c, *normal(2, HEADS)


def broadcast(x, dt, a, b, c, skip, bias):
    """As Mamba-2 passes them to `selective_state_update`."""
    dt, skip, bias = (each[..., None].expand(*each.shape, SIZE) for each in (dt, skip, bias))
    return x, dt, a[:, None, None].expand(HEADS, SIZE, STATE), b, c, skip, bias


def stepped(terms, token, state):
    """One token's result. `state` is overwritten."""
    x, dt, a, b, c, skip, bias = terms
    own = slice(token, token + 1)
    return mamba2_selective_state_update(state[None], x[own], dt[own], a, b[own], c[own], skip, bias, True)[0]


def test_an_update_moves_states_and_starts_a_null_one_from_zeros(ops):
    terms, states, out = broadcast(*mamba_2(4)), normal(6, HEADS, SIZE, STATE), normal(4, HEADS, SIZE)
    states[0] = torch.nan
    wanted, starts = states.clone(), [states[2].clone(), 0 * states[1], 0 * states[1], states[3].clone()]
    results = torch.stack([stepped(terms, token, state) for token, state in enumerate(starts)])
    wanted[4] = starts[0]
    ops.selective_state_update(states, *terms, None, True, ints(2, 0, -1, 3, 1), ints(4, 5, 1, 0, 1), out=out)
    expect_close((out, states), (results, wanted))


def test_a_speculative_update_stores_the_state_after_each_token(ops):
    terms, states, out = broadcast(*mamba_2(5)), normal(7, HEADS, SIZE, STATE), normal(5, HEADS, SIZE)
    wanted, results = states.clone(), []
    for source, tokens in ((3, {0: 1, 1: None, 2: 3}), (4, {3: 4, 4: 5})):
        state = states[source].clone()
        for token, slot in tokens.items():
            results.append(stepped(terms, token, state))
            if slot:
                wanted[slot] = state
    table, options = ints([1, 0, 3], [4, 5, 6]), {"num_accepted_tokens": ints(3, 0), "cu_seqlens": ints(0, 3, 5)}
    ops.selective_state_update(states, *terms, None, True, table, out=out, enable_stochastic_rounding=True, **options)
    expect_close((out, states), (torch.stack(results), wanted))


def test_an_update_passes_scalars_for_broadcasts_and_draws_a_key_for_each_call():
    names = ("x", "dt", "A", "B", "C", "D", "dt_bias")
    call = dict(zip(names, broadcast(*mamba_2(1)), strict=True)) | {"out": normal(1, HEADS, SIZE)}
    call |= {"state": normal(1, HEADS, SIZE, STATE).half(), "enable_stochastic_rounding": True}
    [(_, (_, dt, a, *_), first)], [(_, _, second)] = (backend_calls("selective_state_update", call) for _ in range(2))
    assert (dt.shape, a.shape, first["skip"].shape, first["dt_bias"].shape) == ((1, HEADS), *[(HEADS,)] * 3)
    assert first["rounding_key"] != second["rounding_key"]
    [(_, _, given)] = backend_calls("selective_state_update", call | {"rounding_key": ints(7)})
    assert given["rounding_key"] == 7


# Two sequences that share what would be a chunk of 8, around an empty one.
STARTS, CHUNK_STARTS, LIMITS = (0, 5, 5, 16), (0, 5, 8, 16), (0.2, 1.0)


def chunk_scan(ops, terms, out, **options):
    *arrays, skip, bias = terms
    lists = ints(*STARTS), ints(*CHUNK_STARTS), ints(0, 0, 2), ints(0, 2, 2)
    options = {"D": skip, "dt_bias": bias, "dt_softplus": True, "dt_limit": LIMITS} | options
    return ops.mamba_chunk_scan_combined_varlen(*arrays, options.pop("chunk_size", 8), *lists, out, **options)


def chunk_scanned(terms, first, end, state):
    x, dt, a, b, c, skip, bias = terms
    x, dt, b, c = (each[None, first:end] for each in (x, dt, b, c))
    out, state = mamba2_chunk_scan(x, dt, a, b, c, 8, skip, bias, state[None], True, LIMITS, True)
    return out[0], state[0]


def test_a_chunked_scan_gives_the_last_states_or_those_after_each_chunk(ops):
    terms, initial, out = mamba_2(16), normal(3, HEADS, SIZE, STATE), normal(16, HEADS, SIZE)
    (early, first), (_, middle), (late, last) = itertools.starmap(
        chunk_scanned, [(terms, 0, 5, initial[0]), (terms, 5, 8, initial[2]), (terms, 5, 16, initial[2])]
    )
    states = chunk_scan(ops, terms, out, initial_states=initial)
    expect_close((out, states), (torch.cat([early, late]), torch.stack([first, initial[1], last])))
    options = {"return_intermediate_states": True, "state_dtype": torch.float16}
    states = chunk_scan(ops, terms, out.zero_(), initial_states=initial, **options)
    expect_close(out, torch.cat([early, late]))
    torch.testing.assert_close(states, torch.stack([first, middle, last]).half())


def test_a_chunked_scan_writes_the_last_states_to_a_cache(ops):
    terms, cache, out = mamba_2(16), normal(3, HEADS, SIZE, STATE), normal(16, HEADS, SIZE)
    wanted = cache.clone()
    wanted[0], wanted[1] = chunk_scanned(terms, 5, 16, 0 * cache[0])[1], 0
    assert chunk_scan(ops, terms, out, final_states_out=cache, final_state_indices=ints(-1, 1, 0)) is None
    expect_close(cache, wanted)


def test_a_bad_call_is_refused_before_anything_is_written():
    ops, terms, states = VllmOps(torch_kernels), mamba_2(16), normal(16, HEADS, SIZE, STATE)
    out, first = normal(16, HEADS, SIZE), mamba_1(4)
    before = [each.clone() for each in (states, out, first[1])]

    def update(**options):
        ops.selective_state_update(states, *broadcast(*terms), **options)

    def scan(table, block_size, *columns):
        ops.selective_scan_fwd(*first, ints(0, 4), table, None, normal(2, DIM, STATE), 0, block_size, *columns)

    cached = {"final_states_out": states}
    for message, call in {
        "chunk_size must be a power of two": lambda: chunk_scan(ops, terms, out, chunk_size=6),
        "for together": lambda: chunk_scan(ops, terms, out, return_intermediate_states=True, **cached),
        "final_state_indices must be an array": lambda: chunk_scan(ops, terms, out, **cached),
        "initial_states must have shape [3,": lambda: chunk_scan(ops, terms, out, initial_states=states),
        "out must be an array": update,
        "num_accepted_tokens needs state_batch_indices": lambda: update(out=out, num_accepted_tokens=ints(1)),
        "state must be float16": lambda: update(out=out, enable_stochastic_rounding=True),
        "cache_indices must have shape [1, blocks]": lambda: scan(ints(1), 2, *[ints(0)] * 3, None, None),
        "block_size must be positive": lambda: scan(ints([1]), 0, *[ints(0)] * 3, None, None),
        "last_chunk_indices must be an array": lambda: scan(ints([1]), 2, *[ints(0)] * 3, ints(0, 4), None),
    }.items():
        with pytest.raises((TypeError, ValueError), match=re.escape(message)):
            call()
    expect_close([states, out, first[1]], before)

"""`GEMEL_CHECK_VALUES=1`: a bad index or length is named, and good ones and padding pass."""

import inspect
import os
import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import jax
import numpy as np
import pytest
import torch

from cases import CASES
from cases.data import F32
from gemel.interop import reference
from gemel.interop.contracts import CONTRACTS, values
from gemel.pallas_kernels import debugging as pallas_debugging
from gemel.torch_kernels import debugging as torch_debugging

from .harness import BACKENDS, arrays_in, converted, numpy_array

CHECKED = {"jax": pallas_debugging.checked, "torch": torch_debugging.checked}
SMALL = [case for case in CASES if not case.gpu]


def check(op, arguments):
    (bound := inspect.signature(CONTRACTS[op]).bind(**arguments)).apply_defaults()
    CONTRACTS[op](**arguments)
    values.check(op, values.outline(bound.arguments), values.indices_of(op, bound.arguments))


def ints(*entries):
    return np.array(entries, np.int32)


def write(slots, layout="NHD"):
    cache = np.zeros((3, 16, 2, 8) if layout == "NHD" else (3, 2, 16, 8), F32)
    rows = np.ones((len(slots), 2, 8), F32)
    arguments = {"k": rows, "v": rows, "k_cache": cache, "v_cache": cache.copy(), "slots": ints(*slots)}
    return "write_cache", arguments | {"layout": layout}


def attend(table=((0, 1), (2, -9)), starts=(0, 1, 3), lengths=(32, 16), **options):
    cache = np.zeros((3, 16, 1, 16), F32)
    batch = {"block_table": ints(*table), "query_starts": ints(*starts), "kv_lengths": ints(*lengths)}
    return "paged_attention", {"q": np.zeros((4, 1, 16), F32), "k_cache": cache, "v_cache": cache} | batch | options


def experts(*ids, **options):
    matrices = {"x": np.zeros((1, 8), F32), "w1": np.zeros((4, 16, 8), F32), "w2": np.zeros((4, 8, 8), F32)}
    return "fused_experts", matrices | {"weights": np.ones((1, len(ids)), F32), "ids": ints(ids)} | options


def rotate(*positions):
    q = np.zeros((len(positions), 1, 8), F32)
    return "apply_rope", {"q": q, "k": None, "positions": ints(*positions), "table": np.zeros((5, 8), F32)}


def copy(sources, destinations, counts):
    runs = {"source_offsets": ints(*sources), "destination_offsets": ints(*destinations), "counts": ints(*counts)}
    return "copy_pages", {"source": np.zeros((4, 8), F32), "destination": np.zeros((6, 8), F32)} | runs


def write_layers(*slots):
    latent, cache = np.zeros((len(slots), 2, 8), F32), np.zeros((len(slots), 3, 16, 8), F32)
    return "write_latent_cache", {"latent": latent, "k_rope": None, "cache": cache, "slots": ints(*slots)}


def forget_in_layers(state):
    held = np.zeros((2, 5, 4), np.int32)
    return "forget_rows", {"rows": ints(0), "requests": ints(0), "held": held, "states": ints(state)}


def delta(op, *slots, **options):
    q, gate, state = (np.zeros(shape, F32) for shape in ((len(slots), 1, 8), (len(slots), 1), (3, 1, 8, 8)))
    return op, {"q": q, "k": q, "v": q, "gate": gate, "beta": gate, "state": state, "slots": ints(*slots)} | options


def checkpoint(row, **options):
    return delta("chunked_delta_rule", 0, checkpoint_offsets=ints(64), checkpoint_slots=ints(row), **options)


def rotate_with_no_cache():
    qkv, weight, table = (np.zeros(shape, F32) for shape in ((1, 3, 8), 8, (5, 8)))
    arguments = {"qkv": qkv, "q_weight": weight, "k_weight": weight, "positions": ints(0), "table": table}
    return "indexed_rope_and_cache", arguments | {"q_heads": 1, "kv_heads": 1, "slots": ints(9), "index_slots": ints(9)}


def scatter(*positions):
    x, out = np.zeros((len(positions), 8), F32), np.zeros((3, 8), F32)
    return "scatter_rows", {"x": x, "positions": ints(*positions)[:, None], "out": out}


@pytest.mark.parametrize(
    "call",
    [
        write([47, -1, -1, 0]),
        write([47], "HND"),
        write([]),
        attend(),
        attend(table=((7, 1), (2, 7)), window=16),
        attend(table=((7, 1), (2, 7)), chunk_size=16),
        attend(table=((7, 7), (2, 7)), starts=(0, 0, 4)),
        experts(3, -1, 3),
        experts(5, expert_map=ints(-1, -1, 0, 1, 2, 3)),
        rotate(0, 4),
        copy([2], [4], [2]),
        write_layers([47, 0], [47, 0]),
        forget_in_layers(4),
        delta("delta_step", 0, 2, 0, first_slot=1),
        checkpoint(2),
        checkpoint(6, checkpoints=np.zeros((7, 1, 8, 8), F32)),
        rotate_with_no_cache(),
    ],
)
def test_the_last_good_value_passes(call):
    assert check(*call) is None


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (write([0, 48]), "slots[1] must be below the 48 slots of k_cache, or negative for padding, got 48"),
        (write([48, 49], "HND"), "slots[0] must be below the 48 slots of k_cache, or negative for padding, got 48. 2 "),
        (write([5, 6, 5]), "slots[2] must be unlike every earlier entry, since it is written to, got 5"),
        (attend(table=((0, 3), (2, 0))), "block_table[0, 1] must be from 0 and below the 3 pages of k_cache, got 3"),
        (attend(lengths=(32, 17)), "block_table[1, 1] must be from 0 and below the 3 pages of k_cache, got -9"),
        (attend(table=((7, 1), (2, 7)), window=17), "block_table[0, 0] must"),
        (attend(table=((7, 1), (2, 7)), chunk_size=16, chunk_lookback=1), "block_table[0, 0] must"),
        (attend(lengths=(33, 16)), "kv_lengths[0] must be from 0 to the 32 tokens that block_table has pages for"),
        (attend(lengths=(1, -1)), "kv_lengths[1] must be from 0"),
        (attend(starts=(0, 1, 5)), "query_starts[2] must be from 0 to the 4 rows of q, got 5"),
        (attend(starts=(0, 2, 1)), "query_starts[2] must be at least 0 and the entry before it, got 1"),
        (experts(0, 4), "ids[0, 1] must be below the 4 experts of w1"),
        (experts(6, expert_map=ints(-1, -1, 0, 1, 2, 3)), "ids[0, 0] must be below the 6 experts of expert_map"),
        (experts(0, expert_map=ints(0, 4)), "expert_map[1] must be below the 4 experts of w1"),
        (rotate(0, 5), "positions[1] must be from 0 and below the 5 rows of table, got 5"),
        (rotate(-1), "positions[0] must be from 0"),
        (copy([3], [0], [2]), "source_offsets[0] must be the start of a run within the 4 pages of source, got 3"),
        (write_layers([0, 1], [48, 0]), "slots[1, 0] must be below the 48 slots of cache"),
        (write_layers([0, 1], [5, 5]), "slots[1, 1] must be unlike every earlier entry"),
        (forget_in_layers(5), "states[0] must be below the 5 rows of held"),
        (delta("delta_step", 0, 1, 1, first_slot=1), "slots[2] must be unlike every earlier entry"),
        (delta("delta_step", 0, 2, 0), "slots[2] must be unlike every earlier entry"),
        (checkpoint(3), "checkpoint_slots[0] must be below the 3 slots of state"),
        (scatter(0, 4, 3), "positions[1, 0] must be below the 3 rows of out, or for padding negative or 3, got 4"),
        (scatter(3, 2, 2), "positions[2, 0] must be unlike every earlier entry"),
    ],
)
def test_the_first_bad_value_is_named(call, message):
    with pytest.raises(ValueError, match=re.escape(f"{call[0]}: {message}")):
        check(*call)


def test_what_a_sort_gives_may_be_passed_on():
    ids, rows = ints([1, -1], [-1, 0]), np.zeros((4, 4), F32)
    _, positions, _ = reference.sort_routes(ids, experts=2)
    routes, *_ = reference.align_routes(ids, experts=2, block_size=2)
    assert positions.tolist() == [[1, 4], [4, 0]] and routes[:4].tolist() == [3, 4, 0, 4]
    check("scatter_rows", {"x": rows[:2], "positions": positions, "out": rows})
    check("combine_rows", {"y": rows, "positions": positions})
    check("gather_rows", {"x": rows, "indices": routes})
    check("gather_columns", {"x": rows, "indices": routes})


@pytest.mark.parametrize("op", values.RULES)
def test_no_rule_breaks_on_any_form_of_call(op):
    """`check` stops at the first bad entry, and many cases have one, so each rule is asked alone."""
    for case in SMALL:
        if case.op == op:
            (bound := inspect.signature(CONTRACTS[op]).bind(**case.build(0))).apply_defaults()
            indices = {name: np.int64(array) for name, array in values.indices_of(op, bound.arguments).items()}
            call = SimpleNamespace(**values.outline(bound.arguments) | indices)
            for name, judge in values.RULES[op]:
                if name in indices:
                    assert judge(indices[name], call)[0].ndim == indices[name].ndim


@pytest.mark.parametrize("op", values.RULES)
def test_each_rule_passes_a_case_and_fails_it_once_spoiled(op, monkeypatch):
    """Many cases hold bad indices on purpose, so a rule is tried alone, and on zeros or padding if need be."""

    def passes(arguments):
        try:
            check(op, arguments)
        except ValueError as error:
            assert str(error).startswith(f"{op}: {rule.name}[")
            return False
        return True

    calls = [case.build(0) for case in SMALL if case.op == op]
    for rule in values.RULES[op]:
        monkeypatch.setitem(values.RULES, op, [rule, *(other._replace(judge=accept) for other in values.RULES[op])])
        given = [call for call in calls if np.size(call.get(rule.name)) > 1]
        filled = {
            fill: [call | {rule.name: np.full_like(call[rule.name], fill)} for call in given] for fill in (0, -1, 2**30)
        }
        assert any(map(passes, [*given, *filled[0], *filled[-1]])), rule.name
        assert not all(map(passes, [*filled[2**30], *filled[-1]])), rule.name


def accept(entries, call):
    return np.zeros(entries.shape, bool), ""


@pytest.mark.parametrize("op", ["paged_attention", "latent_attention", "paged_index_logits", "latent_prefill"])
def test_entries_that_are_never_read_may_hold_anything(op):
    tables = [call for case in SMALL if case.op == op and (call := case.build(0)).get("block_table") is not None]
    assert any((abs(call["block_table"]) >= 10**6).any() for call in tables)
    for call in tables:
        check(op, call)


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_checked_op_raises_before_it_writes_and_is_otherwise_the_same(backend):
    ops, convert = BACKENDS[backend]
    write_cache, arguments = CHECKED[backend](ops.write_cache), converted(write([3, 48])[1], convert)
    with pytest.raises(ValueError, match=r"slots\[1\] must be below the 48"):
        write_cache(**arguments)
    with pytest.raises(TypeError, match="slots must be an array"):
        write_cache(**arguments | {"slots": [3, 48]})
    assert not numpy_array(arguments["k_cache"]).any()
    k_cache, *_ = write_cache(**arguments | {"slots": convert(ints(3, -1))})
    assert np.flatnonzero(numpy_array(k_cache).reshape(48, -1).any(1)).tolist() == [3]


@pytest.mark.parametrize("backend", BACKENDS)
def test_compiled_code_checks_each_call(backend):
    ops, convert = BACKENDS[backend]
    compiler = jax.jit if backend == "jax" else torch.compile(backend="aot_eager")
    write_cache = CHECKED[backend](ops.write_cache)
    compiled = compiler(lambda arrays: write_cache(**arrays)[0])
    assert numpy_array(compiled(converted(arrays_in(write([3, 47])[1]), convert))).sum() == 32
    with pytest.raises((ValueError, RuntimeError), match=r"slots\[1\] must be below the 48"):
        numpy_array(compiled(converted(arrays_in(write([3, 48])[1]), convert)))


@pytest.mark.gpu
def test_a_capture_is_refused():
    ops, convert = BACKENDS["torch"]
    arguments = converted(write([3])[1], convert)
    with pytest.raises(RuntimeError, match="cannot be captured"), torch.cuda.graph(torch.cuda.CUDAGraph()):
        arguments["k"].zero_()
        torch_debugging.checked(ops.write_cache)(**arguments)


SPOILED_STEP = """
import sys
import pytest
from tiny_models import Oracle, greedy, random_prompts, save_model
from gemel.models import LLM
from gemel.models.engine import scheduler

backend, folder = sys.argv[1:]
save_model(folder, num_hidden_layers=1, hidden_size=64, num_attention_heads=2, num_key_value_heads=1)
llm = LLM(folder, backend=backend, dtype="float32", max_model_len=32, max_num_seqs=1, max_num_batched_tokens=1)
with pytest.MonkeyPatch.context() as patch, pytest.raises((ValueError, RuntimeError), match=r"slots.0. must be below"):
    patch.setattr(scheduler.Pages, "take", lambda pages: len(pages.users))
    llm.generate(random_prompts(2), greedy(1))
Oracle(folder).assert_greedy(random_prompts(2), llm.generate(random_prompts(2), greedy(2)))
"""


@pytest.mark.parametrize("backend", BACKENDS)
def test_the_switch_reaches_into_a_models_step_and_the_model_outlives_the_error(backend, tmp_path):
    environment = os.environ | {values.SWITCH: "1", "GEMEL_CACHE_DIR": str(tmp_path / "cache")}
    command = [sys.executable, "-c", SPOILED_STEP, backend, str(tmp_path / "model")]
    subprocess.run(command, env=environment, cwd=Path(__file__).parents[1], check=True)
    assert not (tmp_path / "cache" / "xla").exists()


def test_another_setting_is_refused(monkeypatch):
    monkeypatch.setenv(values.SWITCH, "yes")
    with pytest.raises(ValueError, match="GEMEL_CHECK_VALUES must be 0 or 1, got 'yes'"):
        values.checks_are_on()

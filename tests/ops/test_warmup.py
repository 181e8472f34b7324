"""`warmup` compiles once for each key, and leaves nothing for a first call."""

import contextlib
import dataclasses

import numpy as np
import pytest
import triton

from cases.compare import within
from cases.data import normal
from gemel import pallas_kernels, torch_kernels
from gemel.interop import LatentConfig, reference
from gemel.interop.formats import FP8
from gemel.interop.latent_config import calls_of

from .harness import BACKENDS, call, converted, numpy_array
from .test_compilers import xla_compilations

# Sizes that no other test compiles.
CONFIG = LatentConfig(
    heads=3,
    scale=0.17,
    pages=35,
    page_size=16,
    max_pages=3,
    prefill_batches=[(7, 2)],
    decode_batches=[(2, 2)],
    context_rows=64,
    plain_size=32,
    rope_size=16,
    value_size=48,
    latent_size=80,
    fp8_cache=True,
)


@contextlib.contextmanager
def triton_compilations():
    compilations = []
    with triton.knobs.compilation.scope():
        triton.knobs.compilation.listener = lambda src, **_: compilations.append(src.name)
        yield compilations


def real_arguments(arrays, options):
    rng, tokens = np.random.default_rng(0), dict(arrays)["q"].shape[0]
    given = {"query_starts": [0, 1, tokens], "context_starts": [0, 20, 55], "kv_lengths": [20, 35]}
    given |= {"block_table": [[34, 2, 0], [7, 20, 1]], "cache_scale": [0.5], "q_scale": [0.7]}
    return dict(options) | {
        name: np.array(given[name], dtype)
        if name in given
        else normal(rng, shape, dtype, 0.1 if "weight" in name else 1)
        for name, (shape, dtype, _) in arrays
    }


@pytest.mark.parametrize(
    ("backend", "compilations"),
    [("jax", xla_compilations), pytest.param("torch", triton_compilations, marks=pytest.mark.gpu)],
    ids=["jax", "torch"],
)
def test_each_key_compiles_once_and_no_first_call_does(backend, compilations):
    ops, convert = BACKENDS[backend]
    with compilations() as cold:
        ops.warmup(CONFIG)
    assert len(cold) == len(calls_of(CONFIG)) if backend == "jax" else cold

    calls = [(op, real_arguments(arrays, options)) for op, arrays, options in calls_of(CONFIG)]
    given = [converted(arguments, convert) for _, arguments in calls]
    with compilations() as later:
        ops.warmup(dataclasses.replace(CONFIG))
        ops.warmup(dataclasses.replace(CONFIG, prefill_batches=()))
        results = [call(ops, op, arguments)[0] for (op, _), arguments in zip(calls, given, strict=True)]
    assert not later
    for (op, arguments), result in zip(calls, results, strict=True):
        within(1.5e-2, 1e-2)(numpy_array(result), call(reference, op, arguments)[0])


def test_both_ops_are_covered_with_both_kinds_of_query():
    covered = {(op, dict(arrays)["q"].dtype, "cache" in dict(arrays)) for op, arrays, _ in calls_of(CONFIG)}
    forms = [("latent_prefill", False), ("latent_prefill", True), ("latent_attention", True)]
    assert covered == {(op, dtype, cached) for op, cached in forms for dtype in ("bfloat16", FP8)}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"heads": -1}, "heads must not be negative"),
        ({"decode_batches": [4]}, r"decode_batches must hold \(tokens, sequences\)"),
        ({"dtype": "half"}, "dtype must be"),
        ({"record": "fp8_g128"}, "fp8_cache or record"),
        ({"fp8_cache": False, "record": "fp8_g128"}, "cache must have rows of 80 \\+ 16"),
        ({"value_size": 1024}, "value_weight must have heads"),
    ],
)
def test_a_bad_config_is_refused_when_it_is_made(changes, message):
    with pytest.raises(ValueError, match=message):
        dataclasses.replace(CONFIG, **changes)


@pytest.mark.parametrize("backend", [pallas_kernels, torch_kernels])
def test_only_a_config_is_taken(backend):
    with pytest.raises(TypeError, match="LatentConfig, got dict"):
        backend.warmup({"heads": 16})

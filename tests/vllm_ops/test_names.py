"""What holds for every vLLM name: its schema, its recordings, and its place in `REPLACES`."""

import inspect

import pytest
import torch
from ops.harness import TORCH_DEVICE
from vectors import replay

from gemel.interop.vllm import REPLACES, VllmOps

from . import (
    test_activation,
    test_aliases,
    test_attention,
    test_cache,
    test_collectives,
    test_convolution,
    test_core,
    test_delta_chunks,
    test_delta_steps,
    test_hadamard,
    test_index_keys,
    test_indexer,
    test_latent_cache,
    test_mamba,
    test_matmul,
    test_merging,
    test_mla,
    test_quantization,
    test_quantized_products,
    test_repacking,
    test_residency,
    test_residuals,
    test_routing,
    test_sorting,
    test_tokens,
)
from .harness import VECTORS, backend_calls, recorded_call

FAMILIES = (
    test_core,
    test_cache,
    test_merging,
    test_mla,
    test_activation,
    test_attention,
    test_index_keys,
    test_indexer,
    test_residency,
    test_residuals,
    test_convolution,
    test_delta_steps,
    test_delta_chunks,
    test_mamba,
    test_latent_cache,
    test_routing,
    test_sorting,
    test_matmul,
    test_quantization,
    test_hadamard,
    test_repacking,
    test_quantized_products,
    test_tokens,
    test_collectives,
    test_aliases,
)
SCHEMAS = [torch._C.parse_schema(schema) for family in FAMILIES for schema in family.SCHEMAS]
RECORDINGS = [path for family in FAMILIES for path in family.RECORDINGS]
# Arguments that 0.35 requires and earlier releases lack. Their defaults let calls of either form work.
ADDED_LATE = {"topk_softmax": {"is_padding": None}, "topk_sigmoid": {"routed_scaling_factor": 1.0, "is_padding": None}}
# Defaults that a schema cannot spell.
PYTHON_DEFAULTS = {"mamba_chunk_scan_combined_varlen": {"dt_limit": (0.0, float("inf"))}}
each_recording = pytest.mark.parametrize("path", RECORDINGS, ids=lambda path: path.stem)


@each_recording
def test_a_recording_replays(ops, path):
    replay.check(ops, path, TORCH_DEVICE)


def test_every_recording_is_replayed():
    assert set(VECTORS.glob("*/*.safetensors")) == set(RECORDINGS)


@pytest.mark.parametrize("schema", SCHEMAS, ids=lambda schema: schema.name)
def test_a_signature_is_vllms(schema):
    parameters = inspect.signature(getattr(VllmOps(None), schema.name)).parameters.values()
    defaults = {a.name: a.default_value if a.has_default_value() else inspect.Parameter.empty for a in schema.arguments}
    defaults |= ADDED_LATE.get(schema.name, {}) | PYTHON_DEFAULTS.get(schema.name, {})
    assert [(p.name, p.default) for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD] == [*defaults.items()]


def test_every_name_has_a_schema_and_is_listed():
    methods = {name for name in dir(VllmOps) if not name.startswith("_")} - {"register"}
    assert methods == {schema.name for schema in SCHEMAS}
    with_no_kernel = {"weak_ref_tensor", "get_cuda_view_from_cpu_tensor"}
    assert methods - with_no_kernel == {name for names in REPLACES.values() for name in names}


def test_no_family_hides_anothers_method():
    """They share one class, private helpers included."""
    names = [name for family in VllmOps.__mro__ for name in vars(family) if not name.startswith("__")]
    assert sorted(names) == sorted(set(names))


@each_recording
def test_a_name_is_listed_under_the_ops_that_it_calls(path):
    name, arguments = recorded_call(path.stem)
    called = {op for op, _, _ in backend_calls(name, arguments)}
    assert called and called <= {op for op, names in REPLACES.items() if name in names}

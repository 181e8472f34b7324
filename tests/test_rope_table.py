"""RoPE tables, against transformers and against values worked out by hand."""

import numpy as np
import pytest
import torch
from transformers import LlamaConfig
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

from gemel.interop import rope_table

ORIGINAL = {"original_max_position_embeddings": 64}
YARN = {"rope_type": "yarn", "factor": 4.0, **ORIGINAL}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, **ORIGINAL}
LONGROPE = {
    "rope_type": "longrope",
    "factor": 4.0,
    "short_factor": np.linspace(1, 2, 16).tolist(),
    "long_factor": np.linspace(1, 9, 16).tolist(),
    **ORIGINAL,
}


def frequencies(table):
    cosines, sines = np.split(table[1].astype(np.float64), 2)
    return np.arctan2(sines, cosines)


@pytest.mark.parametrize("rows", [64, 256])
@pytest.mark.parametrize(
    "scaling",
    [
        {"rope_type": "default"},
        {"rope_type": "linear", "factor": 2.5},
        {"rope_type": "dynamic", "factor": 2.0},
        LLAMA3,
        YARN,
        {**YARN, "truncate": False, "beta_fast": 4, "beta_slow": 0.5},
        {**YARN, "attention_factor": 0.8},
        {**YARN, "mscale": 1.0, "mscale_all_dim": 0.707},
        LONGROPE,
        {**LONGROPE, "attention_factor": 1.5},
        {"rope_type": "proportional", "partial_rotary_factor": 0.25, "factor": 2.0},
    ],
    ids=lambda scaling: scaling["rope_type"],
)
def test_tables_match_transformers(scaling, rows):
    config = LlamaConfig(head_dim=32, max_position_embeddings=256, rope_parameters={**scaling, "rope_theta": 5000.0})
    cosines, sines = LlamaRotaryEmbedding(config)(torch.zeros(1), torch.arange(rows)[None])
    table = rope_table(32, 256, base=5000, scaling=scaling, rows=rows)
    assert table.dtype == np.float32
    # One unit in the last place of a float32 angle below 256 is 1.5e-5.
    np.testing.assert_allclose(table, torch.cat([cosines[0, :, :16], sines[0, :, :16]], 1), atol=4e-5, rtol=0)


@pytest.mark.parametrize(
    ("scaling", "rows"), [(None, 100), ({"type": "linear", "factor": 2}, 200), (YARN, 256), (LLAMA3, 100)]
)
def test_a_table_covers_the_scaled_context(scaling, rows):
    assert rope_table(32, 100, scaling=scaling).shape == (rows, 32)


def test_several_linear_factors_stack():
    table = rope_table(8, 10, scaling={"type": "linear", "factor": [1, 2]})
    assert len(table) == 30
    np.testing.assert_array_equal(table[:10], rope_table(8, 10))
    np.testing.assert_array_equal(table[10::2], rope_table(8, 10))


@pytest.mark.parametrize(("options", "growth"), [({"alpha": 3}, 3), ({"factor": 2, "max_trained_positions": 25}, 7)])
def test_dynamic_scaling_raises_the_base(options, growth):
    table = rope_table(8, 100, scaling={"type": "dynamic", **options})
    np.testing.assert_allclose(table, rope_table(8, 100, base=10000 * growth ** (8 / 6)), atol=1e-6)


def test_yarn_ramps_from_pair_10_to_pair_23():
    scaled = rope_table(64, 4096, scaling={"type": "yarn", "factor": 2}, rows=2)
    expected = 1 - np.clip((np.arange(32) - 10) / 13, 0, 1) / 2
    np.testing.assert_allclose(frequencies(scaled) / frequencies(rope_table(64, 2)), expected, rtol=1e-5)


def test_llama3_with_equal_factors_is_a_step():
    plain = frequencies(rope_table(32, 2))
    scaled = frequencies(rope_table(32, 2, scaling={**LLAMA3, "low_freq_factor": 4.0}))
    np.testing.assert_allclose(scaled, np.where(64 * plain / (2 * np.pi) > 4, plain, plain / 8), rtol=1e-5)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"scaling": {"rope_type": "spiral"}}, "kind must be one of .*yarn.*'spiral'"),
        ({"scaling": {"type": "linear"}}, "linear needs a positive factor"),
        ({"scaling": {**LLAMA3, "factor": "8"}}, "llama3 needs a positive factor"),
        ({"scaling": {**LONGROPE, "short_factor": [1]}}, "short_factor of 16"),
        ({"rotary_size": 7}, "rotary_size must be even"),
        ({"max_positions": 0}, "max_positions must be a positive"),
        ({"base": 0}, "base must be"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        rope_table(**{"rotary_size": 32, "max_positions": 8, **arguments})


def test_a_configs_parameters_bring_their_base():
    parameters = {"rope_type": "default", "rope_theta": 100.0}
    np.testing.assert_allclose(rope_table(4, 2, scaling=parameters)[1, 2:], np.sin([1, 0.1]), rtol=1e-6)
    np.testing.assert_allclose(rope_table(4, 2, base=25, scaling=parameters)[1, 2:], np.sin([1, 0.2]), rtol=1e-6)
    np.testing.assert_allclose(rope_table(4, 2)[1, 2:], np.sin([1, 0.01]), rtol=1e-6)

"""Layers that keep a state in place of a cache: Mamba, the gated delta rule and Kimi delta attention."""

from .convolution import causal_conv
from .delta_chunks import chunked_delta_rule, prepare_delta_chunks, walk_delta_chunks
from .delta_steps import delta_step
from .gated_norm import gated_rms_norm
from .gating import delta_gates
from .mamba import chunked_scan, selective_scan, selective_step

__all__ = [
    "causal_conv",
    "chunked_delta_rule",
    "chunked_scan",
    "delta_gates",
    "delta_step",
    "gated_rms_norm",
    "prepare_delta_chunks",
    "selective_scan",
    "selective_step",
    "walk_delta_chunks",
]

"""Gemel's attention and expert layer inside the models of Hugging Face's transformers."""

import functools

from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.moe import ExpertsInterface

from ..contracts import Ops, expect_torch_backend
from .attention import attend, make_mask
from .experts import run_experts


def register(backend: Ops) -> None:
    """Add "gemel" as an `attn_implementation` and an `experts_implementation`.

    Args:
        backend: `torch_kernels`, or `for_torch(pallas_kernels)`. A later call replaces it, in loaded models too.

    Example:
        >>> register(torch_kernels)
        >>> AutoModelForCausalLM.from_pretrained(name, attn_implementation="gemel", experts_implementation="gemel")
    """
    expect_torch_backend(backend)
    AttentionInterface.register("gemel", functools.partial(attend, backend))
    AttentionMaskInterface.register("gemel", make_mask)
    ExpertsInterface.register("gemel", functools.partial(run_experts, backend))


__all__ = ["register"]

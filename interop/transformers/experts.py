"""transformers' expert modules, as `fused_experts`."""

import contextlib
import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .. import reference
from ..contracts import Ops
from ..contracts.activation import Formula, formula


def run_experts(backend: Ops, module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    """The module's result for `[tokens, hidden]`. Its weights are read where they are."""
    if not hasattr(module, "_gemel_activation"):
        _recognise_activation(module)
    first = "gate_up_proj" if module.has_gate else "up_proj"
    w1, w2 = (each.mT if module.is_transposed else each for each in (getattr(module, first), module.down_proj))
    biases = {"w1_bias": getattr(module, f"{first}_bias"), "w2_bias": module.down_proj_bias} if module.has_bias else {}
    x, weights = hidden_states.to(w1.dtype), top_k_weights.float()
    out = backend.fused_experts(x, w1, w2, weights, top_k_index, **biases, **module._gemel_activation)
    return out.to(hidden_states.dtype)


@torch.compiler.disable
def _recognise_activation(module: Any) -> None:
    """Each model spells its activation in code, so it is known by its values."""
    # A row of small values tells the two GELUs apart, and one of large values passes any limit.
    probe = (np.random.default_rng(0).standard_normal((2, 1024)) * [[1], [1000]]).astype(np.float32)
    with torch.no_grad():
        given = torch.tensor(probe, device=module.down_proj.device)
        wanted = (module._apply_gate if module.has_gate else module.act_fn)(given).cpu().numpy()
    for candidate in _candidates(module):
        if np.allclose(_apply(candidate, probe), wanted, rtol=1e-5, atol=np.array([[1e-5], [1e-2]])):
            module._gemel_activation = candidate._asdict()
            return
    raise NotImplementedError(f"Gemel's expert layer does not have the activation of {type(module).__name__}")


def _candidates(module: Any) -> Iterator[Formula]:
    def values_of(name: str, default: float | None) -> list[Any]:
        found = (value for key, value in vars(module).items() if key.endswith(name) and isinstance(value, int | float))
        return [default, *(value for value in found if np.isfinite(value))]

    activations = ("silu", "gelu", "gelu_tanh", "relu2", "swiglustep")
    gates = ("first", "interleaved") if module.has_gate else (None,)
    options: Any
    for options in itertools.product(activations, gates, values_of("limit", None), values_of("alpha", 1), (0, 1)):
        with contextlib.suppress(ValueError):
            yield formula(*options)


def _apply(candidate: Formula, x: Any) -> Any:
    if candidate.gate is None:
        return reference.activate(x, activation=candidate.activation, limit=candidate.limit, alpha=candidate.alpha)
    return reference.gated_activation(x, **candidate._asdict())

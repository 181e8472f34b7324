"""`ModelOps` in PyTorch."""

from typing import Any

import torch

from ... import torch_kernels
from ...interop.contracts import Ops
from ..layers.ops import ModelOps


def _soft_cap(x: torch.Tensor, cap: float) -> torch.Tensor:
    return (x.float() / cap).tanh_().mul_(cap).to(x.dtype)


def _sigmoid_gate(x: torch.Tensor, gate: torch.Tensor) -> torch.Tensor:
    return x * gate.sigmoid()


def _take_along_rows(x: torch.Tensor, indices: torch.Tensor) -> torch.Tensor:
    return x.gather(1, indices.long())


def _assign(x: torch.Tensor, index: Any, values: torch.Tensor) -> torch.Tensor:
    x[index] = values
    return x


def _tally(ids: torch.Tensor, ends: torch.Tensor, width: int) -> torch.Tensor:
    columns = torch.arange(ids.shape[1], device=ids.device)
    counted = columns < ends[:, None]
    # The others add zeros, spread out so that they do not queue at one address.
    spread = torch.where(counted, ids, columns % width)
    return ids.new_zeros(len(ids), width, dtype=torch.float32).scatter_add_(1, spread, counted.float())


def _arange(count: int, like: torch.Tensor) -> torch.Tensor:
    return torch.arange(count, dtype=torch.int32, device=like.device)


def _row_peaks(x: torch.Tensor) -> torch.Tensor:
    return x.amax(1, keepdim=True)


def model_ops(kernels: Ops = torch_kernels, *, on_gpu: bool, batch_invariant: bool = False) -> ModelOps:
    """What an architecture calls in this framework."""
    return ModelOps(
        kernels,
        on_gpu,
        matmul=torch.nn.functional.linear,
        einsum=torch.einsum,
        multiply=torch.mul,
        where=torch.where,
        hstack=torch.hstack,
        take_along_rows=_take_along_rows,
        trace_once=lambda layer: layer,
        soft_cap=_soft_cap,
        sigmoid_gate=_sigmoid_gate,
        assign=_assign,
        in_float32=torch.Tensor.float,
        row_peaks=_row_peaks,
        tally=_tally,
        arange=_arange,
        batch_invariant=batch_invariant,
    )

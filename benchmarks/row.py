"""A row: an op at a real model's shape in bfloat16, with the bytes and FLOPs that it cannot avoid."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from gemel.interop.contracts import Ops

from .peer import Call

TOKENS = (1, 64, 8192)
PAGE_SIZE = 16


@dataclasses.dataclass(frozen=True)
class Row:
    """Every function here that takes the op's arguments takes them by name: the arrays, and `options`.

    Attributes:
        build: draws a fresh set of the arrays on torch's default device.
        plain: takes a `Framework` first. Run eagerly in torch, it also judges every contender's result.
        peer: returns vLLM's call, if it has one.
        composed: for a row of several ops. It takes the backend first.
        updates: the argument, or None, that each of its first results updates.
        without: contenders that cannot run at this size.
        settled: maps a list of results to the part of them that is specified, before they are compared.
        peer_error: the relative error allowed to a peer whose arithmetic is coarser than bfloat16.
    """

    family: str
    op: str
    shape: str
    build: Callable[[], dict[str, Tensor]]
    bytes: int
    plain: Callable[..., Any]
    peer: Callable[..., Call] | None = None
    flops: int = 0
    options: dict[str, Any] = dataclasses.field(default_factory=dict)
    label: str | None = None
    max_calls: int = 48
    composed: Callable[..., Any] | None = None
    updates: tuple[str | None, ...] = ()
    without: tuple[str, ...] = ()
    settled: Callable[[list[Tensor]], list[Tensor]] = list
    peer_error: float | None = None

    @property
    def group(self) -> str:
        return self.label or self.op

    @property
    def name(self) -> str:
        return f"{self.group}, {self.shape}"

    @property
    def is_compute_bound(self) -> bool:
        return is_compute_bound(self.flops, self.bytes)

    @property
    def calls(self) -> int:
        """Enough that the fixed cost of a replay is small beside them."""
        return min(max(2**30 // self.bytes, 6), self.max_calls)

    def run(self, backend: Ops, /, **arrays: Any) -> Any:
        """Call Gemel."""
        if self.composed:
            return self.composed(backend, **arrays, **self.options)
        return getattr(backend, self.op)(**arrays, **self.options)


def is_compute_bound(flops: int, bytes: int) -> bool:
    """Hopper does some 200 FLOPs in the time that it moves a byte."""
    return flops > 200 * bytes


def normal(*shape: int) -> Tensor:
    return torch.randn(shape, dtype=torch.bfloat16)

"""vLLM's ops that several devices run together. A process group stands in for its handles and staging buffers."""

from typing import Any

import torch.distributed as dist
from torch import Tensor

from ..contracts import COLLECTIVES, Ops
from ..contracts.checks import FLOATS, expect, expect_writable
from .family import Family

REPLACES = {
    "all_reduce": ("all_reduce",),
    "all_gather": ("custom_all_gather", "mnnvl_lamport_all_gather"),
    "reduce_scatter": ("custom_reduce_scatter", "mnnvl_lamport_reduce_scatter", "mnnvl_multimem_reduce_scatter"),
    "sharded_qk_norm": ("minimax_allreduce_rms_qk",),
}


class CollectiveOps(Family):
    def __init__(self, backend: Ops, *, group: dist.ProcessGroup | None = None) -> None:
        super().__init__(backend)
        self._group = group

    def all_reduce(self, fa: int, inp: Tensor, out: Tensor, reg_buffer: int, reg_buffer_sz_bytes: int) -> None:
        """Write into `out` the sum of the ranks' `inp`."""
        self._exchange("all_reduce", inp, out)

    def custom_all_gather(self, fa: int, inp: Tensor, out: Tensor, reg_buffer: int, reg_buffer_sz_bytes: int) -> None:
        """Write into `out` the ranks' `inp`, joined along axis 0."""
        self._exchange("all_gather", inp, out)

    def mnnvl_lamport_all_gather(
        self,
        fa: int,
        inp: Tensor,
        out: Tensor,
        local_buffer: int,
        multicast_buffer: int,
        epoch_buffer: int,
        stage_sz_bytes: int,
    ) -> None:
        """As `custom_all_gather`."""
        self._exchange("all_gather", inp, out)

    def custom_reduce_scatter(
        self, fa: int, inp: Tensor, out: Tensor, reg_buffer: int, reg_buffer_sz_bytes: int
    ) -> None:
        """Write into `out` this rank's share of the rows of the sum of the ranks' `inp`."""
        self._exchange("reduce_scatter", inp, out)

    def mnnvl_lamport_reduce_scatter(
        self, fa: int, inp: Tensor, out: Tensor, local_buffer: int, epoch_buffer: int, stage_sz_bytes: int
    ) -> None:
        """As `custom_reduce_scatter`."""
        self._exchange("reduce_scatter", inp, out)

    def mnnvl_multimem_reduce_scatter(
        self,
        fa: int,
        inp: Tensor,
        out: Tensor,
        local_buffer: int,
        multicast_buffer: int,
        stage_sz_bytes: int,
        block_limit: int,
    ) -> None:
        """As `custom_reduce_scatter`."""
        self._exchange("reduce_scatter", inp, out)

    def minimax_allreduce_rms_qk(
        self,
        qkv: Tensor,
        norm_weight_q: Tensor,
        norm_weight_k: Tensor,
        workspace: Tensor,
        q_size: int,
        kv_size: int,
        rank: int,
        nranks: int,
        eps: float,
    ) -> tuple[Tensor, Tensor]:
        """Return this rank's queries and keys, each normed over all the heads on all the ranks."""
        op, group = self._collective("sharded_qk_norm")
        if (rank, nranks) != (group.rank(), group.size()):
            raise ValueError(
                f"rank and nranks must be the group's, {group.rank()} and {group.size()}, got {rank} and {nranks}"
            )
        expect("qkv", qkv, ("tokens", q_size + 2 * kv_size), FLOATS)
        expect("norm_weight_q", norm_weight_q, (q_size,), FLOATS)
        expect("norm_weight_k", norm_weight_k, (kv_size,), FLOATS)
        return op(qkv, norm_weight_q, norm_weight_k, group=group, eps=eps)

    def _exchange(self, name: str, inp: Tensor, out: Tensor) -> None:
        op, group = self._collective(name)
        [result] = COLLECTIVES[name](inp, group=group.size())
        assert result is not None
        expect("out", out, result.shape, (result.dtype,))
        expect_writable("out", out)
        out.copy_(op(inp, group=group))

    def _collective(self, name: str) -> tuple[Any, dist.ProcessGroup]:
        """The backend's op, and the group to run it over."""
        if not hasattr(self.backend, name):
            raise NotImplementedError(f"{name} crosses no bridge, since JAX has no process group: use torch_kernels")
        if (group := self._group or dist.group.WORLD) is None:
            raise RuntimeError(f"{name} needs a process group: call torch.distributed.init_process_group first")
        return getattr(self.backend, name), group

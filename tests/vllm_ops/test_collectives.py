"""vLLM's ops that several devices run together. `tests/collectives` runs them in several processes."""

import pytest
import torch

from gemel import pallas_kernels, torch_kernels
from gemel.interop import for_torch
from gemel.interop.vllm import VllmOps

SCHEMAS = [
    *(
        f"{name}(int fa, Tensor inp, Tensor! out, int reg_buffer, int reg_buffer_sz_bytes) -> ()"
        for name in ("all_reduce", "custom_all_gather", "custom_reduce_scatter")
    ),
    "minimax_allreduce_rms_qk(Tensor qkv, Tensor norm_weight_q, Tensor norm_weight_k, Tensor workspace, int q_size,"
    " int kv_size, int rank, int nranks, float eps) -> (Tensor, Tensor)",
    "mnnvl_lamport_all_gather(int fa, Tensor inp, Tensor! out, int local_buffer, int multicast_buffer,"
    " int epoch_buffer, int stage_sz_bytes) -> ()",
    "mnnvl_lamport_reduce_scatter(int fa, Tensor inp, Tensor! out, int local_buffer, int epoch_buffer,"
    " int stage_sz_bytes) -> ()",
    "mnnvl_multimem_reduce_scatter(int fa, Tensor inp, Tensor! out, int local_buffer, int multicast_buffer,"
    " int stage_sz_bytes, int block_limit) -> ()",
]
RECORDINGS = []


def test_a_collective_says_what_it_lacks():
    arguments = 0, torch.ones(2), torch.ones(2), 0, 0
    with pytest.raises(RuntimeError, match="init_process_group first"):
        VllmOps(torch_kernels).all_reduce(*arguments)
    with pytest.raises(NotImplementedError, match="use torch_kernels"):
        VllmOps(for_torch(pallas_kernels)).all_reduce(*arguments)

"""Makes the table's calls as one of four processes over gloo, and pickles this rank's results into a folder."""

import datetime
import pickle
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import torch
import torch.distributed as dist

from gemel import torch_kernels
from gemel.interop.contracts.checks import dtype_name
from gemel.interop.vllm import REPLACES, VllmOps

from .table import BAD_CALLS, CALLS, SIZES, outcome


def tensor(array):
    """It keeps the array's strides."""
    return torch.from_numpy(array.view(f"int{8 * array.itemsize}")).view(getattr(torch, array.dtype.name))


def array(tensor):
    return tensor.view(getattr(torch, f"int{8 * tensor.itemsize}")).cpu().numpy().view(dtype_name(tensor))


def run(call, group):
    given = call.arrays(group.rank(), group.size())
    results = getattr(torch_kernels, call.op)(*map(tensor, given), group=group, **dict(call.options))
    for after, before in zip(given, call.arrays(group.rank(), group.size()), strict=True):
        assert after.tobytes() == before.tobytes()
    return [array(result) for result in (results if isinstance(results, tuple) else [results])]


def run_as_vllm(name, call, group):
    """Through `torch.ops`, with zeros for the handles and addresses."""
    x, *weights = map(tensor, call.arrays(group.rank(), group.size()))
    with VllmOps(torch_kernels, group=None if group is dist.group.WORLD else group).register():
        if weights:
            sizes = *map(len, weights), group.rank(), group.size()
            op = getattr(torch.ops._C, name)
            assert "rank and nranks must be the group's" in str(outcome(op, x, *weights, x, *sizes[:3], 8, 1e-6))
            return [array(result) for result in op(x, *weights, x, *sizes, 1e-6)]
        op = getattr(torch.ops._C_custom_ar, name).default
        out, unused = tensor(np.zeros_like(run(call, group)[0])), [0] * (len(op._schema.arguments) - 3)
        assert "out must have shape" in str(outcome(op, 0, x, out[None], *unused))
        op(0, x, out, *unused)
        return [array(out)]


def bytes_received(elements):
    """By each exchange of a float32 `all_reduce`, this rank's own share included."""
    with (
        mock.patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as scatters,
        mock.patch.object(dist, "all_gather_into_tensor", wraps=dist.all_gather_into_tensor) as gathers,
    ):
        torch_kernels.all_reduce(torch.ones(elements), group=dist.group.WORLD)
    return [each.args[0].nbytes for each in scatters.call_args_list + gathers.call_args_list]


def main(folder, rank):
    timeout = datetime.timedelta(minutes=5)
    dist.init_process_group("gloo", f"file://{folder}/store", timeout, world_size=4, rank=rank)
    found = {"small": bytes_received(8), "large": bytes_received(2**18)}
    for ranks in SIZES:
        # The last ranks, so that a rank in the group is not its rank in the world.
        group = dist.group.WORLD if ranks == 4 else dist.new_group(range(4 - ranks, 4), timeout)
        if rank < 4 - ranks:
            continue
        found |= {(str(call), ranks): outcome(run, call, group) for call in CALLS + BAD_CALLS}
        for op, call in {call.op: call for call in reversed(CALLS)}.items():
            found |= {(name, ranks): run_as_vllm(name, call, group) for name in REPLACES[op]}
    dist.destroy_process_group()
    Path(folder, str(rank)).write_bytes(pickle.dumps(found))


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))

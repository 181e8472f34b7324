"""Makes the table's calls on four CPU devices, and pickles each rank's results into a folder."""

import pickle
import re
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

from gemel import pallas_kernels

from .table import BAD_CALLS, CALLS, SIZES, outcome


def over_mesh(function, ranks, out_specs, check_vma=True):
    """`function` of one rank's arrays, as a function of all the ranks' stacked."""
    mesh = jax.make_mesh((ranks,), ("ranks",), (jax.sharding.AxisType.Auto,), devices=jax.devices()[:ranks])
    options = {"mesh": mesh, "in_specs": jax.P("ranks"), "out_specs": out_specs, "check_vma": check_vma}
    return jax.jit(jax.shard_map(lambda *arrays: function(*(array[0] for array in arrays)), **options))


def run(call, ranks):
    def on_rank(*arrays):
        results = getattr(pallas_kernels, call.op)(*arrays, group="ranks", **dict(call.options))
        return [result[None] for result in jax.tree.leaves(results)]

    # Users' `shard_map` checks what varies, by default. Half of the groups go without.
    results = over_mesh(on_rank, ranks, jax.P("ranks"), ranks % 2 == 0)(*map(np.stack, call.by_argument(ranks)))
    return [[np.asarray(result)[rank] for result in results] for rank in range(ranks)]


def between_casts(size):
    """A bfloat16 sum of float32 terms that is widened again, and its exchanges. JAX checks that it is replicated."""

    def summed(x):
        return pallas_kernels.all_reduce(x.astype(jnp.bfloat16), group="ranks").astype(jnp.float32)

    x = np.repeat(np.float32([[1 + 2**-8], [2**-9], [2**-8], [2**-8]]), size, 1)
    program = over_mesh(summed, 4, jax.P()).lower(x)
    return np.unique(program.compile()(x)), re.findall(r"stablehlo\.(all_\w+)", program.as_text())


def kernels_in_a_users_shard_map():
    """Ops of a varying and a replicated operand, and of replicated ones alone."""

    def normed(x):
        weight = pallas_kernels.rms_norm(pallas_kernels.all_reduce(x[0], group="ranks"))
        return pallas_kernels.rms_norm(x, weight)[None], weight

    x = np.random.default_rng(0).standard_normal((4, 3, 64), np.float32)
    results = jax.device_get(over_mesh(normed, 4, (jax.P("ranks"), jax.P()))(x))
    # JAX must know that the first result varies.
    return x, results, outcome(over_mesh(normed, 4, jax.P()), x)


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 4)
    found = {(str(call), ranks): outcome(run, call, ranks) for call in CALLS + BAD_CALLS for ranks in SIZES}
    found |= {"small": between_casts(8), "large": between_casts(2**18), "kernels": kernels_in_a_users_shard_map()}
    Path(sys.argv[1], "jax").write_bytes(pickle.dumps(found))

"""Several JAX devices as the ranks of one model: in one process, or in all those of `jax.distributed`."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding
from numpy.typing import NDArray

from .base import Device
from .jax_device import JaxDevice
from .step import Held

AXIS = "ranks"


class MeshDevice(JaxDevice):
    """See `Device`. What `each_rank` makes is the ranks' arrays end to end along the first axis.

    That is so even where they are equal. Every other array is replicated.
    """

    group = AXIS

    def __init__(self, ranks: int) -> None:
        super().__init__()
        handles = _choose_devices(ranks)
        self._own = {
            rank: JaxDevice(handle=handle) for rank, handle in enumerate(handles) if handle in jax.local_devices()
        }
        self.mesh = Mesh(np.array(handles), (AXIS,), axis_types=(AxisType.Auto,))
        self.handle, self.placement = next(iter(self._own.values())).handle, NamedSharding(self.mesh, jax.P())

    def each_rank[T](self, make: Callable[[Device, int], T]) -> T:
        def join(*shares: jax.Array) -> jax.Array:
            shape = (self.mesh.size * len(shares[0]), *shares[0].shape[1:])
            return jax.make_array_from_single_device_arrays(shape, NamedSharding(self.mesh, jax.P(AXIS)), list(shares))

        return jax.tree.map(join, *(make(device, rank) for rank, device in self._own.items()))

    def least(self, value: int) -> int:
        # In two halves, since JAX's integers have 32 bits.
        halves = self.each_rank(lambda device, _: device.put(np.array([value], np.int64).view(np.int32)))
        return int(self.get(jax.jit(jnp.copy, out_shardings=self.placement)(halves)).view(np.int64).min())

    def free_bytes(self) -> int | None:
        free = [size for device in self._own.values() if (size := device.free_bytes()) is not None]
        return self.least(min(free)) if free else None

    def put(self, array: NDArray[Any]) -> jax.Array:
        return jax.make_array_from_callback(array.shape, self.placement, lambda _: array).block_until_ready()

    def spread(self, run: Callable[..., Any]) -> Callable[..., Any]:
        return over_ranks(run, self.mesh)


def over_ranks(run: Callable[..., Any], mesh: Any) -> Callable[..., Any]:
    """A rank's function from `(params, held, packed)` to `(held, results)`, as one of the whole mesh."""
    own, common = jax.P(AXIS), jax.P()
    held = Held(*[common] * len(Held._fields))._replace(caches=own)  # type: ignore[arg-type]
    # The jit keeps constants inside: XLA crashes on an empty one that is passed in, such as a whole slice's indices.
    inner = jax.jit(run)
    return jax.shard_map(inner, mesh=mesh, in_specs=(own, held, common), out_specs=(held, common), check_vma=False)


def _choose_devices(ranks: int) -> list[Any]:
    """A process with enough devices runs a model of its own."""
    if ranks <= (local := jax.local_device_count()):
        return jax.local_devices()[:ranks]
    if ranks == jax.device_count():
        return jax.devices()
    if jax.process_count() > 1:
        wanted = f"at most this process's {local} devices, or all {jax.device_count()} of jax.distributed"
    else:
        wanted = f"at most the {local} devices that JAX sees (for more hosts, call jax.distributed.initialize first)"
    raise ValueError(f"tensor_parallel_size must be {wanted}, got {ranks}")

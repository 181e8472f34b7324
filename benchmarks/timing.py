"""One way to time both frameworks.

A contender's calls, each on its own inputs, are replayed as one CUDA graph or one XLA executable between two events.
The stream is held busy while the host queues them, so no host time is counted, and L2 is swept first, so every input
comes from main memory.
"""

import functools
import gc
import itertools
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import torch
from jax.experimental.buffer_callback import buffer_callback

type Arguments = dict[str, Any]
type Buffers = Sequence[str | None]

_REPEATS = 9
_HOLD_CYCLES = 12_000_000  # about 6 ms


def median_us(replay: Callable[[], object], stream: torch.cuda.Stream) -> float:
    """The device time of the work that `replay` queues on `stream`."""
    sweep = torch.zeros(4 * torch.cuda.get_device_properties().L2_cache_size, dtype=torch.uint8, device="cuda")
    times: list[float] = []
    hold = _HOLD_CYCLES
    while len(times) < _REPEATS:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            torch.cuda._sleep(hold)
            sweep.view(torch.float32).amax()
        start.record(stream)
        replay()
        time.sleep(0.003)  # XLA may queue from another thread
        end.record(stream)
        queued_in_time = not start.query()
        end.synchronize()
        if queued_in_time:
            times.append(start.elapsed_time(end) * 1e3)
        elif (hold := 2 * hold) > 64 * _HOLD_CYCLES:
            raise RuntimeError("the host waits for the device during a replay, so it cannot be timed")
    return statistics.median(times)


def time_torch(calls: Sequence[Callable[[], object]]) -> float:
    """Microseconds a call. The first must have run once, so that nothing compiles during capture."""
    graph = torch.cuda.CUDAGraph()
    # A capture fails if an old graph is collected during it, or by default if one of XLA's threads calls the driver.
    gc.collect()
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        # Results are kept, or every call would write to the same cached lines.
        kept = [call() for call in calls]
    graph.replay()
    return median_us(graph.replay, torch.cuda.current_stream()) / len(kept)


class JaxReplay:
    """A compiled function over each of `sets` in turn. `buffers` names what its first results update."""

    def __init__(self, executable: jax.stages.Compiled, sets: Sequence[Arguments], buffers: Buffers) -> None:
        self._executable, self._buffers = executable, buffers
        self._written, self._read = _split(sets, buffers)

    @staticmethod
    def compile(function: Callable[..., Any], sets: Sequence[Arguments], buffers: Buffers) -> jax.stages.Compiled:
        """One executable for sets of these shapes."""

        def in_turn(written: list[Arguments], read: list[Arguments]) -> tuple[list[Arguments], list[list[jax.Array]]]:
            returned: list[list[jax.Array]] = []
            for arguments in map(dict.__or__, written, read):
                if returned:
                    # Each call waits for the one before, as in a graph captured from a stream.
                    arguments, returned[-1] = jax.lax.optimization_barrier((arguments, returned[-1]))
                returned.append(jax.tree.leaves(function(**arguments)))
            # JAX gives a donated buffer to the first result of its shape, so those that update one go first.
            named = [list(itertools.zip_longest(buffers, each)) for each in returned]
            return [{n: a for n, a in each if n} for each in named], [[a for n, a in each if not n] for each in named]

        return jax.jit(in_turn, donate_argnums=0).lower(*_split(sets, buffers)).compile()

    def __call__(self) -> list[jax.Array]:
        """Run every call, and return the first one's results."""
        self._written, (fresh, *_) = self._executable(self._written, self._read)
        return [self._written[0][name] if name else fresh.pop(0) for name in self._buffers] + fresh

    def time(self) -> float:
        """Microseconds a call."""
        for _ in range(2):
            jax.block_until_ready(self())
        return median_us(self, xla_stream()) / len(self._read)


def _split(sets: Sequence[Arguments], buffers: Buffers) -> tuple[list[Arguments], list[Arguments]]:
    """Each set's arrays that are written, and its others."""
    written = [{name: arrays[name] for name in buffers if name} for arrays in sets]
    return written, [{name: array for name, array in arrays.items() if name not in buffers} for arrays in sets]


@functools.cache
def xla_stream() -> torch.cuda.Stream:
    """The stream on which XLA computes."""
    streams = []
    note = buffer_callback(lambda context, *_: streams.append(context.stream), jax.ShapeDtypeStruct((1,), jnp.int32))
    jax.block_until_ready(jax.jit(note)(jnp.zeros(1, jnp.int32)))
    return torch.cuda.ExternalStream(streams[0])

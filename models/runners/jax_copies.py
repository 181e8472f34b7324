"""A step's results on their way from a JAX device to the host."""

import weakref
from collections.abc import Callable
from contextlib import suppress

import jax

from .packing import Packed


class HostCopies:
    """Starts each copy early, and sees it to its end even if nobody reads it, as after a stop token.

    JAX ends a copy on one of XLA's threads, which takes the GIL. If Python is shutting down by then, it aborts.
    """

    def __init__(self) -> None:
        self._unread: dict[int, jax.Array] = {}
        weakref.finalize(self, _drop, self._unread, waits=True)  # This also runs at exit.

    def start(self, results: jax.Array) -> Callable[[], Packed]:
        """Give a function that waits for the copy. This does not wait for any step."""
        _drop(self._unread, waits=False)
        self._unread[id(results)] = results
        results.copy_to_host_async()

        def read() -> Packed:
            values = _copied(results)
            self._unread.pop(id(results), None)
            return values

        return read


def _copied(results: jax.Array) -> Packed:
    # On a CPU, `np.asarray` would go by the buffer protocol, and not wait for that thread.
    return results.__array__()


def _drop(unread: dict[int, jax.Array], *, waits: bool) -> None:
    """End the copies of the steps that have run, or of all of them. A step's error is left to its reader."""
    for key, results in list(unread.items()):
        with suppress(RuntimeError):
            if not (waits or results.is_ready()):  # type: ignore[attr-defined]
                break
            _copied(results)
        unread.pop(key, None)

"""Which target runs a call.

Inside `jax.jit` the device is unknown until the program is lowered. So every op is one primitive, whose lowering rule
picks the target and only then traces the kernel.
"""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax._src.config import _check_vma
from jax.experimental.pallas import tpu as pltpu
from jax.extend.core import Primitive
from jax.interpreters import ad, mlir
from jax.sharding import ManualAxisType
from jaxlib.mlir import ir

from ...interop.contracts.checks import Results, no_gradient
from . import ahead, chaining
from .base import Target
from .blocked import Blocked
from .mosaic import MosaicGpu
from .triton import Triton

_H100_PROCESSORS = 132
# Enough that the interpreters split keys as real devices do.
_NOMINAL_PROCESSORS = 8
_TARGETS: dict[str, Callable[[], Target]] = {
    "mosaic_gpu": lambda: MosaicGpu(_gpu_processors(), card=next((gpu.device_kind for gpu in _gpus()), "")),
    "triton": lambda: Triton(_gpu_processors()),
    "tpu": lambda: Blocked(processors=2, interpret=False),
    "interpret": lambda: Blocked(_NOMINAL_PROCESSORS, interpret=True),
    "tpu_simulator": lambda: Blocked(
        _NOMINAL_PROCESSORS, pltpu.InterpretParams(detect_races=True, num_cores_or_threads=2)
    ),
    "triton_simulator": lambda: Triton(_NOMINAL_PROCESSORS, interpret=True),
}
# Part of the key of JAX's own caches, so a function jitted under one target is not reused under another.
_FORCED = jax.make_user_context(None)


@contextlib.contextmanager
def use(name: str) -> Iterator[None]:
    """Run ops on the named target, whatever the device would choose."""
    if name not in _TARGETS:
        raise ValueError(f"name must be one of {', '.join(_TARGETS)}, got {name!r}")
    with _FORCED(name):
        yield


def current_target() -> str:
    """What runs the kernels on the default device: "mosaic_gpu", "triton", "tpu" or "interpret"."""
    return _FORCED.value or _target_of(jax.default_backend())


def dispatch(kernel: Callable[..., Any], results: Results, *arrays: Any, **options: Any) -> Any:
    """Call `kernel(target, *arrays, **options)`, which returns one array for each of the contract's `results`."""
    present = tuple(result for result in results if result)
    leaves, tree = jax.tree.flatten(jax.tree.map(_as_operand, arrays))
    if _FORCED.value == "tpu_simulator":
        # The simulator calls back into Python, an effect that JAX must see while it traces.
        outputs = iter(_call(*leaves, target="tpu_simulator", kernel=kernel, tree=tree, options=tuple(options.items())))
    else:
        outputs = iter(ahead.run(_jitted(kernel, present, tree, tuple(options.items()), _FORCED.value), *leaves))
    returned = tuple(result and next(outputs) for result in results)
    return returned if len(returned) > 1 else returned[0]


def _as_operand(array: Any) -> Any:
    if not isinstance(array, jax.Array | np.ndarray | jax.ShapeDtypeStruct):
        raise TypeError(f"pallas_kernels takes JAX arrays, got {type(array).__name__}: for tensors, use for_torch")
    # Saturated, since a cast would wrap a wild index into range.
    return array.clip(-(2**31), 2**31 - 1).astype(np.int32) if array.dtype == np.int64 else array  # type: ignore[union-attr]


@functools.lru_cache(maxsize=4096)
def _jitted(kernel: Callable[..., Any], results: Results, tree: Any, options: Any, forced: str | None) -> Any:
    def bind(*leaves: jax.Array) -> Any:
        return _kernel_p.bind(*leaves, kernel=kernel, results=results, tree=tree, options=options, forced=forced)

    bind.__name__ = kernel.__name__.lstrip("_")
    return jax.jit(bind)


def _call(*leaves: jax.Array, target: str, kernel: Callable[..., Any], tree: Any, options: Any) -> list[jax.Array]:
    chosen = _TARGETS[target]()
    return jax.tree.leaves(kernel(chosen, *tree.unflatten(map(chosen.admit, leaves)), **dict(options)))


def _lower(platform: str, context: Any, *operands: Any, results: Results, forced: str | None, **call: Any) -> Any:
    target, module = forced or _target_of(platform), context.module_context
    traced = functools.partial(_call, target=target, **call)
    # A kernel sees one device's arrays. What varies over a `shard_map`'s axes was settled by `_describe`.
    local = context.replace(avals_in=[each.update(manual_axis_type=ManualAxisType()) for each in context.avals_in])
    block = ir.InsertionPoint.current.block
    earlier = len(block.operations)
    with jax.enable_x64(False), _check_vma(False):
        lowered = mlir.lower_fun(traced, multiple_results=True)(local, *operands)
    # An exported program must run where Gemel is absent.
    if target == "mosaic_gpu" and _gpus() and not module.lowering_parameters.for_export and chaining.start():
        chaining.chain(itertools.islice(block, earlier, None), module.symbol_table)
    return lowered


def _describe(*leaves: Any, results: Results, **_: Any) -> list[Any]:
    """The results' types. Inside `jax.shard_map`, each varies over every mesh axis that an operand varies over."""
    described = [jax.core.ShapedArray(result.shape, jnp.dtype(result.dtype)) for result in results if result]
    if varying := frozenset().union(*(leaf.manual_axis_type.varying for leaf in leaves)):
        local = jax.NamedSharding(jax.sharding.get_abstract_mesh(), jax.P())
        return [each.update(sharding=local, manual_axis_type=ManualAxisType(varying=varying)) for each in described]
    return described


def _target_of(platform: str) -> str:
    if platform in ("cuda", "gpu"):
        # Only Hopper has wgmma. With no GPU at hand, a program is being exported, and Hopper is assumed.
        return "mosaic_gpu" if all(gpu.compute_capability.startswith("9.") for gpu in _gpus()) else "triton"
    return "tpu" if platform == "tpu" else "interpret"


def _gpus() -> list[Any]:
    return jax.local_devices() if jax.default_backend() == "gpu" else []


def _gpu_processors() -> int:
    return min((gpu.core_count for gpu in _gpus()), default=_H100_PROCESSORS)


def _run_unjitted(*leaves: jax.Array, **params: Any) -> Any:
    with jax.disable_jit(False):
        return _jitted(**params)(*leaves)


def _differentiate(*_: Any, kernel: Callable[..., Any], **params: Any) -> NoReturn:
    raise no_gradient(kernel.__name__.lstrip("_"))


_kernel_p = Primitive("gemel_kernel")
_kernel_p.multiple_results = True
_kernel_p.def_impl(_run_unjitted)
_kernel_p.def_abstract_eval(_describe)
ad.primitive_jvps[_kernel_p] = _differentiate
for _platform in ("cpu", "cuda", "tpu"):
    mlir.register_lowering(_kernel_p, functools.partial(_lower, _platform), platform=_platform)

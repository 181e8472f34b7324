"""What the bridges read off a contract: which parameters are arrays, which are options, and how results return."""

import functools
import inspect
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any, Literal, TypeAliasType, cast, get_args, get_origin

from ..contracts import CONTRACTS, Ops
from ..contracts.checks import Array, Results

type Op = Callable[..., Any]
type Contract = Callable[..., Results]


class Signature:
    """An op's parameters, in a form plain enough for `torch.compile` to trace."""

    def __init__(self, contract: Contract) -> None:
        parameters = inspect.signature(contract).parameters
        types = {name: _value_type(parameter.annotation) for name, parameter in parameters.items()}
        self.contract = contract
        self.name = contract.__name__
        self.parameters = tuple(parameters)
        self.defaults = {name: p.default for name, p in parameters.items() if p.default is not p.empty}
        self.arrays = tuple(name for name in parameters if types[name] is Array)
        self.options = {name: types[name] for name in parameters if types[name] is not Array}

    def bind(self, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[dict[str, Array], dict[str, Any]]:
        """Name the arguments of a call that the contract accepted: the arrays that are not None, and every option."""
        given = {**self.defaults, **dict(zip(self.parameters, args, strict=False)), **kwargs}
        arrays = {name: given[name] for name in self.arrays if given[name] is not None}
        # Converting turns NumPy's scalars into Python's, which schemas and caches expect.
        options = {name: None if given[name] is None else kind(given[name]) for name, kind in self.options.items()}
        return arrays, options

    def call(self, op: Op, arrays: dict[str, Array], options: dict[str, Any]) -> list[Array]:
        """Call a backend's op on what `bind` gave, and list the results that are not None."""
        returned = op(**{**dict.fromkeys(self.arrays), **arrays, **options})
        return [array for array in (returned if isinstance(returned, tuple) else (returned,)) if array is not None]


def runs_in_place[F: Op](op: F) -> F:
    """Mark a JAX op in which the thread that writes an element is the only one to read that place of any operand.

    `for_torch` then lets `out` share an input's memory. Another op would be given a copy.
    """
    vars(op)["runs_in_place"] = True
    return op


def as_returned(results: Results, arrays: Sequence[Array]) -> Any:
    """Arrange the results that are not None as their op returns them."""
    remaining = iter(arrays)
    returned = tuple([None if result is None else next(remaining) for result in results])
    return returned[0] if len(returned) == 1 else returned


class _Backend(SimpleNamespace):
    """Hashable like a module, so that `jax.jit` can take it as a static argument."""

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(tuple(vars(self).values()))


def bridge_each(backend: Ops, bridge: Callable[[Signature, Op], Op]) -> Ops:
    """Bridge each op that a backend has, keeping its name, signature and documentation."""
    ops = {
        name: _bridged(bridge, contract, getattr(backend, name))
        for name, contract in CONTRACTS.items()
        if hasattr(backend, name)
    }
    if not ops:
        raise TypeError(f"backend must have Gemel's ops, as gemel.torch_kernels does, got {backend!r}")
    return cast(Ops, _Backend(**ops))


@functools.cache  # so that bridging a backend again compiles nothing
def _bridged(bridge: Callable[[Signature, Op], Op], contract: Contract, op: Op) -> Op:
    bridged = bridge(Signature(contract), op)
    # `torch.compile` limits recompilations per code object, which the ops would otherwise share.
    bridged.__code__ = bridged.__code__.replace(co_name=contract.__name__)
    return functools.wraps(contract)(bridged)


def _value_type(annotation: Any) -> Any:
    """`Array`, `float`, `int`, `bool` or `str`, seen through aliases, literals and `| None`."""
    if annotation is Array or isinstance(annotation, type):
        return annotation
    if isinstance(annotation, TypeAliasType):
        return _value_type(annotation.__value__)
    first = get_args(annotation)[0]
    return type(first) if get_origin(annotation) is Literal else _value_type(first)

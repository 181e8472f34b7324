"""Makes methods the operators of `torch.ops` that vLLM's compiled extensions would define."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any, Self

import torch
from torch import Tensor

from .operators import OPERATORS

# Sizes are symbolic, so that `torch.compile` need not specialize on them.
_TYPES: dict[Any, str] = {
    Tensor: "Tensor",
    int: "SymInt",
    float: "float",
    bool: "bool",
    str: "str",
    torch.dtype: "ScalarType",
    Sequence[int]: "SymInt[]",
    list[str]: "str[]",
    tuple[Tensor, Tensor]: "(Tensor, Tensor)",
}
_TYPES |= {kind | None: f"{name}?" for kind, name in _TYPES.items()} | {None: "()"}
# Torch drops a library's operators with its last reference.
_registered: list[torch.library.Library] = []


class Registration:
    """The operators that `VllmOps.register` defined. As a context manager, it removes them on the way out."""

    def __init__(self, ops: object) -> None:
        if _registered:
            raise RuntimeError("Gemel's ops are registered already; remove() that registration first")
        defined = set(torch._C._dispatch_get_all_op_names())
        for namespace, operators in OPERATORS.items():
            if taken := [name for name in operators if f"{namespace}::{name}" in defined]:
                raise RuntimeError(f"torch.ops.{namespace}.{taken[0]} is defined already, so vLLM's own ops are loaded")
        self._libraries = [torch.library.Library(namespace, "FRAGMENT") for namespace in OPERATORS]
        _registered.extend(self._libraries)
        for library in self._libraries:
            for name, written in OPERATORS[library.ns].items():
                method = getattr(ops, name.partition(".")[0])
                library.define(_schema(name, method, written.split()))
                # A compiler then sees the Gemel ops inside, and can fuse them.
                library.impl(name, method, "CompositeImplicitAutograd")

    def remove(self) -> None:
        """Undefine the operators."""
        while self._libraries:
            _registered.remove(library := self._libraries.pop())
            library._destroy()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.remove()


def _schema(name: str, method: Callable[..., Any], written: list[str]) -> str:
    """A method's signature. Its keyword-only buffers belong to the overload that writes them."""
    signature = inspect.signature(method)
    positional, by_keyword = [], []
    for place, parameter in enumerate(signature.parameters.values()):
        kind = _TYPES[parameter.annotation]
        if parameter.name in written:
            kind = kind.replace("Tensor", f"Tensor(a{place}!)")
        default = "" if parameter.default is parameter.empty else f"={parameter.default!r}"
        if parameter.kind is not parameter.KEYWORD_ONLY:
            positional.append(f"{kind} {parameter.name}{default}")
        elif parameter.name in written:
            by_keyword.append(f"{kind} {parameter.name}")
    arguments = [*positional, "*", *by_keyword] if by_keyword else positional
    return f"{name}({', '.join(arguments)}) -> {_TYPES[signature.return_annotation]}"

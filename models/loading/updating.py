"""Overwriting a loaded model's weights in place, a block at a time, so that no second copy of the model exists."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...interop.contracts.checks import Array
from ...interop.formats import parse
from ..layers.quantized import Quantized, SideBySide
from ..runners.base import Device, Runner
from ..weights import Weight
from . import arrays
from .new_weights import NewWeights, Part, Weights, describe_places, expect_no_overlap
from .params import weight_reader
from .source import Source

# The size of what is converted at once, unless one row or one expert is larger.
BLOCK_ELEMENTS = 2**25


class _Block(NamedTuple):
    """Some of a tensor that a rank holds. It goes into the rank's array, seen as `view`, from `corner` on."""

    taken: tuple[slice | NDArray[np.intp], ...]
    corner: tuple[int, ...]
    view: tuple[int, ...]


def update_weights(runner: Runner, source: Source, device: Device, dtype: str, weights: Weights) -> None:
    """Check `weights`, then write them into `runner.params`, whose arrays keep their addresses."""
    given = NewWeights(weights)
    described, places = describe_places(source.config, tied=runner.params.head is None)
    touched, held = given.by_weight(places), dict[Weight, Any]()
    _map_held(held.setdefault, described, runner.params)

    with arrays.outside_any_mesh():
        if len(shared := touched.get(described.embedding, [])) > 1:
            _expect_tied(given, *shared)
            del shared[1:]
        for weight, parts in touched.items():
            expect_no_overlap(parts)
            _expect_writable(given, parts, held[weight], quantizes=isinstance(source.scheme, str))
        devices: dict[int, Device] = {}
        device.each_rank(lambda own, rank: devices.update({rank: own}))
        # In JAX each write takes the old array away, so the new ones are kept whatever happens.
        shares = {
            rank: {weight: _map_arrays(partial(arrays.share_on, own), held[weight]) for weight in touched}
            for rank, own in devices.items()
        }
        try:
            for (weight, parts), (rank, own) in itertools.product(touched.items(), devices.items()):
                for written in _writes(given, parts, shares[rank][weight], dtype, own, rank):
                    shares[rank][weight] = written
        except BaseException as failure:
            failure.add_note("Only some of the weights were updated. Update them all again.")
            raise
        finally:
            held.update(zip(touched, device.each_rank(lambda _, rank: list(shares[rank].values())), strict=True))
            runner.params = _map_held(lambda weight, _: held[weight], described, runner.params)


def _map_held(function: Callable[[Weight, Any], Any], described: Any, held: Any) -> Any:
    """Copy the parameters, with `function` applied to each `Weight` and what the model holds for it."""
    if isinstance(described, Weight):
        return function(described, held)
    if not isinstance(described, list | tuple):
        return held
    branches = [_map_held(function, *pair) for pair in zip(described, held, strict=True)]
    return branches if isinstance(described, list) else type(described)(*branches)


def _expect_tied(given: NewWeights, first: Part, second: Part) -> None:
    if not arrays.are_equal(given.values(first), given.values(second)):
        tied = "this model was loaded with the two tied; give one, or the same values for both"
        raise ValueError(f"{first.name} and {second.name} differ, but {tied}")


def _expect_writable(given: NewWeights, parts: Sequence[Part], held: Any, *, quantizes: bool) -> None:
    weight, name = parts[0].weight, parts[0].name
    if isinstance(held, Quantized | SideBySide) and not quantizes:
        remedy = "load a float checkpoint with quantization='fp8', 'int8' or 'int4'"
        raise ValueError(f"{name} cannot be updated, since the checkpoint's publisher quantized it; {remedy}")
    if _is_made_on_host(weight) and (missing := [each for each in given.parts(weight) if each not in given]):
        raise ValueError(f"{name} can be updated only together with {', '.join(missing)}")


def _is_made_on_host(weight: Weight) -> bool:
    return bool(weight.convert or weight.offset)


def _map_arrays(function: Callable[[Array], Array], held: Any) -> Any:
    if isinstance(held, Quantized):
        return held.map(function)
    return type(held)(*map(function, held)) if isinstance(held, tuple) else function(held)


def _writes(
    given: NewWeights, parts: Sequence[Part], held: Any, dtype: str, device: Device, rank: int
) -> Iterator[Any]:
    """Write a rank's share of some parts of one weight. Gives what the rank holds of it after each write."""
    weight = parts[0].weight
    if _is_made_on_host(weight):
        new = weight_reader(given, [], device, dtype, rank)(weight)
        yield type(new)(*map(device.overwrite, held, new)) if isinstance(new, tuple) else device.overwrite(held, new)
        return
    for part, blocks in _blocks(parts, rank):
        tensor = given.values(part)
        for block in blocks:
            if isinstance(held, Quantized):
                for field, *placed in _quantized(device, held, tensor, block, dtype):
                    held = held._replace(**{field: arrays.write(device, getattr(held, field), *placed)})
                    yield held
            else:
                values = arrays.moved(tensor[block.taken], device, held, weight.dtype or dtype)
                held = arrays.write(device, held, values, block.corner, block.view)
                yield held


def _quantized(device: Device, held: Quantized, tensor: Array, block: _Block, dtype: str) -> Iterator[Any]:
    """For each field of `held`: its name, and the block's values, corner and view.

    No format of `OnLoad` shares a scale between rows. A rank that holds some columns needs the whole row's.
    """
    *rows, columns = block.taken
    assert isinstance(columns, slice)
    values = arrays.moved(tensor[tuple(rows)], device, held.codes, dtype)
    made = device.kernels.quantize(values.reshape(-1, values.shape[-1]), format=held.formats.weight)
    form = parse(held.formats.weight)
    units = {"codes": form.element.per_byte, "scales": form.columns, "zeros": form.columns}
    for (field, unit), new in zip(units.items(), made, strict=True):
        if new is not None:
            own = new.reshape(*values.shape[:-1], -1)
            own = own[..., columns.start // unit : columns.stop // unit] if unit else own
            # A rank holds one run of columns, so it starts at the first.
            yield field, own, block.corner, (*block.view[:-1], getattr(held, field).shape[-1])


def _blocks(parts: Sequence[Part], rank: int) -> Iterator[tuple[Part, list[_Block]]]:
    """Where `Store.read` would put each of these parts of one weight. Padding is zeros already."""
    weight, by_name = parts[0].weight, {part.name: part for part in parts}
    for spelling in {id(part.spelling): part.spelling for part in parts}.values():
        filled = 0
        for name, axis, spans in weight.shares(spelling, rank):
            own = [sum(span.length for span in spans) if i == axis else size for i, size in enumerate(spelling[name])]
            corner, blocks = [filled // math.prod(own[1:]), *[0] * len(own[1:])], list[_Block]()
            filled += math.prod(own)
            if name not in by_name or by_name[name].spelling is not spelling:
                continue
            for span in spans:
                index = [slice(*span[:2]) if i == axis else slice(0, size) for i, size in enumerate(spelling[name])]
                order = weight.row_order if by_name[name].start == 0 else None
                blocks += _in_pieces(index, order, corner, (-1, *own[1:]))
                corner[axis] += span.length
            yield by_name[name], blocks


def _in_pieces(
    index: list[slice], order: NDArray[np.intp] | None, corner: Sequence[int], view: tuple[int, ...]
) -> Iterator[_Block]:
    """Cut a block along its first axis, whose rows go in `order` if there is one."""
    rows, step = index[0], max(BLOCK_ELEMENTS // math.prod(view[1:]), 1)
    for done in range(0, rows.stop - rows.start, step):
        some = slice(rows.start + done, min(rows.start + done + step, rows.stop))
        chosen = some if order is None else rows.start + order[done : done + step]
        yield _Block((chosen, *index[1:]), (corner[0] + done, *corner[1:]), view)

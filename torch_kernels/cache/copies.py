"""The copies of a cache: into another dtype, and into another array. Bound by memory."""

import math

import triton
import triton.language as tl
from torch import Tensor

from ...interop.contracts import copies as contracts
from ...interop.replay import replayed
from ..runtime import Strided, allocate, device_of, launch, strided, torch_op
from ..tiles import at, await_inputs
from .codes import Encoding, as_operand, fp8, from_fp8

__all__ = ["convert_cache", "copy_pages"]

_WARPS = 4
_CONVERTED_ELEMENTS = 2048
_COPIED_BYTES = 4096
# With `counts`, this many programs for each processor share the runs, however few those are.
_COUNTED_PROGRAMS = 8
_MAX_SHARES = 2**15


@replayed
def convert_cache(cache: Tensor, *, out_dtype: str, scale: float = 1.0, out: Tensor | None = None) -> Tensor:
    """Turn a float `cache` into the fp8 codes of `cache / scale`, or codes into floats. Overwrites only `out`."""
    [result] = contracts.convert_cache(cache, out_dtype=out_dtype, scale=scale, out=out)
    out = allocate(result, out, cache)
    _convert_cache(cache, out, float(scale))
    return out


@replayed
def copy_pages(
    source: Tensor,
    destination: Tensor,
    source_offsets: Tensor,
    destination_offsets: Tensor,
    counts: Tensor | None = None,
) -> Tensor:
    """Copy runs of `counts` pages over `destination`. Between devices that is queued, with the offsets on the CPU."""
    contracts.copy_pages(source, destination, source_offsets, destination_offsets, counts)
    _copy_pages(source, destination, source_offsets, destination_offsets, counts)
    return destination


def _transfer(
    source: Tensor, destination: Tensor, source_offsets: Tensor, destination_offsets: Tensor, counts: Tensor | None
) -> None:
    lists = {"source_offsets": source_offsets, "destination_offsets": destination_offsets, "counts": counts}
    for name, tensor in lists.items():
        if tensor is not None and not tensor.is_cpu:
            raise ValueError(f"{name} must be on the CPU for a copy between devices, got {tensor.device}")
    for start, place, count in contracts.runs_inside(source, destination, **lists):
        destination[place : place + count].copy_(source[start : start + count], non_blocking=True)


@torch_op("out")
def _convert_cache(cache: Tensor, out: Tensor, scale: float) -> None:
    encodes = out.itemsize == 1
    x, result = _merged(as_operand(cache), as_operand(out), first=0)
    launch(
        _convert_cache_kernel,
        (triton.cdiv(x.numel(), _CONVERTED_ELEMENTS),),
        warps=_WARPS,
        cache=strided(x),
        out=strided(result),
        inner_sizes=tuple(x.shape[1:]),
        elements=x.numel(),
        scale=scale,
        ENCODES=encodes,
        ENCODING=Encoding.of(out if encodes else cache),
        TILE=_CONVERTED_ELEMENTS,
    )


@torch_op("destination")
def _copy_pages(
    source: Tensor, destination: Tensor, source_offsets: Tensor, destination_offsets: Tensor, counts: Tensor | None
) -> None:
    if source.device != destination.device:
        return _transfer(source, destination, source_offsets, destination_offsets, counts)
    source, destination = _merged(as_operand(source), as_operand(destination), first=1)
    runs, page_size, tile = len(source_offsets), math.prod(source.shape[1:]), _COPIED_BYTES // source.itemsize
    shares = triton.cdiv(page_size, tile)
    if counts is not None:
        shares = max(shares, triton.cdiv(_COUNTED_PROGRAMS * device_of(source).processors, runs or 1))
    return launch(
        _copy_pages_kernel,
        (runs if source.numel() and destination.numel() else 0, min(shares, _MAX_SHARES)),
        warps=_WARPS,
        source=strided(source),
        destination=strided(destination),
        source_offsets=strided(source_offsets),
        destination_offsets=strided(destination_offsets),
        counts=strided(counts),
        source_pages=len(source),
        destination_pages=len(destination),
        inner_sizes=tuple(map(tl.constexpr, source.shape[1:])),
        PAGE_SIZE=page_size,
        TILE=tile,
    )


def _merged(a: Tensor, b: Tensor, first: int) -> tuple[Tensor, Tensor]:
    """Make one axis of those from `first` on, if both tensors' strides allow, which spares a kernel its divisions."""
    if a.ndim == 1 or not all((t[:1] if first else t).is_contiguous() for t in (a, b)):
        return a, b
    size = math.prod(a.shape[first:])
    return a.view(*a.shape[:first], size), b.view(*b.shape[:first], size)


@triton.jit
def _unravel(flat: tl.tensor, inner_sizes: tl.tuple) -> tl.tuple:
    """The index of each element, in an array whose axes after the first have these sizes."""
    index = (flat,)
    for axis in tl.static_range(len(inner_sizes) - 1, -1, -1):
        index = (index[0] // inner_sizes[axis], index[0] % inner_sizes[axis]) + index[1:]  # type: ignore[assignment]
    return index


@triton.jit
def _convert_cache_kernel(
    cache: Strided,
    out: Strided,
    inner_sizes: tl.tuple,
    elements: tl.int64,  # To Triton, `int` is 32 bits.
    scale: float,
    ENCODES: tl.constexpr,
    ENCODING: tl.constexpr,
    TILE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    flat = tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE)
    index, inside, factor = _unravel(flat, inner_sizes), flat < elements, tl.full((), scale, tl.float32)
    await_inputs(PDL)

    x = tl.load(at(cache, index), inside)
    converted = fp8(x.to(tl.float32), factor, ENCODING) if ENCODES else from_fp8(x, ENCODING) * factor
    tl.store(at(out, index), converted, inside)


@triton.jit(do_not_specialize=["source_pages", "destination_pages"])
def _copy_pages_kernel(
    source: Strided,
    destination: Strided,
    source_offsets: Strided,
    destination_offsets: Strided,
    counts: Strided | None,
    source_pages: int,
    destination_pages: int,
    inner_sizes: tl.tuple,
    PAGE_SIZE: tl.constexpr,
    TILE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """`PAGE_SIZE` is in elements. The programs of a run take its tiles in turn."""
    run = tl.program_id(0)
    await_inputs(PDL)

    start = tl.load(at(source_offsets, (run,))).to(tl.int64)
    place = tl.load(at(destination_offsets, (run,))).to(tl.int64)
    count = tl.full((), 1, tl.int64) if counts is None else tl.maximum(tl.load(at(counts, (run,))).to(tl.int64), 0)
    inside = (start >= 0) & (place >= 0) & (start <= source_pages - count) & (place <= destination_pages - count)
    elements = tl.where(inside, count, 0) * PAGE_SIZE
    for tile in range(tl.program_id(1).to(tl.int64), tl.cdiv(elements, TILE), tl.num_programs(1).to(tl.int64)):
        flat = tl.cast(tile, tl.int64) * TILE + tl.arange(0, TILE)
        index = _unravel(flat, inner_sizes)
        copied = tl.load(at(source, index) + start * source.strides[0], flat < elements)
        tl.store(at(destination, index) + place * destination.strides[0], copied, flat < elements)

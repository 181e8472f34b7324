"""The changes of layout. vLLM's give private layouts or are not in 0.35, so they have no peer."""

import torch
from torch import Tensor

from gemel.interop.contracts.checks import Array

from ..frameworks import Framework
from ..row import Row, normal


def plain_repack(f: Framework, packed: Array, layout: str, bits: int) -> Array:
    places = (0, 4, 1, 5, 2, 6, 3, 7) if layout == "awq" else range(8)
    fields = [f.cast(packed >> bits * place & 15, f.xp.uint8) for place in places]
    if layout == "awq":
        codes = f.xp.stack(fields, 2).reshape(len(packed), -1)
    else:
        codes = f.xp.stack(fields, 1).reshape(8 * len(packed), -1)
    # Flattened on the way, so that torch must really transpose it.
    return (codes[::2] | codes[1::2] << 4).T.flatten().reshape(codes.shape[1], -1)


def plain_gather_columns(f: Framework, x: Array, indices: Array) -> Array:
    return x[:, indices]


def plain_unswizzle_scales(f: Framework, scales: Array, rows: int) -> Array:
    return scales.reshape(rows // 128, -1, 32, 4, 4).swapaxes(1, 3).reshape(scales.shape)


def repacked(layout: str, outputs: int, inputs: int) -> Row:
    def build() -> dict[str, Tensor]:
        shape = (inputs, outputs // 8) if layout == "awq" else (inputs // 8, outputs)
        return {"packed": torch.randint(-(2**31), 2**31 - 1, shape, dtype=torch.int32)}

    shape, options = f"Llama-3-8B in {layout.upper()}, {inputs} to {outputs}", {"layout": layout, "bits": 4}
    return Row("repacking", "repack", shape, build, outputs * inputs, plain_repack, options=options)


def gathered(tokens: int, width: int) -> Row:
    def build() -> dict[str, Tensor]:
        return {"x": normal(tokens, width), "indices": torch.randperm(width).int()}

    shape = f"Llama-3-8B, {tokens} x {width}"
    return Row("repacking", "gather_columns", shape, build, 4 * (tokens + 1) * width, plain_gather_columns)


def unswizzled(rows: int, columns: int) -> Row:
    def build() -> dict[str, Tensor]:
        return {"scales": torch.randint(256, (rows, columns), dtype=torch.uint8)}

    shape, moved = f"Llama-3-8B, {rows} x {columns}", 2 * rows * columns
    return Row("repacking", "unswizzle_scales", shape, build, moved, plain_unswizzle_scales, options={"rows": rows})


ROWS = [
    *(repacked(layout, 6144, 4096) for layout in ("awq", "gptq")),
    *(gathered(tokens, 4096) for tokens in (1, 8192)),
    unswizzled(28672, 256),
]

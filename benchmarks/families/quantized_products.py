"""The products of quantized weights."""

import math

import torch
from torch import Tensor

from gemel.interop.contracts.checks import Array
from gemel.interop.formats import Format, parse

from ..frameworks import Framework
from ..peer import Call
from ..row import Row, normal

# Each is a model, its inputs and its outputs.
QKV, GATE_UP, DOWN = ("Llama-3-8B", 4096, 6144), ("Llama-3-8B", 4096, 28672), ("Llama-3-8B", 14336, 4096)
LATENTS, QUERIES, OUTPUT = ("DeepSeek-V3", 7168, 2112), ("DeepSeek-V3", 1536, 24576), ("DeepSeek-V3", 16384, 7168)
# vLLM's id of 4-bit codes with an offset of 8.
_UINT4B8 = 1125899907892224


def decoded(f: Framework, codes: Array, scales: Array, form: Format) -> Array:
    """In bfloat16. A scale for a whole row is left for the result."""
    if form.element.bits == 4:
        codes = f.xp.stack([codes & 15, codes >> 4], 2).reshape(len(codes), -1)
    values = f.cast(codes, f.xp.float32) - form.element.zero
    if form.element.kind == "fp4":
        size = values % 8
        size = f.xp.where(size <= 4, size / 2, f.xp.where(size == 7, 6, size - 2))
        values = f.xp.where(values < 8, size, -size)
    if form.columns:
        scales = f.cast(scales, f.xp.float32)
        scales = scales if form.rows == 1 else scales[f.arange(len(codes), codes) // form.rows]
        values = (values.reshape(len(codes), -1, form.columns) * scales[:, :, None]).reshape(values.shape)
    return f.cast(values, f.xp.bfloat16)


def plain_quantized_matmul(
    f: Framework,
    x: Array,
    weight: Array,
    weight_scales: Array,
    weight_format: str,
    x_format: str | None = None,
    x_scales: Array | None = None,
) -> Array:
    x = x if x_format is None else decoded(f, x, x_scales, parse(x_format))
    product = f.linear(x, decoded(f, weight, weight_scales, parse(weight_format)))
    if parse(weight_format).columns:
        return product
    return f.cast(product * (weight_scales.T if x_scales is None else x_scales * weight_scales.T), product.dtype)


def vllm_cutlass(x: Tensor, weight: Tensor, weight_scales: Tensor, x_scales: Tensor, x_format: str, **_: str) -> Call:
    rows = len(x)
    if parse(x_format).columns:
        # vLLM's layers pad the rows to a multiple of 4, and its quantizer writes the scales by column.
        padded = torch.arange(rows + -rows % 4, device=x.device).clamp(max=rows - 1)
        x, x_scales = x.view(torch.uint8)[padded].view(x.dtype), x_scales[padded].T.contiguous().T
    out = x.new_empty(len(x), len(weight), dtype=torch.bfloat16)
    return lambda: torch.ops._C.cutlass_scaled_mm(out, x, weight.T, x_scales, weight_scales.T, None) or out[:rows]


def in_marlins_tiles(weight: Tensor) -> Tensor:
    """Each word holds one thread's codes of a 16 by 16 tile. vLLM's own repacking needs a newer driver."""
    outputs, codes = len(weight), torch.stack([weight & 15, weight >> 4], 2)
    # Outputs by (64, tile, 8, row of threads), and inputs by (16, 8, thread of the row, parity).
    ordered = codes.view(outputs // 64, 4, 2, 8, -1, 2, 4, 2).permute(4, 0, 3, 6, 1, 7, 2, 5).reshape(-1, 2)
    return (ordered[:, 0] | ordered[:, 1] << 4).view(torch.int32).view(-1, 2 * outputs)


def vllm_marlin(x: Tensor, weight: Tensor, weight_scales: Tensor, **_: str) -> Call:
    (rows, inputs), outputs = x.shape, len(weight)
    tiled = in_marlins_tiles(weight)
    # Marlin has each run of 64 outputs' scales transposed as an 8 by 8 square.
    scales = weight_scales.T.reshape(-1, 8, 8).mT.reshape(-1, outputs).contiguous()
    locks = x.new_zeros(4 * torch.cuda.get_device_properties(x.device).multi_processor_count, dtype=torch.int32)
    arguments = (x, None, tiled, None, scales, None, None, locks, _UINT4B8, rows, outputs, inputs, False, True, False)
    return lambda: torch.ops._C.marlin_gemm(*arguments)


def random_codes(form: Format, rows: int, columns: int) -> Tensor:
    if form.element.kind == "fp8":
        return normal(rows, columns).to(torch.float8_e4m3fn)
    codes = torch.randint(256, form.codes_shape(rows, columns), dtype=torch.uint8)
    return codes.view(getattr(torch, form.element.dtype))


def product(label: str, rows: int, layer: tuple[str, int, int], weight_format: str, x_format: str | None = None) -> Row:
    (model, inputs, outputs), form = layer, parse(weight_format)
    scale_dtype = getattr(torch, form.element.scale_dtype or ("float32" if x_format else "bfloat16"))
    scales_shape = form.scales_shape(outputs, inputs)

    def build() -> dict[str, Tensor]:
        scales = (0.5 + torch.rand(scales_shape)).to(scale_dtype)
        arrays = {"weight": random_codes(form, outputs, inputs), "weight_scales": scales}
        if x_format is None:
            return {"x": normal(rows, inputs), **arrays}
        x_scales = 0.5 + torch.rand(parse(x_format).scales_shape(rows, inputs))
        return {"x": random_codes(parse(x_format), rows, inputs), "x_scales": x_scales, **arrays}

    weights = math.prod(form.codes_shape(outputs, inputs)) + scale_dtype.itemsize * math.prod(scales_shape)
    return Row(
        "quantized_products",
        "quantized_matmul",
        f"{model}, {rows} x {inputs} to {outputs}",
        build,
        weights + rows * (inputs * (1 if x_format else 2) + 2 * outputs),
        plain_quantized_matmul,
        vllm_cutlass if x_format else vllm_marlin if form.element.kind == "unsigned" else None,
        2 * rows * outputs * inputs,
        {"weight_format": weight_format} | ({"x_format": x_format} if x_format else {}),
        label,
    )


ROWS = [
    *(
        product(f"{element} product", rows, layer, f"{element}:row", f"{element}:row")
        for element in ("fp8", "int8")
        for rows, layer in ((1, QKV), (64, GATE_UP), (4096, DOWN))
    ),
    *(
        product("block fp8 product", rows, layer, "fp8:128x128", "fp8:128")
        for rows, layer in ((1, LATENTS), (64, QUERIES), (4096, OUTPUT))
    ),
    *(
        product("int4 product", rows, layer, "uint4:128")
        for rows, layer in ((1, QKV), (1, GATE_UP), (16, DOWN), (64, GATE_UP))
    ),
    *(product("fp8 weights alone", rows, layer, "fp8:row") for rows, layer in ((1, GATE_UP), (16, DOWN))),
    product("fp4 product", 1, GATE_UP, "nvfp4"),
]

"""Quantized operands in vLLM's layouts, made without any of Gemel's code."""

import torch

from .harness import normal

FP8 = torch.float8_e4m3fn
# vLLM's `ScalarType.id`.
TYPE_IDS = {
    "uint4": 1125899906843648,
    "uint4b8": 1125899907892224,
    "uint8": 1125899906844672,
    "uint8b128": 1125899923621888,
    "fp8": 2814749767172868,
    "e5m2": 1125899906908677,
    "fp4": 562949953487106,
}


def positive(*shape):
    return 0.5 + normal(*shape).abs() % 1


def codes(bits, *shape):
    return (normal(*shape) * 2**20).int() % 2**bits


def shuffled(count):
    return normal(count).argsort().int()


def nans(*shape, dtype=torch.bfloat16):
    return torch.full_like(normal(*shape), torch.nan, dtype=dtype)


def spread(table, length, axis):
    """A group's entry for each of its elements."""
    return table.repeat_interleave(length // table.shape[axis], axis)


def packed(values, bits, axis, *, interleaved=False):
    """int32 words along an axis."""
    fields = (values.movedim(axis, -1) % 2**bits).unflatten(-1, (-1, 32 // bits)).long()
    if interleaved:
        fields = torch.cat([fields[..., ::2], fields[..., 1::2]], -1)
    return (fields << torch.arange(0, 32, bits, device=values.device)).sum(-1).int().movedim(-1, axis).contiguous()


def fp4_matrix(group, *shape):
    """Bytes, plain scales and float64 values: NVFP4's for groups of 16, else MXFP4's."""
    fields, blocks = codes(4, *shape), (*shape[:-1], shape[-1] // group)
    scales = positive(*blocks).to(FP8) if group == 16 else (125 + codes(2, *blocks)).to(torch.uint8)
    factors = scales.double() if group == 16 else 2 ** (scales.double() - 127)
    values = factors.new_tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])[fields % 8] * (1 - 2 * (fields // 8))
    return packed(fields, 4, -1).view(torch.uint8), scales, values * spread(factors, shape[-1], -1)


def swizzled(scales):
    """A matrix in 128x4 tiles, padded with NaN."""
    rows, columns = scales.shape
    padded = torch.nn.functional.pad(scales.view(torch.uint8), (0, -columns % 4, 0, -rows % 128), value=0xFF)
    return padded.view(len(padded) // 128, 4, 32, -1, 4).transpose(1, 3).reshape(padded.shape).view(scales.dtype)


def expect_close(got, want, error=6e-3):
    """In norm, row by row. The default allows for rounding both the weights and the result to bfloat16."""
    assert got.shape == want.shape
    assert ((got.double() - want).norm(dim=-1) <= error * want.norm(dim=-1)).all()

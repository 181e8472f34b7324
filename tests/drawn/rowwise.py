"""Strategies of the norms, the activations and the other ops that take each row alone."""

from cases import activation, dual_norm, gated_norm, hadamard, norm, residuals, rope
from cases.data import BF16, F16


def _norm(draw, op):
    shape, weight = (*draw.rows(), draw.size(2100)), draw.one_of("shared", "per_row", "no")
    options = draw.some(weight_dtype=draw.dtype(), eps=0.1, zero_centered=True, scale=1e-3)
    return draw.out(norm.norm(op, shape, draw.dtype(), weight=weight, **options))


def rms_norm(draw):
    return _norm(draw, "rms_norm")


def add_rms_norm(draw):
    return _norm(draw, "add_rms_norm")


def dual_rms_norm(draw):
    format = draw.one_of({}, {"format": "fp8:row"}, {"format": "fp8:128"})
    widths = draw.size(700, step=128 if "fp8:128" in format.values() else 1), draw.size(600)
    options = draw.some(rest=draw.size(20), apart=True, eps=0.5, second_eps=draw.one_of(0.0, 0.01))
    return dual_norm.dual(draw.tokens(), widths, draw.dtype(), **format, **options)


def gated_rms_norm(draw):
    group = draw.size(200)
    options = draw.some(group_size=group, activation="sigmoid", gate_first=True) | draw.flags("gate", "bias")
    return draw.out(gated_norm.gated((*draw.rows(), group * draw.size(4)), draw.dtype(), **options))


def attend_residuals(draw):
    capacity = draw.size(11)
    options = draw.flags("delta", "normed") | draw.some(save_at=draw.between(0, capacity - 1))
    count = draw.between(0, capacity)
    return draw.out(residuals.attend(draw.tokens(9), draw.size(600), draw.dtype(), count, capacity, **options))


def formula(draw):
    """The options of a gated activation."""
    own = draw.one_of({}, *activation.FORMULAS)
    return own | {"gate": draw.one_of("first", "second", "interleaved")}


def _activation(draw, builder, options):
    rows, width, dtype = draw.rows(2), draw.size(2100), draw.dtype()
    if draw.flag():
        return draw.out(builder(rows, width, dtype, **options))
    counts = [draw.between(-1, rows[0] + 1) for _ in range(rows[1] if rows[1:] else 1)]
    return activation.counted(builder(rows[::-1], width, dtype, **options), counts)


def gated_activation(draw):
    return _activation(draw, activation.gated, formula(draw))


def activate(draw):
    names = ({"activation": name} for name in ("gelu", "gelu_tanh", "relu2", "situ"))
    limited = ({"activation": name, "limit": 1.5} for name in ("silu", "fatrelu", "swiglustep"))
    return _activation(draw, activation.plain, draw.one_of({"alpha": 1.702}, *names, *limited))


def hadamard_transform(draw):
    width = 2 ** draw.between(0, 12)
    return draw.out(hadamard.rotated((*draw.rows(3 if width < 512 else 1), width), draw.one_of(BF16, F16)))


def apply_rope(draw):
    size = draw.size(260, least=2)
    rotary = draw.size(size, step=2)
    options = draw.flags("interleaved", "inverse") | draw.some(offset=draw.between(0, size - rotary))
    heads = draw.size(9), draw.size(5, least=0)
    return rope.rope(draw.tokens(), heads, size, draw.dtype(), rotary_size=rotary, table=draw.dtype(), **options)


def qk_norm_rope(draw):
    size, heads = draw.size(260, least=2), (draw.size(9), draw.size(5, least=0), draw.size(3, least=0))
    options = draw.some(interleaved=True, table=draw.dtype(), eps=0.1)
    return rope.norm_rope(draw.tokens(), heads, size, draw.dtype(), rotary_size=draw.size(size, step=2), **options)

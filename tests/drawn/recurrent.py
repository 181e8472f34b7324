"""Strategies of the convolution, the delta rule and Mamba."""

from cases import convolution, delta_chunks, delta_rule, mamba
from cases.data import F32


def causal_conv(draw):
    taps = draw.size(8, least=2)
    options = {"held": draw.dtype(), "activation": draw.maybe("silu"), "bias": draw.flag(), "padding": draw.padding()}
    options |= draw.some(columns=taps + draw.between(0, 3))
    lengths = draw.lengths(5 if "columns" in options else 70, sequences=7)
    return draw.out(convolution.conv(lengths, draw.size(600), draw.dtype(), taps, **options))


def delta_gates(draw):
    shape = draw.tokens(70), draw.size(20), *draw.one_of((), (draw.size(130),))
    options = draw.one_of({}, {"lower_bound": -5.0}, {"sharpness": 0.5, "threshold": 1.0}) | draw.some(beta_scale=2.0)
    return draw.out(delta_rule.gates(shape, draw.dtype(), bias=draw.flag(), **options))


def delta_step(draw):
    lengths, columns, key_heads = draw.lengths(4), draw.size(4), draw.size(2)
    count, sizes = len(lengths), (key_heads, key_heads * draw.size(3), draw.size(70), draw.size(70))
    options = draw.flags("by_key", "raw", "packed") | draw.some(norm=draw.one_of("silu", "sigmoid"), scale=0.7)
    if options["packed"]:
        options |= draw.some(taps=draw.size(4, least=2))
    slots = draw.random.sample(range(-1, count * columns + 1), count * columns)
    if draw.flag():
        options["accepted"] = [draw.size(columns) for _ in lengths]
        slots = [slots[number::count] for number in range(count)]
    options |= {"padding": draw.padding(), "held": draw.one_of(F32, draw.dtype())}
    return draw.out(delta_rule.steps(lengths, slots[:count], sizes, draw.dtype(), **options))


def _rule(draw, most_per_key=2):
    key_heads, kind = draw.size(2), draw.one_of("softplus", "bounded", "none", "weak", "strong", "resets")
    # Shorter keys are nearly parallel, which the table tests with a bound of its own.
    heads, sizes = (key_heads, key_heads * draw.size(most_per_key)), (draw.size(40, least=8), draw.size(40))
    options = {"by_channel": draw.flag(), "padding": draw.padding(), "kept": draw.one_of(None, "apart", "in_state")}
    return delta_chunks.rule(draw.lengths(140, 5), heads, sizes, draw.dtype(), kind, **options, **draw.some(scale=0.3))


def chunked_delta_rule(draw):
    case = _rule(draw)
    return draw.out(delta_chunks.packed(case) if draw.flag() else case)


def prepare_delta_chunks(draw):
    taps = draw.one_of(0, draw.size(4, least=2))
    return delta_chunks.first_half(_rule(draw, most_per_key=1 if taps else 2), taps)


def walk_delta_chunks(draw):
    return draw.out(delta_chunks.second_half(_rule(draw)))


def _mamba(draw, builder, most, has_heads, least=1, **options):
    lengths, groups = [] if draw.empty else draw.lengths(most), draw.size(3)
    channels = (groups * draw.size(2), draw.size(40, least=least)) if has_heads else (groups * draw.size(100),)
    options |= draw.flags("packed", "gated", "bare", "moved") | draw.some(limits=(0.05, 0.3), state_dtype=draw.dtype())
    options["dead"] = draw.between(0, min(len(lengths) // 2, 2))
    return draw.out(builder(lengths, channels, draw.size(40), groups, draw.dtype(), **options))


def _checkpoints(draw, least):
    return {} if draw.empty else draw.some(every=draw.size(4 * least, least=least))


def selective_scan(draw):
    heads = draw.flag()
    return _mamba(
        draw, mamba.scan, 12, heads, by_head=heads and draw.flag(), ungated=draw.flag(), **_checkpoints(draw, 2)
    )


def selective_step(draw):
    heads = draw.flag()
    return _mamba(draw, mamba.step, 3, heads, by_head=heads and draw.flag(), columns=draw.one_of(0, 2, 3))


def chunked_scan(draw):
    # Its bound in norm is on an average, which needs some channels to hold.
    return _mamba(draw, mamba.chunks, 140, True, least=8, **_checkpoints(draw, 20))

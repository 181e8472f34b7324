"""Strategies of the expert layer and its parts: the router, the sorts, the movers of rows and the products."""

from cases import matmul, moe, routing, rows, sorting
from cases.data import BF16, F16, F32

from .rowwise import formula


def route(draw):
    options = {"scoring": draw.one_of("softmax", "sigmoid", "softplus_sqrt")} | draw.flags("padding", "out")
    options |= draw.some(scale=2.5, logit_scale=0.3, bias=draw.dtype())
    options |= draw.one_of({}, {"renormalize": True}, {"renormalize": True, "eps": 0.25})
    experts = eligible = draw.size(300, least=2)
    match draw.one_of("plain", "groups", "table"):
        case "groups":
            groups, size = draw.size(12), draw.size(24, least=2)
            options |= {"groups": groups, "kept_groups": draw.size(groups)}
            experts, eligible = groups * size, options["kept_groups"] * size
        case "table":
            options |= {"table": "int32", "bias": None} | draw.flags("images")
    return routing.routed(draw.tokens(), experts, draw.size(min(eligible, 10), least=2), draw.dtype(), **options)


def _routes(draw):
    """The shape of the ids, this device's experts, and those of all devices if there are others."""
    experts = draw.size(draw.one_of(9, 300))
    return (draw.tokens(300), draw.size(8)), experts, draw.one_of(0, experts + draw.size(40))


def _spare(draw):
    return draw.maybe((draw.between(0, 70), draw.between(0, 9)))


def sort_routes(draw):
    shape, experts, all_experts = _routes(draw)
    options = draw.flags("buffers", "dropped_last", "as_tokens") | draw.some(fill=experts)
    return sorting.sort(shape, experts, all_experts=all_experts, **options)


def align_routes(draw):
    shape, experts, all_experts = _routes(draw)
    case = sorting.align(shape, experts, draw.size(64), all_experts=all_experts, spare=(spare := _spare(draw)))
    return sorting.with_adapters(case) if not (spare or draw.empty) and draw.flag() else case


def align_batches(draw):
    return sorting.batches(draw.size(70), draw.tokens(130), draw.size(64), _spare(draw))


def describe_groups(draw):
    options = draw.flags("buffers", "transposed", "gated") | draw.some(capacity=draw.tokens(700))
    return sorting.describe(draw.size(1024), **options)


def _moved(draw):
    """Tokens, their routes, and a width."""
    return draw.tokens(9), draw.size(9), draw.size(2100)


def scatter_rows(draw):
    return rows.scatter(*_moved(draw), draw.one_of(BF16, F32, rows.FP8, "int8"), offsets=draw.flag())


def gather_rows(draw):
    dtype = draw.one_of(F16, F32, rows.FP8, "int32")
    return draw.out(rows.gather(draw.size(30), draw.tokens(), draw.size(2100), dtype))


def combine_rows(draw):
    if draw.flag():
        return draw.out(rows.unpermute(*_moved(draw), draw.dtype(), offsets=draw.flag()))
    return draw.out(rows.summed(*_moved(draw), draw.dtype(), **draw.flags("ids", "mapped")))


def skinny_matmul(draw):
    options = draw.some(weight_dtype=F32, out_dtype=draw.dtype()) | {"bias_axes": draw.between(0, 2)}
    return draw.out(matmul.skinny(draw.tokens(130), draw.size(140), draw.size(600), draw.dtype(), **options))


def grouped_matmul(draw):
    sizes = draw.lengths(70, sequences=6), draw.size(140), draw.size(300)
    return draw.out(matmul.grouped(*sizes, draw.dtype(), margin=draw.padding(), bias=draw.flag()))


def fused_experts(draw):
    experts, format = draw.size(9, least=2), draw.one_of(None, None, "mxfp4", "uint4:32:asymmetric", "fp8:row")
    sizes = draw.tokens(20), draw.size(min(experts, 4)), experts
    options = formula(draw) | draw.flags("biases", "weight_on_input")
    options |= draw.some(ranks=2, shared=draw.size(70), scale=2.5)
    widths, dtype = [draw.size(160, least=8, step=32 if format else 1) for _ in range(2)], draw.dtype()
    # Integer weights and their scales may both be rounded to 16 bits, which the comparison has no room for.
    case = moe.layer(*sizes, *widths, F32 if format == "uint4:32:asymmetric" else dtype, **options)
    return draw.out(moe.quantized(case, format) if format and not draw.empty else case)

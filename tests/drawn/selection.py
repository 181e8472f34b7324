"""Strategies of the ops that choose or look up tokens and positions."""

from cases import indexer, sampling, tokens
from cases.case import edited
from cases.data import BF16, F32, INT32_MAX
from cases.rows import FP8


def sample(draw):
    vocabulary = draw.size(draw.one_of(100, 2000, 20000))

    def settings():
        top_k = draw.one_of(0, draw.size(vocabulary + 1), draw.size(9))
        return draw.one_of(0, 0.7, 1, 20), top_k, draw.one_of(1, 0.31, 0.93)

    case = sampling.sampling("drawn", [settings() for _ in range(draw.tokens(7))], vocabulary, draw.dtype())
    return edited("ties", case, sampling.ties) if draw.flag() else case


def select_top_k(draw):
    columns, queries = draw.size(draw.one_of(300, 9000), least=6), draw.one_of(1, 1, 3)
    ends = [draw.one_of(columns, draw.between(-1, columns + 2)) for _ in range(draw.tokens(9 // queries))]
    starts = [draw.between(-1, columns // 2) for _ in ends] if queries == 1 and draw.flag() else None
    return draw.out(indexer.top_k("drawn", columns, draw.size(300), draw.dtype(), ends, starts, queries))


def positions_to_slots(draw):
    options = draw.flags("counts") | draw.some(runs=draw.size(5), sequences=draw.size(9), max_pages=draw.size(9))
    return draw.out(indexer.slots(draw.tokens(20), draw.size(300), draw.size(64), **options))


def embed(draw):
    rows, start, padding, added = draw.size(40), draw.between(0, 99), draw.between(0, 5), draw.between(0, 5)
    shard = {"start": start, "end": start + rows, "added_start": 200, "added_end": 200 + added, "padding": padding}
    sizes = rows + padding + added, draw.tokens(), draw.size(2100)
    return draw.out(tokens.embedding(*sizes, draw.one_of(BF16, F32, FP8), **draw.one_of({}, shard)))


def hash_ngrams(draw):
    sizes = draw.size(9, least=2), draw.size(9), draw.one_of(9, 2**17, INT32_MAX)
    return tokens.ngrams(draw.lengths(12, sequences=6), *sizes, padding=draw.padding())


def penalize_repeats(draw):
    options = {"mask": draw.one_of("bool", "uint8"), "both": draw.flag(), "penalty": draw.dtype()}
    return tokens.repeats(draw.tokens(20), draw.size(4200), draw.dtype(), **options)

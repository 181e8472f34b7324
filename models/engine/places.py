"""The host's side of a scoring: which rows of a step need one, packing them, and reading what it found."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ...interop.contracts.indexer import MAX_COLUMNS
from ..limits import Scoring
from ..runners.packing import Packed
from ..runners.scoring import Rows, scoring_layout
from .request import Request, Score
from .scheduler import Chunk


class Place(NamedTuple):
    """A row of a step's hidden states, which predicts a request's token at `position`."""

    request: Request
    position: int
    hidden_row: int

    @property
    def is_in_prompt(self) -> bool:
        return self.position < self.request.prompt_length

    @property
    def top(self) -> int:
        """How many of the likeliest tokens to report."""
        params = self.request.params
        return (params.prompt_logprobs if self.is_in_prompt else params.logprobs) or 0


def places_to_score(chunks: Sequence[Chunk], *, every_draw: bool) -> Iterator[Place]:
    """The places of a step that need a second look. A prompt's are given once, even if it is run again."""
    first_row = 0
    for request, start, end, drafts in chunks:
        positions = [*range(request.unscored.start, min(request.unscored.stop, end + 1))]
        request.unscored = request.unscored[len(positions) :]
        if end >= len(request.token_ids) and (every_draw or request.needs_scoring):
            positions += range(end - len(drafts), end + 1)
        for position in positions:
            yield Place(request, position, first_row + position - 1 - start)
        first_row += end - start


def pack_places(scoring: Scoring, places: Sequence[Place]) -> Packed:
    """Lay out a scoring in which `places[row]` is row `row`."""
    layout = scoring_layout(scoring)
    packed = layout.padding()
    rows = Rows(**layout.cut(packed, packed.view(np.float32)))
    for row, place in enumerate(places):
        request, params = place.request, place.request.params
        rows.hidden_rows[row], rows.top_ends[row] = place.hidden_row, MAX_COLUMNS if place.top else 0
        if place.is_in_prompt:
            rows.given[row] = request.token_ids[place.position]
            continue
        rows.state_slots[row], rows.steps[row] = request.state_slot, place.position - request.prompt_length
        rows.temperature[row], rows.top_k[row], rows.top_p[row], rows.seeds[row] = request.sampling
        rows.block_table[row, : len(request.pages)] = request.pages
        rows.lengths[row], rows.prompt_lengths[row] = place.position, request.prompt_length
        rows.repetition[row] = params.repetition_penalty
        rows.frequency[row], rows.presence[row] = params.frequency_penalty, params.presence_penalty
        if params.min_p:
            rows.margin[row] = -math.log(params.min_p) * float(rows.temperature[row])
    return packed


def read_scores(places: Sequence[Place], results: Packed) -> Iterator[Score]:
    """What `score` found for each place."""
    ids, bits = np.hsplit(results[: len(places)], 2)
    for place, row_ids, row_logprobs in zip(places, ids.tolist(), bits.view(np.float32).tolist(), strict=True):
        (token, logprob), *likeliest = zip(row_ids, row_logprobs, strict=True)
        ranked = sorted((pair for pair in likeliest if pair[0] >= 0), key=lambda pair: -pair[1])
        yield Score(token, logprob, dict(ranked[: place.top]))

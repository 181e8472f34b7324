"""A deployment of latent attention, as the calls that it will make."""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from .contracts import CONTRACTS
from .contracts.checks import FLOATS, Result, expect_choice, expect_count
from .contracts.mla_prefill import CHUNK_ROWS
from .formats import FP8
from .records import record_named


class Call(NamedTuple):
    """An op's arguments by name, with a shape and a dtype in place of each array. It is a key to what it compiles."""

    op: str
    arrays: tuple[tuple[str, Result], ...]
    options: tuple[tuple[str, Any], ...]


@dataclasses.dataclass(frozen=True, kw_only=True)
class LatentConfig:
    """What a backend's `warmup` needs to know of `latent_prefill` and `latent_attention`. It holds no length.

    Prefill is compiled for queries in `dtype` and in fp8, and so is decode over a plain fp8 cache.

    Attributes:
        heads: those of the queries.
        scale: of the scores.
        pages: in the cache.
        page_size: the tokens in a page.
        max_pages: the width of a block table.
        prefill_batches: the `(tokens, sequences)` to which calls of `latent_prefill` are padded.
        decode_batches: likewise for `latent_attention`.
        context_rows: as in `latent_prefill`. Calls with no cache are compiled in any case.
        chunk_rows: as in `latent_prefill`.
        plain_size: with the next three, as in `latent_prefill`. The defaults are DeepSeek-V3's.
        dtype: that of the model.
        fp8_cache: whether the cache is plain fp8. Calls then give `cache_scale`, and `q_scale` with fp8 decode queries,
            each of shape `[1]`.
        record: the cache's record, if it holds one.
    """

    heads: int
    scale: float
    pages: int
    page_size: int
    max_pages: int
    prefill_batches: Sequence[tuple[int, int]] = ()
    decode_batches: Sequence[tuple[int, int]] = ()
    context_rows: int = 0
    chunk_rows: int = CHUNK_ROWS
    plain_size: int = 128
    rope_size: int = 64
    value_size: int = 128
    latent_size: int = 512
    dtype: str = "bfloat16"
    fp8_cache: bool = False
    record: str | None = None

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            if field.type is int:
                expect_count(field.name, getattr(self, field.name))
        for name in ("prefill_batches", "decode_batches"):
            for batch in getattr(self, name):
                if not (
                    isinstance(batch, Sequence) and len(batch) == 2 and all(type(n) is int and n > 0 for n in batch)
                ):
                    raise ValueError(f"{name} must hold (tokens, sequences), both positive, got {batch!r}")
        expect_choice("dtype", self.dtype, FLOATS)
        if self.fp8_cache and self.record:
            raise ValueError("give fp8_cache or record, not both")
        for op, arrays, options in self._calls():
            CONTRACTS[op](**dict(arrays), **dict(options))

    def _calls(self) -> Iterator[Call]:
        def call(op: str, **arguments: Any) -> Call:
            arrays = tuple(item for item in arguments.items() if isinstance(item[1], Result))
            return Call(op, arrays, tuple(item for item in arguments.items() if item not in arrays))

        heads, dtype, width, one = self.heads, self.dtype, self.latent_size + self.rope_size, Result((1,), "float32")
        row = (record_named(self.record).size, "uint8") if self.record else (width, FP8 if self.fp8_cache else dtype)

        def paged(sequences: int) -> dict[str, Any]:
            return {
                "cache": Result((self.pages, self.page_size, row[0]), row[1]),
                "block_table": Result((sequences, self.max_pages), "int32"),
                "record": self.record,
                "cache_scale": one if self.fp8_cache else None,
            }

        for (tokens, sequences), q_dtype in itertools.product(self.prefill_batches, (dtype, FP8)):
            starts = Result((sequences + 1,), "int32")
            new = {
                "q": Result((tokens, heads, self.plain_size + self.rope_size), q_dtype),
                "latent": Result((tokens, self.latent_size), dtype),
                "k_rope": Result((tokens, self.rope_size), dtype),
                "key_weight": Result((heads, self.plain_size, self.latent_size), dtype),
                "value_weight": Result((heads, self.value_size, self.latent_size), dtype),
                "query_starts": starts,
            }
            yield call("latent_prefill", **new, scale=self.scale)
            if self.context_rows:
                context = {"context_starts": starts, "context_rows": self.context_rows, "chunk_rows": self.chunk_rows}
                yield call("latent_prefill", **new, **paged(sequences), **context, scale=self.scale)

        q_dtypes = (dtype, FP8) if self.fp8_cache else (dtype,)
        for (tokens, sequences), q_dtype in itertools.product(self.decode_batches, q_dtypes):
            yield call(
                "latent_attention",
                q=Result((tokens, heads, width), q_dtype),
                query_starts=Result((sequences + 1,), "int32"),
                kv_lengths=Result((sequences,), "int32"),
                q_scale=one if q_dtype == FP8 else None,
                scale=self.scale,
                value_size=self.latent_size,
                **paged(sequences),
            )


def calls_of(config: LatentConfig) -> list[Call]:
    """Each distinct call."""
    if not isinstance(config, LatentConfig):
        raise TypeError(f"config must be a gemel.interop.LatentConfig, got {type(config).__name__}")
    return list(dict.fromkeys(config._calls()))

"""The running softmax, and the storing of its result."""

import math
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl

from ..quantization.codes import result_in_fp8
from ..targets.base import Program, spread
from ..targets.exact import Exact
from .problem import Problem, Refs, entry_of
from .scores import by_row
from .work import Work

# The running maximum starts finite, so that a row with every key masked never computes inf - inf.
NO_SCORE = -1e30


class Softmax(NamedTuple):
    """A softmax-weighted sum in progress, in base 2."""

    peak: Array
    total: Array
    weighted: Array

    @staticmethod
    def start(rows: int, width: int, work: Work, sinks: Array | None) -> "Softmax":
        """The state before any key. A sink is a score that the first split has seen already."""
        peak, total = jnp.full(rows, NO_SCORE, jnp.float32), jnp.zeros(rows, jnp.float32)
        if sinks is not None:
            counts = work.sequence.real & (work.split == 0)
            sinks = jnp.minimum(sinks, jnp.where(counts, jnp.float32(math.inf), -math.inf))
            peak = jnp.maximum(sinks, peak)
            total = jnp.exp2(sinks - peak)
        return Softmax(peak, total, jnp.zeros((rows, width), jnp.float32))

    def weigh(self, scores: Array, scale: Array | float) -> tuple[Array, "Softmax"]:
        """A block's weights, and the state to which their product with the values is still to be added."""
        weights, decay, state = self.advance(scores, scale)
        return weights, state._replace(weighted=self.weighted * spread(decay, self.weighted))

    def advance(self, scores: Array, scale: Array | float) -> tuple[Array, Array, "Softmax"]:
        """A block's weights, each row's decay, and a state whose `weighted` has yet to be multiplied by that.

        `scale` must be positive. It then commutes with the maximum, and joins the subtraction as one fused operation.
        """
        peak = jnp.maximum(self.peak, jnp.max(scores, 1) * scale)
        weights, decay = jnp.exp2(scores * by_row(scale, scores) - spread(peak, scores)), jnp.exp2(self.peak - peak)
        total = self.total * decay + jnp.sum(weights, 1)
        return weights, decay, Softmax(peak, total, self.weighted)

    def store(self, p: Program, problem: Problem, refs: Refs, work: Work) -> None:
        """Write the result. Programs that differ only in their columns write the same log-sum-exp."""
        end_row, tables = work.end_row, refs.tables
        if not problem.zero_padding and problem.plan.splits == 1:
            end_row = jnp.minimum(end_row, problem.start_of(refs.query_starts, problem.sequences) * problem.plan.group)
        factor = jnp.where(self.total == 0, 0, 1 / self.total)
        if tables.v_scale is not None:
            factor *= entry_of(tables.v_scale, problem.table_shapes.v_scale, work.sequence.index, work.kv_head)
        attended = self.weighted * spread(factor, self.weighted)
        if tables.out_scale is not None:
            rows, width = attended.shape
            attended = result_in_fp8(Exact(problem.target, p), attended, p.load(tables.out_scale, (rows, width)))
        part = (slice(None), work.kv_head, slice(None), work.split)
        columns = (
            slice(None) if problem.value_width == problem.value_size else pl.ds(work.first_column, problem.value_width)
        )
        p.store_rows(refs.out.at[*part, columns], work.first_row, end_row, attended)
        if refs.lse is not None:
            logs = self.peak * math.log(2) + jnp.log(self.total)
            p.store_rows(refs.lse.at[part], work.first_row, work.end_row, spread(logs, attended))

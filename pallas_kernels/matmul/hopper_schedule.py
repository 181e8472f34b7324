"""Which products Hopper's own body takes, and how it divides them. `docs/kernels.md` has the reasons."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax.experimental import pallas as pl

from ...interop.plans.decoding import Plan
from ...interop.plans.matmul import problem_of, tiles_per_item
from ...interop.tuning import tuned
from ..targets.base import Target
from .projection import Blocks, Projection

WGMMA_ROWS = 64
# The rows of weights in a product whose sums are scaled at each step.
SCALED_OUTPUTS = 128
_SHARED_BYTES, _MAX_STAGES = 225 * 1024, 8
_DECODING_PRODUCERS = 3


class _Tile(NamedTuple):
    outputs: int
    depth: int
    most_stages: int


class Schedule(NamedTuple):
    """Launch settings.

    Attributes:
        outputs: the rows of weights in a tile, both parts of a gate.
        depth: the inputs in a stage.
        tiles: the tiles in an item of work, which share one look-up of their routes.
        dtype: that of the operands in shared memory.
        decodes_x: whether the producers' threads decode `x`, rather than copy it.
        decodes_weights: likewise.
        gathers_x: whether they fetch its rows at all, rather than the copy engine.
    """

    outputs: int
    depth: int
    tiles: int
    stages: int
    producers: int
    consumers: int
    plan: Plan | None
    dtype: Any
    decodes_x: bool
    decodes_weights: bool
    gathers_x: bool

    @property
    def decodes(self) -> bool:
        """Whether either operand is decoded."""
        return self.decodes_x or self.decodes_weights


def supports(job: Projection) -> bool:
    """The tensor cores read operands of 8 or 16 bits, in tiles of 8 rows by 128 bytes."""
    if job.quantization:
        return job.width % 8 == 0 and _plan(job) is not None
    dtype = job.weights.dtype
    return job.x.dtype == dtype and dtype.itemsize == 2 and job.inputs % 64 == 0 and job.width % 8 == 0


def block_size(routes_per_expert: float) -> int:
    """64 routes for each consumer warpgroup."""
    return WGMMA_ROWS if routes_per_expert <= 64 else 2 * WGMMA_ROWS


def choose_schedule(job: Projection, blocks: Blocks, target: Target) -> Schedule:
    """The widest tile that leaves work for every processor. A narrow one goes deeper, to keep as much in flight."""
    likely_blocks = min(blocks.most(job), len(job.weights) + job.out.shape[0] // blocks.size)
    all_outputs, large, plan = job.weights.shape[1], blocks.size > WGMMA_ROWS, _plan(job)
    decodes = bool(plan and plan.x and not plan.x.as_stored), bool(plan and not plan.weights.as_stored)
    # Decoding takes registers from the accumulator, and so does a scale for each column at each step.
    is_wide = large and not any(decodes) and not (plan and plan.step and not in_one_block(job, plan, SCALED_OUTPUTS))
    outputs = 256 if is_wide else 128
    while outputs > 16 * job.parts and (
        likely_blocks * all_outputs < outputs * target.processors or outputs >= 2 * all_outputs
    ):
        outputs //= 2
    if plan:
        depth = math.gcd(job.inputs, plan.step or (128 if large or outputs > 32 or decodes[0] else 256))
    else:
        depth = math.gcd(job.inputs, 64 if large else 128 if outputs > 32 else 256)
    dtype, tile = jnp.dtype(plan.dtype if plan else job.x.dtype), _Tile(outputs, depth, _MAX_STAGES)
    if not job.batch_invariant:
        # A step that has scales sets the depth. Otherwise it is whole rows of the swizzle.
        depths = [each for each in (64, 128, 256) if job.inputs % each == 0 and each * dtype.itemsize >= 128]
        choices: dict[str, Sequence[int]] = {"outputs": (32, 64, 128, 256), "most_stages": (3, 4, 6)}
        choices |= {} if plan and plan.step else {"depth": depths}
        tile = tuned(target.card, "pallas.blocks", tile, problem_of(job, block=blocks.size), **choices)
    outputs, depth, most_stages = tile
    assert job.inputs % depth == 0, "the ring has no partial stage"
    most_tiles = min(3072 // job.inputs, 8) if large else 1
    tiles = tiles_per_item(pl.cdiv(all_outputs, outputs), most_tiles, likely_blocks, target.processors)

    stages = min(_SHARED_BYTES // (dtype.itemsize * depth * (blocks.size + outputs)), most_stages)
    # A producer that decodes waits for its own loads, so several take turns. Each keeps to its own stages.
    producers = _DECODING_PRODUCERS if any(decodes) and not large else 1
    stages -= stages % producers
    if stages < 2:
        raise ValueError(f"a tile of {outputs} by {depth} leaves no room for a ring of stages")
    # The copy engine cannot follow a list, and Mosaic GPU gives it only whole tiles of 8 rows.
    rows, consumers = job.x.shape[0], blocks.size // WGMMA_ROWS
    gathers_x = blocks.routes is not None or any(decodes) or rows % 8 != 0 or rows < blocks.size
    return Schedule(outputs, depth, tiles, stages, producers, consumers, plan, dtype, *decodes, gathers_x)


def in_one_block(job: Projection, plan: Plan, columns: int) -> bool:
    """Whether each aligned run of these `columns`, in either part, has one scale a step."""
    is_aligned = job.parts == 1 or (job.width % columns == 0 and not job.interleaved)
    return plan.weights.stage != "step" or (is_aligned and plan.weights.rows % columns == 0)


def _plan(job: Projection) -> Plan | None:
    """The narrowest plan whose sums and steps are whole tiles, if there is one."""
    plans = (job.quantization.plan("8-bit"), job.quantization.plan("bfloat16")) if job.quantization else ()
    fits = (plan for plan in plans if plan.itemsize <= 2 and math.gcd(job.inputs, plan.step) * plan.itemsize % 128 == 0)
    return next(fits, None)

"""The latent attention body for Hopper's tensor cores. `docs/kernels.md` explains the schedule."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from ...interop.latent_plan import HOPPER_COLUMNS, HOPPER_KEYS, HOPPER_ROPE, HOPPER_ROWS
from ..attention.softmax import Softmax
from ..targets import mosaic_rows
from ..targets.base import Ref, spread
from ..targets.mosaic import WARPGROUP_AXIS, MosaicProgram, swizzled
from ..targets.sources import Gathered, Source
from .problem import Problem, Refs
from .producer import STAGES, Ring, produce, slot_of
from .work import Work

WARPGROUPS = 3
# A processor has 504 registers for each thread of three warpgroups, which all start with a third of them.
_LEADER_REGISTERS, _FOLLOWER_REGISTERS, _PRODUCER_REGISTERS = 208, 160, 136


class Handover(NamedTuple):
    """What the leader gives the follower at each step: a block's weights, and a factor for each row's sums."""

    weights: Ref
    factors: Ref
    published: Ref

    def publish(self, factors: Array) -> None:
        """Hand over `factors`, and any weights that have been stored."""
        self.factors[...] = factors
        plgpu.commit_smem()
        plgpu.barrier_arrive(self.published)

    def receive(self) -> Array:
        """The next factors."""
        plgpu.barrier_wait(self.published)
        return plgpu.load(self.factors, layout=plgpu.Layout.WGMMA.reduce(1), optimized=False)


def body(problem: Problem) -> Callable[..., None]:
    """A producer warpgroup fetches, a leader scores, and the leader and a follower each sum half of the columns."""

    def latent_attention_kernel(p: MosaicProgram, *arguments: Ref) -> None:
        work, role = Work.of(p, problem, Refs(*arguments)), lax.axis_index(WARPGROUP_AXIS)

        def assign_roles(ring: Ring, handover: Handover, queries: list[Ref]) -> None:
            @pl.when(role == 0)
            def _() -> None:
                plgpu.set_max_registers(_LEADER_REGISTERS, action="increase")
                _lead(work, ring, handover, queries)

            @pl.when(role == 1)
            def _() -> None:
                plgpu.set_max_registers(_FOLLOWER_REGISTERS, action="decrease")
                _follow(work, ring, handover)

            @pl.when(role == 2)
            def _() -> None:
                plgpu.set_max_registers(_PRODUCER_REGISTERS, action="decrease")
                produce(problem, work.sources, ring)

        ring = Ring(
            swizzled((STAGES, HOPPER_KEYS, problem.head_size), problem.operands),
            plgpu.Barrier(num_barriers=STAGES),
            plgpu.Barrier(num_arrivals=2, num_barriers=STAGES),
        )
        weights = swizzled((HOPPER_ROWS, HOPPER_KEYS), problem.operands)
        handover = Handover(weights, plgpu.SMEM((HOPPER_ROWS,), jnp.float32), plgpu.Barrier())
        widths = [problem.value_size] + [HOPPER_ROPE] * (problem.head_size > problem.value_size)
        queries = [swizzled((HOPPER_ROWS, width), problem.operands) for width in widths]
        pl.when(work.first_row < work.end_row)(
            lambda: pl.run_scoped(assign_roles, ring, handover, queries, collective_axes=WARPGROUP_AXIS)
        )

    return latent_attention_kernel


def _lead(work: Work, ring: Ring, handover: Handover, queries: list[Ref]) -> None:
    p, loader, problem = MosaicProgram((), None), MosaicProgram((), (HOPPER_ROWS, 64)), work.problem
    tiles = [work.queries(loader, i * problem.value_size, ref.shape[1]) for i, ref in enumerate(queries)]
    for ref, tile in zip(queries, tiles, strict=True):
        mosaic_rows.stage(loader, ref, jnp.int32(0), tile)
    plgpu.commit_smem()
    factor = work.score_factor()

    def await_follower(step: Array) -> None:
        pl.when(step > 0)(lambda: plgpu.barrier_wait(ring.released.at[slot_of(step - 1)]))

    def attend(source: Source, block: Array, step: Array, state: Softmax) -> tuple[Array, Softmax]:
        scores = _scores(work, queries, ring, step, Gathered(p, source, block * HOPPER_KEYS, HOPPER_KEYS))
        weights, decay, state = state.advance(scores, factor)
        await_follower(step)
        handover.weights[...] = weights.astype(problem.operands)
        handover.publish(decay)
        return step + 1, state._replace(weighted=_add_block(state.weighted, decay, handover, ring, step, 0))

    carry = jnp.int32(0), work.first_state()._replace(weighted=_no_sums())
    for source in work.sources:
        carry = lax.fori_loop(source.begin, source.end, lambda i, carry, own=source: attend(own, i, *carry), carry)
    steps, state = carry
    factors = work.finish(p, state)
    await_follower(steps)
    handover.publish(factors)
    work.store(mosaic_rows.WideningProgram(), 0, HOPPER_COLUMNS, state.weighted, factors)


def _follow(work: Work, ring: Ring, handover: Handover) -> None:
    def add(step: Array, sums: Array) -> Array:
        return _add_block(sums, handover.receive(), handover, ring, step, HOPPER_COLUMNS)

    sums = lax.fori_loop(0, sum(source.end - source.begin for source in work.sources), add, _no_sums())
    work.store(mosaic_rows.WideningProgram(), HOPPER_COLUMNS, HOPPER_COLUMNS, sums, handover.receive())


def _no_sums() -> Array:
    return jnp.zeros((HOPPER_ROWS, HOPPER_COLUMNS), jnp.float32)


def _scores(work: Work, queries: list[Ref], ring: Ring, step: Array, block: Gathered) -> Array:
    """A list's entries are read while the tensor cores multiply."""
    plgpu.barrier_wait(ring.arrived.at[slot_of(step)])
    mosaic_rows.order_after_copies()

    def multiply(total: Ref) -> Array:
        for i, query in enumerate(queries):
            keys = ring.rows.at[slot_of(step), :, pl.ds(i * queries[0].shape[1], query.shape[1])]
            plgpu.wgmma(total, query, keys.transpose((1, 0)))
        seen = work.seen(block)
        return jnp.where(seen, total[...], -jnp.inf)

    return pl.run_scoped(multiply, plgpu.WGMMAAccumulatorRef((HOPPER_ROWS, HOPPER_KEYS), jnp.float32))


def _add_block(sums: Array, decay: Array, handover: Handover, ring: Ring, step: Array, first_column: int) -> Array:
    values = ring.rows.at[slot_of(step), :, pl.ds(first_column, HOPPER_COLUMNS)]
    total = plgpu.WGMMAAccumulatorRef.init(sums * spread(decay, sums))
    sums = pl.run_state(lambda total: plgpu.wgmma(total, handover.weights, values))(total)
    plgpu.barrier_arrive(ring.released.at[slot_of(step)])
    return sums

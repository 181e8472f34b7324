"""The latent attention body for Hopper's tensor cores. `docs/kernels.md` explains the schedule."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from ...interop.plans.latent import HOPPER_COLUMNS, HOPPER_KEYS, HOPPER_ROPE, HOPPER_ROWS, hopper_registers
from ..attention.softmax import Softmax
from ..targets import mosaic_rows
from ..targets.base import Ref, Scalar, spread
from ..targets.mosaic import WARPGROUP_AXIS, MosaicProgram, swizzled
from .problem import Problem, Refs
from .producer import STAGES, Ring, produce, slot_of
from .work import Work

WARPGROUPS = 3
# What each thread of three warpgroups starts with.
_FIRST_REGISTERS = 168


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
    decodes = problem.stored != problem.operands

    def latent_attention_kernel(p: MosaicProgram, *arguments: Ref) -> None:
        work, role = Work.of(p, problem, Refs(*arguments)), lax.axis_index(WARPGROUP_AXIS)

        def assign_roles(ring: Ring, handover: Handover, queries: list[Ref]) -> None:
            duties = (
                lambda: _lead(work, ring, handover, queries),
                lambda: _follow(work, ring, handover),
                lambda: produce(problem, work.sources, ring),
            )
            for i, registers in enumerate(hopper_registers(decodes)):
                pl.when(role == i)(functools.partial(_with_registers, registers, duties[i]))

        ring = Ring(
            swizzled((STAGES, HOPPER_KEYS, problem.head_size), problem.operands),
            plgpu.SMEM((STAGES * HOPPER_KEYS,), jnp.float32) if work.sequence is None else None,
            # Asynchronous copies arrive by themselves, beside their threads.
            plgpu.Barrier(num_arrivals=1 if decodes else 2, num_barriers=STAGES),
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


def _with_registers(registers: int, duty: Callable[[], None]) -> None:
    plgpu.set_max_registers(registers, action="increase" if registers > _FIRST_REGISTERS else "decrease")
    duty()


def _lead(work: Work, ring: Ring, handover: Handover, queries: list[Ref]) -> None:
    p, loader, problem = MosaicProgram((), None), MosaicProgram((), (HOPPER_ROWS, 64)), work.problem
    tiles = [work.queries(loader, i * problem.value_size, ref.shape[1]) for i, ref in enumerate(queries)]
    for ref, tile in zip(queries, tiles, strict=True):
        mosaic_rows.stage(loader, ref, jnp.int32(0), tile)
    plgpu.commit_smem()
    factor = work.score_factor()

    def await_follower(step: Scalar) -> None:
        pl.when(step > 0)(lambda: plgpu.barrier_wait(ring.released.at[slot_of(step - 1)]))

    def attend(step: Array, state: Softmax) -> Softmax:
        weights, decay, state = state.advance(_scores(work, queries, ring, step), factor)
        await_follower(step)
        handover.weights[...] = weights.astype(problem.operands)
        handover.publish(decay)
        return state._replace(weighted=_add_block(state.weighted, decay, handover, ring, step, 0))

    state = lax.fori_loop(0, work.blocks, attend, work.first_state()._replace(weighted=_no_sums()))
    factors = work.finish(p, state)
    await_follower(work.blocks)
    handover.publish(factors)
    work.store(mosaic_rows.WideningProgram(), 0, HOPPER_COLUMNS, state.weighted, factors)


def _follow(work: Work, ring: Ring, handover: Handover) -> None:
    def add(step: Array, sums: Array) -> Array:
        return _add_block(sums, handover.receive(), handover, ring, step, HOPPER_COLUMNS)

    sums = lax.fori_loop(0, work.blocks, add, _no_sums())
    work.store(mosaic_rows.WideningProgram(), HOPPER_COLUMNS, HOPPER_COLUMNS, sums, handover.receive())


def _no_sums() -> Array:
    return jnp.zeros((HOPPER_ROWS, HOPPER_COLUMNS), jnp.float32)


def _scores(work: Work, queries: list[Ref], ring: Ring, step: Array) -> Array:
    plgpu.barrier_wait(ring.arrived.at[slot_of(step)])
    mosaic_rows.order_after_copies()

    def multiply(total: Ref) -> Array:
        for i, query in enumerate(queries):
            keys = ring.rows.at[slot_of(step), :, pl.ds(i * queries[0].shape[1], query.shape[1])]
            plgpu.wgmma(total, query, keys.transpose((1, 0)))
        if ring.biases is None:
            seen = work.seen_in_sequence((work.sources[0].begin + step) * HOPPER_KEYS)
            return jnp.where(seen, total[...], -jnp.inf)
        own = ring.biases.at[pl.ds(slot_of(step) * HOPPER_KEYS, HOPPER_KEYS)]
        biases, products = plgpu.load(own, layout=plgpu.Layout.WGMMA.reduce(0), optimized=False), total[...]
        return products + spread(biases, products, 0)

    return pl.run_scoped(multiply, plgpu.WGMMAAccumulatorRef((HOPPER_ROWS, HOPPER_KEYS), jnp.float32))


def _add_block(sums: Array, decay: Array, handover: Handover, ring: Ring, step: Array, first_column: int) -> Array:
    values = ring.rows.at[slot_of(step), :, pl.ds(first_column, HOPPER_COLUMNS)]
    total = plgpu.WGMMAAccumulatorRef.init(sums * spread(decay, sums))
    sums = pl.run_state(lambda total: plgpu.wgmma(total, handover.weights, values))(total)
    plgpu.barrier_arrive(ring.released.at[slot_of(step)])
    return sums

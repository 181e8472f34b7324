"""The product of blocks of routes, for Hopper's copy engine and tensor cores. `docs/kernels.md` has the schedule."""

import dataclasses
import functools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from ..targets import mosaic_rows
from ..targets.base import Block, Listed, Ref, divide, iota
from ..targets.mosaic import WARPGROUP_AXIS, MosaicGpu, MosaicProgram, swizzled
from .decoding import IndexedRows, Operand, Rows, decoded, operands, rescaled, scales_of
from .hopper_schedule import WGMMA_ROWS, Schedule, choose_schedule
from .projection import Blocks, Projection, locate

# A warpgroup's work on one tile, given how many steps came before it and its place among the column tiles.
type Visit = Callable[[Array, Array], None]

_PRODUCER_REGISTERS, _CONSUMER_REGISTERS = 56, 224
_DECODED_RUN = 32  # A thread's adjacent codes: 16 bytes of 4-bit ones.


class Ring(NamedTuple):
    """The stages in shared memory, and the barriers that say when each has been filled and read."""

    x: Ref
    weights: Ref
    arrived: Ref
    released: Ref


@dataclasses.dataclass(frozen=True)
class Warpgroup:
    """What every warpgroup of a program sees. `role` counts the consumers, then the producers."""

    p: MosaicProgram
    job: Projection
    schedule: Schedule
    ring: Ring
    role: Array
    x: Operand
    weights: Operand

    @property
    def columns(self) -> int:
        """A tile's columns of the result."""
        return self.schedule.outputs // self.job.parts

    @property
    def steps(self) -> int:
        """The stages that a tile takes."""
        return self.job.inputs // self.schedule.depth


class Producer(Warpgroup):
    """Fills stages: by the copy engine, by its threads' copies of listed rows, or by decoding."""

    def prepare(self, listed: Listed, expert: Array) -> Visit:
        """Look up an item's rows."""
        job, schedule, ring = self.job, self.schedule, self.ring
        fetch_x = (self._x_decoder if schedule.decodes_x else self._x_copier)(listed._replace(divisor=job.divisor))
        fetch_weights = self._decode_weights if schedule.decodes_weights else self._copy_weights

        def fetch(before: Array, column_tile: Array) -> None:
            # Counted from the program's first step, this producer takes every `producers`-th.
            turn = self.role - schedule.consumers
            first = (
                lax.rem(turn + (schedule.producers - 1) * before, schedule.producers) if schedule.producers > 1 else 0
            )

            @pl.loop(first, self.steps, step=schedule.producers)
            def _(step: Array) -> None:
                slot, start = lax.rem(before + step, schedule.stages), step * schedule.depth
                pl.when(before + step >= schedule.stages)(lambda: plgpu.barrier_wait(ring.released.at[slot]))
                fetches = [lambda: fetch_weights(expert, column_tile, start, slot), lambda: fetch_x(start, slot)]
                # Copies start first, and run while the other operand is decoded.
                for each in reversed(fetches) if schedule.decodes_weights else fetches:
                    each()
                if schedule.decodes:
                    plgpu.commit_smem()
                    plgpu.barrier_arrive(ring.arrived.at[slot])

        return fetch

    def _x_copier(self, listed: Listed) -> Callable[[Array, Array], None]:
        copy = mosaic_rows.row_copier(self.x.codes, listed, self.schedule.depth)
        return lambda start, slot: copy(start, self.ring.x, self.ring.arrived, slot)

    def _x_decoder(self, listed: Listed) -> Callable[[Array, Array], None]:
        shape = (listed.count, self.schedule.depth)
        p = MosaicProgram((), shape, _DECODED_RUN)
        rows = IndexedRows.listed(p, self.job.inputs, self.x.codes, listed, shape)
        return lambda start, slot: mosaic_rows.stage(
            p, self.ring.x, slot * shape[0], decoded(self.x, rows, start, shape)
        )

    def _copy_weights(self, expert: Array, column_tile: Array, start: Array, slot: Array) -> None:
        for part in range(self.job.parts):
            source = self.job.part(self.weights.codes.ref.at[expert], part)
            plgpu.copy_gmem_to_smem(
                source.at[pl.ds(column_tile * self.columns, self.columns), pl.ds(start, self.schedule.depth)],
                self.ring.weights.at[slot, pl.ds(part * self.columns, self.columns)],
                self.ring.arrived.at[slot],
            )

    def _decode_weights(self, expert: Array, column_tile: Array, start: Array, slot: Array) -> None:
        shape = (self.columns, self.schedule.depth)
        p = MosaicProgram((), shape, _DECODED_RUN)
        for part in range(self.job.parts):
            rows = self.job.outputs(p, expert, part, column_tile * self.columns + iota(shape, 0), self.columns)
            first_row = slot * self.schedule.outputs + part * self.columns
            mosaic_rows.stage(p, self.ring.weights, first_row, decoded(self.weights, rows, start, shape))


class Consumer(Warpgroup):
    """Multiplies 64 of a block's routes, and stores them."""

    def prepare(self, bias: Ref, factors: Ref, addend: Ref, out: Ref, listed: Listed, expert: Array) -> Visit:
        """Look up this consumer's rows of an item."""
        p, job, shape = self.p, self.job, (WGMMA_ROWS, self.columns)
        listed = listed._replace(first=listed.first + self.role * WGMMA_ROWS, count=WGMMA_ROWS)
        factor = None if factors is None else p.load_listed(factors, listed, self.columns)
        store = mosaic_rows.row_storer(out, listed, self.columns)
        x_rows = job.quantization and IndexedRows.listed(
            p, job.inputs, self.x.codes, listed._replace(divisor=job.divisor), (WGMMA_ROWS, 16)
        )

        def compute(before: Array, column_tile: Array) -> None:
            first = column_tile * self.columns
            sums = self._scaled_sums(x_rows, expert, before, first) if x_rows else self._sums(before, self.steps)
            offsets = None if bias is None else job.load_bias(p, bias.at[expert], column_tile, shape)
            result = job.finish(sums, offsets, factor)
            if addend is not None:
                result += p.load_listed(addend.at[:, pl.ds(first, self.columns)], listed).astype(jnp.float32)
            store(first, result)

        if self.schedule.consumers == 1:
            return compute
        # An expert's last block is often half padding, which then leaves the tensor cores alone.
        _, has_rows = listed.row(listed.entry(0))
        return functools.partial(lax.cond, has_rows, compute, self._pass_over)

    def _sums(self, before: Array, steps: int) -> list[Array]:
        """Each part's sums over the next `steps` stages."""
        ring, schedule = self.ring, self.schedule
        # One product runs while the next is started, unless the producers are the slower and need the stage back.
        running = 1 if schedule.producers == 1 else 0

        def multiply(total: Ref) -> Array:
            @pl.loop(0, steps)
            def _(step: Array) -> None:
                slot = lax.rem(before + step, schedule.stages)
                plgpu.barrier_wait(ring.arrived.at[slot])
                mosaic_rows.order_after_copies()
                own_rows = ring.x.at[slot, pl.ds(self.role * WGMMA_ROWS, WGMMA_ROWS)]
                plgpu.wgmma(total, own_rows, ring.weights.at[slot].transpose((1, 0)))
                plgpu.wgmma_wait(running)
                pl.when(step > running - 1)(lambda: self._release(before + step - running))

            sums = total[...]
            if running:
                self._release(before + steps - 1)
            return sums

        dtype = jnp.int32 if schedule.dtype == jnp.int8 else jnp.float32
        sums = pl.run_scoped(multiply, plgpu.WGMMAAccumulatorRef((WGMMA_ROWS, schedule.outputs), dtype))
        return [sums[:, part * self.columns : (part + 1) * self.columns] for part in range(self.job.parts)]

    def _scaled_sums(self, x_rows: Rows, expert: Array, before: Array, first: Array) -> list[Array]:
        """Each part's sums of quantized operands, in the tile whose first column is `first`."""
        job, plan, columns, shape = self.job, self.schedule.plan, self.columns, (WGMMA_ROWS, self.columns)
        assert plan

        def outputs(column: Array) -> list[IndexedRows]:
            return [job.outputs(self.p, expert, part, column, columns) for part in range(job.parts)]

        each_column = outputs(first + iota(shape, 1))
        # A part that lies in one block of weights has one scale a step.
        is_aligned = job.parts == 1 or (job.width % columns == 0 and not job.interleaved)
        scaled = outputs(first) if is_aligned and plan.weights.rows % columns == 0 else each_column

        def add_step(step: Array, totals: list[Array]) -> list[Array]:
            start = step * self.schedule.depth
            scales = [scales_of("step", [(self.x, x_rows), (self.weights, part)], shape, start) for part in scaled]
            terms: Iterable[tuple[Array, Array, Any]] = zip(totals, self._sums(before + step, 1), scales, strict=True)
            return [total + sums.astype(jnp.float32) * scale for total, sums, scale in terms]

        zeros = [jnp.zeros(shape, jnp.float32)] * job.parts
        totals = lax.fori_loop(0, self.steps, add_step, zeros) if plan.step else self._sums(before, self.steps)
        return [rescaled(total, self.x, x_rows, self.weights, each_column[part]) for part, total in enumerate(totals)]

    def _pass_over(self, before: Array, column_tile: Array) -> None:
        @pl.loop(0, self.steps)
        def _(step: Array) -> None:
            plgpu.barrier_wait(self.ring.arrived.at[lax.rem(before + step, self.schedule.stages)])
            self._release(before + step)

    def _release(self, step: Array) -> None:
        plgpu.barrier_arrive(self.ring.released.at[lax.rem(step, self.schedule.stages)])


def project(target: MosaicGpu, job: Projection, blocks: Blocks) -> Array:
    """Run `job` with producer warpgroups that fetch for one or two consumers."""
    schedule = choose_schedule(job, blocks, target.processors)
    rows, consumers, steps = blocks.size, schedule.consumers, job.inputs // schedule.depth
    across = pl.cdiv(job.width, schedule.outputs // job.parts) // schedule.tiles
    # Bound by memory, programs stay and take turns at the items, so that loads never pause. Bound by the tensor cores,
    # each takes one item: turn by turn they would drift apart, and stop sharing what is in L2.
    programs = min(blocks.most(job) * across, target.processors) if consumers == 1 else blocks.most(job) * across
    lends_registers = consumers > 1 and not schedule.decodes

    def blocks_kernel(p: MosaicProgram, routes: Ref, experts: Ref, used: Ref, x: Ref, weights: Ref, *refs: Ref) -> None:
        bias, factors, addend, *scalings, out = refs
        blocks_used = blocks.most(job) if used is None else divide(used[0], rows)

        def each_tile(prepare: Callable[[Listed, Array], Visit]) -> None:
            @pl.loop(0, divide(blocks_used * across - p.ids[0] + programs - 1, programs))
            def _(turn: Array) -> None:
                block, place = locate(p.ids[0] + turn * programs, blocks_used, across)
                expert = jnp.int32(0) if experts is None else experts[block]
                visit = prepare(Listed(routes, block * rows, rows, job.out.shape[0]), expert)

                @pl.loop(0, schedule.tiles)
                def _(tile: Array) -> None:
                    visit((turn * schedule.tiles + tile) * steps, place * schedule.tiles + tile)

        def assign_roles(*ring: Ref) -> None:
            role = lax.axis_index(WARPGROUP_AXIS)
            shared = (p, job, schedule, Ring(*ring), role, *operands(schedule.plan, x, weights, scalings))

            @pl.when(role < consumers)
            def _() -> None:
                if lends_registers:
                    plgpu.set_max_registers(_CONSUMER_REGISTERS, action="increase")
                each_tile(functools.partial(Consumer(*shared).prepare, bias, factors, addend, out))

            @pl.when(role == consumers if schedule.producers == 1 else role >= consumers)
            def _() -> None:
                if lends_registers:
                    plgpu.set_max_registers(_PRODUCER_REGISTERS, action="decrease")
                each_tile(Producer(*shared).prepare)
                mosaic_rows.finish_copies()

        arrivals = (0 if schedule.decodes_weights else job.parts) + (not schedule.decodes_x) + schedule.decodes
        pl.run_scoped(
            assign_roles,
            swizzled((schedule.stages, rows, schedule.depth), schedule.dtype),
            swizzled((schedule.stages, schedule.outputs, schedule.depth), schedule.dtype),
            plgpu.Barrier(num_arrivals=arrivals, num_barriers=schedule.stages),
            plgpu.Barrier(num_arrivals=consumers, num_barriers=schedule.stages),
            collective_axes=WARPGROUP_AXIS,
        )

    factors = None if job.factors is None else job.factors.reshape(-1, 1)
    weights = job.weights if schedule.decodes_weights else job.in_parts(job.weights)
    inputs = (job.x, weights, job.bias_rows(), factors, job.addend, *job.scalings())
    [out] = dataclasses.replace(target, warpgroups=consumers + schedule.producers).launch(
        blocks_kernel,
        grid=(programs,),
        tile=None,
        scalars=[blocks.routes, blocks.experts, blocks.used],
        inputs=[None if array is None else Block(array) for array in inputs],
        outputs=[Block(job.out)],
    )
    return out

"""The product of blocks of routes, for Hopper's copy engine and tensor cores. `docs/kernels.md` has the schedule."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from ..targets import mosaic_rows
from ..targets.base import Block, Listed, Ref, Scalar, divide, iota
from ..targets.mosaic import WARPGROUP_AXIS, MosaicGpu, MosaicProgram, swizzled
from .decoding import IndexedRows, Operand, Rows, decoded, operands, rescaled, scales_of
from .hopper_schedule import SCALED_OUTPUTS, WGMMA_ROWS, Schedule, choose_schedule, in_one_block
from .projection import Blocks, Projection, locate

# A warpgroup's work on one tile, given how many steps came before it and its place among the column tiles.
type Visit = Callable[[Array, Array], None]

# A producer's and a consumer's, without and with both sums and products of a wide tile to hold.
_REGISTERS, _STEPPED_REGISTERS = (56, 224), (40, 232)
_NARROW = 16  # The columns of a tile that has one value for each row.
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
        if not self.schedule.gathers_x:
            rows = self.x.codes.ref.at[pl.ds(listed.first, listed.count)]
            return lambda start, slot: plgpu.copy_gmem_to_smem(
                rows.at[:, pl.ds(start, self.schedule.depth)], self.ring.x.at[slot], self.ring.arrived.at[slot]
            )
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
            p, job.inputs, self.x.codes, listed._replace(divisor=job.divisor), (WGMMA_ROWS, _NARROW)
        )

        def compute(before: Array, column_tile: Array) -> None:
            first = column_tile * self.columns
            sums = self._scaled_sums(x_rows, expert, before, first) if x_rows else self._sums(before)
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

    def _sums(self, before: Array) -> list[Array]:
        """Each part's sums over a tile's stages."""
        # One product runs while the next is started, unless the producers are the slower and need the stage back.
        running = 1 if self.schedule.producers == 1 else 0

        def multiply(total: Ref) -> Array:
            @pl.loop(0, self.steps)
            def _(step: Array) -> None:
                self._start_product(total, self._await(before + step), 0)
                plgpu.wgmma_wait(running)
                pl.when(step > running - 1)(lambda: self._release(before + step - running))

            sums = total[...]
            if running:
                self._release(before + self.steps - 1)
            return sums

        return _in_runs(pl.run_scoped(multiply, self._accumulator(self.schedule.outputs)), self.columns)

    def _scaled_sums(self, x_rows: Rows, expert: Array, before: Array, first: Array) -> list[Array]:
        """Each part's sums of quantized operands, in the tile whose first column is `first`."""
        plan, column = self.schedule.plan, first + iota((WGMMA_ROWS, self.columns), 1)
        totals = self._stepped_sums(x_rows, expert, before, first) if plan and plan.step else self._sums(before)
        outputs = (self.job.outputs(self.p, expert, part, column, self.columns) for part in range(self.job.parts))
        return [rescaled(total, self.x, x_rows, self.weights, own) for total, own in zip(totals, outputs, strict=True)]

    def _stepped_sums(self, x_rows: Rows, expert: Array, before: Array, first: Array) -> list[Array]:
        """As `_sums`, with each step's scales. While a consumer scales a product, the other has the tensor cores."""
        job, schedule = self.job, self.schedule
        assert schedule.plan
        at_once, run = min(schedule.outputs, SCALED_OUTPUTS), min(self.columns, SCALED_OUTPUTS)
        # A run of columns that has one scale a step takes so few registers that it can be loaded a step ahead.
        ahead = in_one_block(job, schedule.plan, run)
        shape = (WGMMA_ROWS, _NARROW if ahead else run)
        runs = [
            job.outputs(self.p, expert, part, first + left + (0 if ahead else iota(shape, 1)), self.columns)
            for part in range(job.parts)
            for left in range(0, self.columns, run)
        ]

        def scales_at(step: Scalar) -> list[Any]:
            sides = ([(self.x, x_rows), (self.weights, outputs)] for outputs in runs)
            return [scales_of("step", each, shape, step * schedule.depth) for each in sides]

        def multiply(slot: Array, top: int, total: Ref) -> Array:
            self._start_product(total, slot, top)
            return total[...]

        def add_step(step: Array, carry: tuple[list[Array], list[Array]]) -> tuple[list[Array], list[Array]]:
            totals, carried = carry
            loaded = scales_at(jnp.minimum(step + 1, self.steps - 1) if ahead else step)
            scales = carried if ahead else loaded
            slot, added = self._await(before + step), list[Array]()
            for top in range(0, schedule.outputs, at_once):
                products = pl.run_scoped(functools.partial(multiply, slot, top), self._accumulator(at_once))
                if top + at_once == schedule.outputs:
                    self._release(before + step)
                for each in _in_runs(products, run):
                    scale = jnp.concatenate([scales[len(added)]] * (run // shape[1]), 1)
                    # The compiler would put off the scaling, and need registers for all the step's products.
                    added.append(lax.optimization_barrier(totals[len(added)] + each.astype(jnp.float32) * scale))
            return added, loaded if ahead else []

        zeros = [jnp.zeros((WGMMA_ROWS, run), jnp.float32)] * len(runs)
        totals, _ = lax.fori_loop(0, self.steps, add_step, (zeros, scales_at(0) if ahead else []))
        return totals if len(totals) == job.parts else [jnp.concatenate(totals, 1)]

    def _accumulator(self, outputs: int) -> Any:
        dtype = jnp.int32 if self.schedule.dtype == jnp.int8 else jnp.float32
        return plgpu.WGMMAAccumulatorRef((WGMMA_ROWS, outputs), dtype)

    def _await(self, step: Array) -> Array:
        """The step's slot, once it is full."""
        slot = lax.rem(step, self.schedule.stages)
        plgpu.barrier_wait(self.ring.arrived.at[slot])
        if self.schedule.gathers_x:
            mosaic_rows.order_after_copies()
        return slot

    def _start_product(self, total: Ref, slot: Array, top: int) -> None:
        """Of this consumer's routes, and as many rows of weights from `top` as `total` has columns."""
        own_rows = self.ring.x.at[slot, pl.ds(self.role * WGMMA_ROWS, WGMMA_ROWS)]
        plgpu.wgmma(total, own_rows, self.ring.weights.at[slot, pl.ds(top, total.shape[1])].transpose((1, 0)))

    def _pass_over(self, before: Array, column_tile: Array) -> None:
        @pl.loop(0, self.steps)
        def _(step: Array) -> None:
            plgpu.barrier_wait(self.ring.arrived.at[lax.rem(before + step, self.schedule.stages)])
            self._release(before + step)

    def _release(self, step: Array) -> None:
        plgpu.barrier_arrive(self.ring.released.at[lax.rem(step, self.schedule.stages)])


def _in_runs(sums: Array, columns: int) -> list[Array]:
    return [sums[:, left : left + columns] for left in range(0, sums.shape[1], columns)]


def project(target: MosaicGpu, job: Projection, blocks: Blocks) -> Array:
    """Run `job` with producer warpgroups that fetch for one or two consumers."""
    schedule = choose_schedule(job, blocks, target)
    rows, consumers, steps = blocks.size, schedule.consumers, job.inputs // schedule.depth
    across = pl.cdiv(job.width, schedule.outputs // job.parts) // schedule.tiles
    # Bound by memory, programs stay and take turns at the items, so that loads never pause. Bound by the tensor cores,
    # each takes one item: turn by turn they would drift apart, and stop sharing what is in L2.
    programs = min(blocks.most(job) * across, target.processors) if consumers == 1 else blocks.most(job) * across
    lends_registers = consumers > 1 and not schedule.decodes
    is_stepped = schedule.plan and schedule.plan.step and schedule.outputs > SCALED_OUTPUTS
    producer_registers, consumer_registers = _STEPPED_REGISTERS if is_stepped else _REGISTERS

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
                    plgpu.set_max_registers(consumer_registers, action="increase")
                each_tile(functools.partial(Consumer(*shared).prepare, bias, factors, addend, out))

            @pl.when(role == consumers if schedule.producers == 1 else role >= consumers)
            def _() -> None:
                if lends_registers:
                    plgpu.set_max_registers(producer_registers, action="decrease")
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

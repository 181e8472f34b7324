"""Runs of rows padded to whole blocks, and the windows of them that a program writes."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl

from ..targets.base import Buffer, Program, Ref, Scalar, Target, divide, iota, list_length
from .lists import indices, or_new

# The slots that a program pads at once.
WINDOW = 512


class Runs(NamedTuple):
    """Where each key's routes lie, once they are padded to whole blocks."""

    counts: Array
    starts: Array
    ends: Array

    @staticmethod
    def of(p: Program, counts: Array, block_size: int) -> "Runs":
        padded = divide(counts + (block_size - 1), block_size) * block_size
        ends = p.prefix_sum(padded)
        return Runs(counts, ends - padded, ends)

    def store_offsets(self, p: Program, offsets: Ref) -> None:
        """Write 0, then as many ends as fit."""
        key = iota(self.ends.shape, 1)
        p.store_at(offsets, key, 0, key == 0)
        p.store_at(offsets, key + 1, self.ends, key < offsets.shape[0] - 1)


@dataclasses.dataclass(frozen=True)
class Blocks:
    """The buffers of a list in blocks, with a row for each adapter if there are any."""

    block_size: int
    rows: Buffer
    block_experts: Buffer
    used: Buffer

    @staticmethod
    def of(
        blocks: int, block_size: int, out: Array | None = None, labels: Array | None = None, used: Array | None = None
    ) -> "Blocks":
        return Blocks(block_size, or_new(out, blocks * block_size), or_new(labels, blocks), or_new(used, 1))

    @property
    def buffers(self) -> list[Buffer]:
        return [self.rows, self.block_experts, self.used]

    @property
    def slots(self) -> int:
        """Either buffer may reach further than the other."""
        return max(self.rows.shape[-1], self.block_experts.shape[-1] * self.block_size, 1)

    def padders(self, target: Target) -> int:
        """How many programs share the slots."""
        return min(pl.cdiv(self.slots, WINDOW), max(target.processors // 2, 1))

    def write(
        self,
        p: Program,
        refs: Sequence[Ref],
        runs: Runs,
        *,
        padder: Scalar,
        padders: int,
        sentinel: int,
        firsts: Array | None = None,
    ) -> None:
        """Write this program's share of the padding and the labels. With each run's first row, list the rows too."""
        (rows, block_experts, used), adapter = refs, p.ids[1]
        length, blocks, bins = self.rows.shape[-1], self.block_experts.shape[-1], runs.ends.shape[1]
        size = min(list_length(self.slots), WINDOW)
        after_last = indices(bins) - (bins - 1)
        # Offsets that do not ascend could ask for more blocks than there are.
        p.store_at(used, adapter + after_last, jnp.minimum(runs.ends, length), after_last == padder)

        @pl.loop(0, divide(pl.cdiv(self.slots, size) - padder + padders - 1, padders))
        def _(i: Array) -> None:
            first = (padder + i * padders) * size
            slot = first + indices(size)
            # A slot's expert is the number of runs that end at or before it.
            expert = p.prefix_sum(p.histogram(jnp.maximum(runs.ends - first, 0), size))
            padding = (expert == bins) | (slot >= p.take(runs.starts + runs.counts, expert))
            if firsts is None:
                p.store_at(rows, adapter * length + slot, sentinel, padding & (slot < length))
            else:
                row = jnp.where(padding, sentinel, slot + p.take(firsts - runs.starts, expert))
                p.store_at(rows, slot, row, slot < length)
            block = divide(slot, self.block_size)
            leads = (block * self.block_size == slot) & (block < blocks)
            p.store_at(block_experts, adapter * blocks + block, jnp.where(expert < bins, expert, -1), leads)

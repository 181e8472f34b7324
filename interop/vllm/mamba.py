"""vLLM's names for Mamba's recurrence. Its null slot is `null_block_id`, and here any negative one too."""

import math

import torch
from torch import Tensor

from ..contracts.checks import FLOATS, INDICES, expect
from .family import Family, numbers_below

REPLACES = {
    "selective_scan": ("selective_scan_fwd",),
    "selective_step": ("selective_state_update",),
    "chunked_scan": ("mamba_chunk_scan_combined_varlen",),
    "copy_pages": ("mamba_chunk_scan_combined_varlen",),
}


class MambaOps(Family):
    def selective_scan_fwd(
        self,
        u: Tensor,
        delta: Tensor,
        A: Tensor,
        B: Tensor,
        C: Tensor,
        D: Tensor | None,
        z: Tensor | None,
        delta_bias: Tensor | None,
        delta_softplus: bool,
        query_start_loc: Tensor | None,
        cache_indices: Tensor | None,
        has_initial_state: Tensor | None,
        ssm_states: Tensor,
        null_block_id: int,
        block_size: int,
        block_idx_first_scheduled_token: Tensor | None,
        block_idx_last_scheduled_token: Tensor | None,
        initial_state_idx: Tensor | None,
        cu_chunk_seqlen: Tensor | None,
        last_chunk_indices: Tensor | None,
    ) -> None:
        """Mamba-1, channels first. `delta` is overwritten with the result, and `z` with the gated one.

        A null sequence's tokens keep what they hold. Pieces between checkpoints may have any length.
        """
        is_ragged = query_start_loc is not None
        shape = expect("u", u, ("dim", "tokens") if is_ragged else ("batch", "dim", "length"), FLOATS)
        expect("delta", delta, shape, FLOATS)
        if z is not None:
            expect("z", z, shape, FLOATS)
        for name, tensor in (("B", B), ("C", C)):
            expect(name, tensor, (*shape[:-2], "groups", "state_size", shape[-1]), FLOATS)
        if query_start_loc is None:
            starts = numbers_below(len(u) + 1, u) * shape[-1]
        else:
            expect("query_start_loc", starts := query_start_loc, ("sequences + 1",), ("int32",))
        sequences = len(starts) - 1

        places = {}
        if block_idx_first_scheduled_token is None:
            slots = numbers_below(sequences, u) if cache_indices is None else cache_indices
            expect("cache_indices", slots, (sequences,), ("int32",))
        else:
            expect("cache_indices", cache_indices, (sequences, "blocks"), ("int32",))
            expect("block_idx_first_scheduled_token", block_idx_first_scheduled_token, (sequences,), INDICES)
            assert cache_indices is not None
            slots = _in_column("initial_state_idx", cache_indices, initial_state_idx)
            last = _in_column("block_idx_last_scheduled_token", cache_indices, block_idx_last_scheduled_token)
            if cu_chunk_seqlen is None:
                ends, kept = _after_blocks(cache_indices, starts, block_size)
            else:
                first = block_idx_first_scheduled_token
                ends, kept = _after_pieces(cache_indices, first, cu_chunk_seqlen, last_chunk_indices)
            places = {"destinations": last, "checkpoint_ends": ends, "checkpoint_slots": kept}
        if cache_indices is not None:
            slots = slots.masked_fill(slots == null_block_id, -1)

        def tokens_first(tensor: Tensor) -> Tensor:
            return tensor.movedim(-1, 0) if is_ragged else tensor.movedim(-1, 1).flatten(0, 1)

        x, overwritten = tokens_first(u), [delta] if z is None else [z, delta]
        results = [tensor.new_empty(x.shape) for tensor in overwritten]
        self.backend.selective_scan(
            x, tokens_first(delta), A, tokens_first(B), tokens_first(C), ssm_states, slots, query_starts=starts,
            has_state=torch.zeros_like(slots) if has_initial_state is None else has_initial_state, skip=D,
            gate=None if z is None else tokens_first(z), dt_bias=delta_bias, softplus=delta_softplus,
            **places, **dict(zip(("out", "out_ungated"), results, strict=False)),
        )  # fmt: skip
        owner = torch.searchsorted(starts[1:].contiguous(), numbers_below(len(x), u), right=True)
        is_live = (torch.nn.functional.pad(slots, (0, 1), value=-1)[owner] >= 0).view(*shape[:-2], 1, shape[-1])
        for tensor, result in zip(overwritten, results, strict=True):
            torch.where(is_live, result.view(*shape[:-2], shape[-1], shape[-2]).mT, tensor, out=tensor)

    def selective_state_update(
        self,
        state: Tensor,
        x: Tensor,
        dt: Tensor,
        A: Tensor,
        B: Tensor,
        C: Tensor,
        D: Tensor | None = None,
        dt_bias: Tensor | None = None,
        z: Tensor | None = None,
        dt_softplus: bool = False,
        state_batch_indices: Tensor | None = None,
        dst_state_batch_indices: Tensor | None = None,
        null_block_id: int = 0,
        out: Tensor | None = None,
        num_accepted_tokens: Tensor | None = None,
        cu_seqlens: Tensor | None = None,
        is_blackwell: bool = False,
        enable_stochastic_rounding: bool = False,
        cache_philox_rounds: int = 0,
        *,
        rounding_key: Tensor | None = None,
    ) -> None:
        """Advance `state` and write `out`. A null sequence starts from zeros, and stores nothing.

        Stochastic rounding works on any device. Its noise comes from the int32 `[1]` `rounding_key`, which is otherwise
        drawn from torch's generator, and not from Philox. As in vLLM, speculation rounds to nearest.
        """
        expect("out", out, tuple(x.shape), FLOATS)
        expect("dt", dt, tuple(x.shape), FLOATS)
        expect("A", A, (*x.shape[1:], "state_size"), FLOATS)
        if num_accepted_tokens is not None and state_batch_indices is None:
            raise ValueError("num_accepted_tokens needs state_batch_indices")
        sequences = len(x) if cu_seqlens is None else len(cu_seqlens) - 1

        def table(name: str, indices: Tensor | None, default: Tensor) -> Tensor:
            if indices is None:
                return default
            indices = (indices[:, None] if indices.ndim == 1 else indices)[:sequences]
            expect(name, indices, (sequences, "columns"), ("int32",))
            return indices.masked_fill(indices == null_block_id, -1)

        sources = table("state_batch_indices", state_batch_indices, numbers_below(sequences, x)[:, None])
        targets = table("dst_state_batch_indices", dst_state_batch_indices, sources)
        if num_accepted_tokens is None:
            source, targets, accepted = sources[:, :1], targets[:, :1], None
        else:
            source = _in_column("num_accepted_tokens", sources, (num_accepted_tokens - 1).clamp(min=0))[:, None]
            accepted = torch.ones_like(source[:, 0])
        slots, targets = source.clamp(min=0).expand_as(targets), targets.masked_fill(source < 0, -1)
        if accepted is None:
            slots, targets = slots[:, 0], targets[:, 0]
        if not enable_stochastic_rounding or accepted is not None:
            rounding_key = None
        elif rounding_key is None:
            rounding_key = torch.randint(2**31, (1,), dtype=torch.int32, device=x.device)

        if x.ndim == 3:
            # Mamba-2 passes each head's scalars as broadcasts.
            if _is_broadcast(dt, 2) and (dt_bias is None or _is_broadcast(dt_bias, 1)):
                dt, dt_bias = dt[:, :, 0], None if dt_bias is None else dt_bias[:, 0]
            A, D = A[:, 0, 0] if _is_broadcast(A, 1) else A, D[:, 0] if D is not None and _is_broadcast(D, 1) else D
        b, c = (each[:, None] if each.ndim == 2 else each for each in (B, C))
        self.backend.selective_step(
            x, dt, A, b, c, state, slots, query_starts=cu_seqlens, has_state=source[:, 0] >= 0, accepted=accepted,
            destinations=targets, skip=D, gate=z, dt_bias=dt_bias, softplus=dt_softplus, rounding_key=rounding_key,
            out=out,
        )  # fmt: skip

    def mamba_chunk_scan_combined_varlen(
        self,
        x: Tensor,
        dt: Tensor,
        A: Tensor,
        B: Tensor,
        C: Tensor,
        chunk_size: int,
        cu_seqlens: Tensor,
        cu_chunk_seqlens: Tensor,
        last_chunk_indices: Tensor,
        seq_idx: Tensor,
        out: Tensor,
        D: Tensor | None = None,
        z: Tensor | None = None,
        dt_bias: Tensor | None = None,
        initial_states: Tensor | None = None,
        dt_softplus: bool = False,
        dt_limit: tuple[float, float] = (0.0, math.inf),
        return_intermediate_states: bool = False,
        state_dtype: torch.dtype | None = None,
        final_states_out: Tensor | None = None,
        final_state_indices: Tensor | None = None,
    ) -> Tensor | None:
        """Mamba-2 into `out`. Returns the last states, those after every chunk, or None with `final_states_out`.

        The kernel cuts its own chunks, so the caller's matter only for the states after them. An empty sequence's last
        state is its first.
        """
        if chunk_size < 1 or chunk_size & (chunk_size - 1):
            raise ValueError(f"chunk_size must be a power of two, got {chunk_size}")
        if final_states_out is not None and return_intermediate_states:
            raise ValueError("final_states_out and return_intermediate_states cannot be asked for together")
        _, *channels = expect("x", x, ("tokens", "heads", "head_size"), FLOATS)
        sequences, shape, dtype = len(cu_seqlens) - 1, (*channels, B.shape[-1]), state_dtype or C.dtype
        if final_states_out is not None:
            expect("final_states_out", final_states_out, ("slots", *shape), FLOATS)
            expect("final_state_indices", final_state_indices, (sequences,), INDICES)
            dtype = final_states_out.dtype
        if initial_states is not None:
            expect("initial_states", initial_states, (sequences, *shape), FLOATS)

        # The states after the chunks follow the sequences' own, in a dtype that does not round the first ones.
        chunks = len(cu_chunk_seqlens) - 1 if return_intermediate_states else 0
        is_exact = initial_states is None or initial_states.dtype == dtype
        states = x.new_empty((sequences + chunks, *shape), dtype=dtype if is_exact else torch.float32)
        states[:sequences] = 0 if initial_states is None else initial_states
        slots = numbers_below(len(states), x)
        self.backend.chunked_scan(
            x, dt, A, B, C, states, slots[:sequences], query_starts=cu_seqlens,
            checkpoint_ends=cu_chunk_seqlens[1:] if chunks else None,
            checkpoint_slots=slots[sequences:] if chunks else None, skip=D, gate=z, dt_bias=dt_bias,
            softplus=dt_softplus, dt_min=None if dt_limit[0] == -math.inf else dt_limit[0],
            dt_max=None if dt_limit[1] == math.inf else dt_limit[1], out=out,
        )  # fmt: skip
        if final_states_out is None:
            return (states[sequences:] if return_intermediate_states else states).to(dtype)
        self.backend.copy_pages(states.to(dtype), final_states_out, slots, final_state_indices)
        return None


def _is_broadcast(tensor: Tensor, axis: int) -> bool:
    """Whether it is, along `axis` and all after it."""
    return tensor.ndim > axis and not any(tensor.stride()[axis:])


def _in_column(name: str, table: Tensor, columns: Tensor | None) -> Tensor:
    """An entry of each row."""
    expect(name, columns, (len(table),), INDICES)
    assert columns is not None
    return _entries(table, numbers_below(len(table), table), columns)


def _entries(table: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    """A column outside the table gives -1."""
    inside = columns.clamp(0, table.shape[1] - 1)
    return table[rows, inside].masked_fill(inside != columns, -1)


def _after_blocks(table: Tensor, starts: Tensor, block_size: int) -> tuple[Tensor, Tensor]:
    """Checkpoints after each block of a sequence but its last, counted from its first token and its first column."""
    if block_size < 1:
        raise ValueError(f"block_size must be positive, got {block_size}")
    ends, limits = starts[:-1, None] + (numbers_below(table.shape[1], table) + 1) * block_size, starts[1:, None]
    return torch.minimum(ends, limits).flatten(), table.masked_fill(ends >= limits, -1).flatten()


def _after_pieces(table: Tensor, first_columns: Tensor, starts: Tensor, lasts: Tensor | None) -> tuple[Tensor, Tensor]:
    """Checkpoints after each of the caller's pieces that does not end a sequence."""
    expect("cu_chunk_seqlen", starts, ("pieces + 1",), ("int32",))
    expect("last_chunk_indices", lasts, (len(table),), ("int32",))
    assert lasts is not None
    piece = numbers_below(len(starts) - 1, table)
    owner = torch.searchsorted(lasts.contiguous(), piece).clamp(max=len(table) - 1)
    first_piece = torch.nn.functional.pad(lasts + 1, (1, 0))[owner]
    slots = _entries(table, owner, first_columns[owner] + piece - first_piece)
    return starts[1:], slots.masked_fill(piece >= lasts[owner], -1)

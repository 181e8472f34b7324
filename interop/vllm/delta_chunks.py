"""vLLM's names for the delta rule's chunked form. Tables of chunks follow from `cu_seqlens`, and are not read."""

from typing import Any

import torch
from torch import Tensor

from ..contracts import delta_chunks as contracts
from ..contracts.checks import FLOATS, INDICES, expect
from .family import Family, numbers_below

REPLACES = {
    "chunked_delta_rule": ("chunk_gated_delta_rule",),
    "prepare_delta_chunks": ("fused_kda_prologue",),
    "walk_delta_chunks": ("fused_kda_chunk",),
}


class DeltaChunkOps(Family):
    def chunk_gated_delta_rule(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        g: Tensor,
        beta: Tensor,
        scale: float | None = None,
        initial_state: Tensor | None = None,
        output_final_state: bool = False,
        cu_seqlens: Tensor | None = None,
        chunk_indices: Tensor | None = None,
        chunk_offsets: Tensor | None = None,
        use_qk_l2norm_in_kernel: bool = False,
        core_attn_out: Tensor | None = None,
        checkpoint_state: Tensor | None = None,
        checkpoint_offsets: Tensor | None = None,
    ) -> tuple[Tensor, Tensor | None]:
        """The result for `[batch, tokens, heads, size]`, and if asked the final states, which are new and float32."""
        batch, length, heads, value_size = expect("v", v, ("batch", "tokens", "value_heads", "value_size"), FLOATS)
        *_, key_size = expect("q", q, (batch, length, "key_heads", "key_size"), FLOATS)
        if cu_seqlens is not None:
            expect("cu_seqlens", cu_seqlens, ("sequences + 1",), INDICES)
            if batch != 1:
                raise ValueError(f"with cu_seqlens, the batch size must be 1, got {batch}")
        shape = (batch if cu_seqlens is None else len(cu_seqlens) - 1, heads, value_size, key_size)
        if initial_state is None:
            state = q.new_zeros(shape, dtype=torch.float32)
        else:
            expect("initial_state", initial_state, shape, FLOATS)
            state = initial_state.to(torch.float32, memory_format=torch.contiguous_format, copy=True)
        slots, kept = numbers_below(shape[0], q), {}
        if (checkpoint_state is None) != (checkpoint_offsets is None):
            raise ValueError("checkpoint_state and checkpoint_offsets must be given together")
        if checkpoint_offsets is not None:
            expect("checkpoint_state", checkpoint_state, shape, FLOATS)
            expect("checkpoint_offsets", checkpoint_offsets, shape[:1], INDICES)
            # Here the end of a sequence is no checkpoint.
            rows = torch.where(checkpoint_offsets < (length if cu_seqlens is None else cu_seqlens.diff()), slots, -1)
            kept = {"checkpoint_offsets": checkpoint_offsets.int(), "checkpoint_slots": rows}
        if core_attn_out is not None and core_attn_out.numel() < v.numel():
            raise ValueError(f"core_attn_out must have at least {v.numel()} elements, got {core_attn_out.numel()}")
        out, _, _ = self.backend.chunked_delta_rule(
            *(x.flatten(0, 1) for x in (q, k, v, g, beta)),
            state,
            slots,
            normalize=use_qk_l2norm_in_kernel,
            scale=scale,
            query_starts=None if cu_seqlens is None else cu_seqlens.int(),
            checkpoints=checkpoint_state,
            out=None if core_attn_out is None else core_attn_out.view(-1)[: v.numel()].view(-1, heads, value_size),
            **kept,
        )
        return out.view(v.shape), state if output_final_state else None

    def fused_kda_prologue(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        raw_g: Tensor,
        raw_beta: Tensor,
        a_log: Tensor,
        dt_bias: Tensor,
        qg: Tensor,
        w: Tensor,
        u: Tensor,
        kg_t: Tensor,
        aqk: Tensor,
        decay: Tensor,
        cu_seqlens: Tensor,
        chunk_indices: Tensor,
        conv_weight: Tensor | None,
        conv_state: Tensor | None,
        conv_state_indices: Tensor | None,
        conv_has_initial_state: Tensor | None,
        scale: float,
        lower_bound: float | None,
    ) -> None:
        """Fill the six arrays that `fused_kda_chunk` takes. A `lower_bound` of None gives the softplus gate."""
        q, k, v, raw_g, raw_beta, qg, w, u, aqk = _unbatched(
            q=q, k=k, v=v, raw_g=raw_g, raw_beta=raw_beta, qg=qg, w=w, u=u, aqk=aqk
        )
        expect("dt_bias", dt_bias, (raw_g.shape[1:].numel(),), FLOATS)
        if len(kg_t) != len(chunk_indices) or not len(kg_t):
            raise ValueError(f"kg_t must have the {len(chunk_indices)} chunks of chunk_indices, and at least one")
        if (conv_weight is None) != (conv_has_initial_state is None):
            raise ValueError("conv_weight and conv_has_initial_state must be given together")
        self.backend.prepare_delta_chunks(
            q,
            k,
            v,
            raw_g,
            raw_beta,
            cu_seqlens,
            a_log=a_log,
            gate_bias=dt_bias.unflatten(0, raw_g.shape[1:]),
            lower_bound=lower_bound,
            normalize=True,
            scale=scale,
            conv_weight=None if conv_weight is None else conv_weight.transpose(0, 1),
            conv_state=None if conv_state is None else conv_state.mT,
            slots=conv_state_indices,
            has_state=conv_has_initial_state,
            out_q=qg,
            out_w=w,
            out_u=u,
            out_k=kg_t.mT,
            out_scores=aqk,
            out_decay=decay,
        )

    def fused_kda_chunk(
        self,
        qg: Tensor,
        w: Tensor,
        u: Tensor,
        kg_t: Tensor,
        aqk: Tensor,
        decay: Tensor,
        initial_state: Tensor | None,
        final_state: Tensor | None,
        out: Tensor,
        cu_seqlens: Tensor,
        chunk_offsets: Tensor,
        scale: float,
        group_state: Tensor | None,
        groups: int,
        checkpoint_state: Tensor | None,
        checkpoint_offsets: Tensor | None,
        checkpoint_state_indices: Tensor | None,
        state_cache: Tensor | None,
        state_indices: Tensor | None,
        has_initial_state: Tensor | None,
    ) -> None:
        """Walk the chunks into `out`, with states in the pair or in the cache. The groups are not used."""
        qg, w, u, aqk, out = _unbatched(qg=qg, w=w, u=u, aqk=aqk, out=out)
        sequences = len(cu_seqlens) - 1
        if not (state_cache is None) == (state_indices is None) == (has_initial_state is None):
            raise ValueError("state_cache, state_indices and has_initial_state must be given together")
        if state_cache is not None and (initial_state is not None or final_state is not None):
            raise ValueError("state_cache must not be given with initial_state or final_state")
        if (checkpoint_state is None) != (checkpoint_offsets is None):
            raise ValueError("checkpoint_state and checkpoint_offsets must be given together")
        state, slots, shape = state_cache, state_indices, (sequences, *u.shape[1:], w.shape[-1])
        if state is None or slots is None:
            for name, given in (("initial_state", initial_state), ("final_state", final_state)):
                if given is not None:
                    expect(name, given, shape, ("float32",))
            state = u.new_empty(shape, dtype=torch.float32) if final_state is None else final_state
            slots = numbers_below(sequences, u)
        options: dict[str, Any] = {"scale": scale, "has_state": has_initial_state, "out": out}
        if checkpoint_state is not None:
            rows = numbers_below(sequences, u) if checkpoint_state_indices is None else checkpoint_state_indices
            options |= {"checkpoint_offsets": checkpoint_offsets, "checkpoint_slots": rows}
            options["checkpoints"] = None if checkpoint_state.is_set_to(state) else checkpoint_state
        arrays = (qg, w, u, kg_t.mT, aqk, decay, state, slots, cu_seqlens)
        if state_cache is None:
            contracts.walk_delta_chunks(*arrays, **options)  # A bad call must leave `final_state` as it is.
            state[...] = 0 if initial_state is None else initial_state
        self.backend.walk_delta_chunks(*arrays, **options)


def _unbatched(**tensors: Tensor) -> list[Tensor]:
    for name, tensor in tensors.items():
        if tensor.ndim < 3 or len(tensor) != 1:
            raise ValueError(f"{name} must have a first axis of size 1, got shape {list(tensor.shape)}")
    return [tensor[0] for tensor in tensors.values()]

"""The faults. Each is in code that a CPU runs, and changes the result of some valid call."""

from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[2]


class Fault(NamedTuple):
    # The module of `tests/cases` whose tests must notice.
    family: str
    name: str
    path: str
    right: str
    wrong: str

    @property
    def backend(self):
        return "jax" if self.path.startswith("pallas_kernels/") else "torch"

    def __str__(self):
        return f"{self.backend}-{self.family}-{self.name}"


def pallas(family, name, path, right, wrong):
    return Fault(family, name, f"pallas_kernels/{path}.py", right, wrong)


def triton(family, name, path, right, wrong):
    return Fault(family, name, f"torch_kernels/{path}.py", right, wrong)


# fmt: off
FAULTS = [
    # Masks and bounds that are off by one.
    triton("attention", "window_loses_a_key", "attention/scores",
           ">= (scoring.first_seen - start)", "> (scoring.first_seen - start)"),
    triton("attention", "mask_skipped_one_key_early", "attention/scores",
           "stop > span.seen_by_all", "stop > span.seen_by_all + 1"),
    triton("convolution", "last_draft_refused", "recurrent/convolution",
           "column <= COLUMNS - HISTORY", "column < COLUMNS - HISTORY"),
    triton("tokens", "first_token_left_out", "tokens", "column >= back", "column > back"),
    triton("indexer", "last_page_refused", "indexer/slots", "page <= LAST_PAGE", "page < LAST_PAGE"),
    triton("rope", "last_position_clamped", "rope/kernel", "max_positions - 1)", "max_positions - 2)"),
    triton("residency", "row_0_never_forgotten", "residency/rows",
           "(row >= 0) & (state >= 0)", "(row > 0) & (state >= 0)"),
    pallas("sampling", "top_k_keeps_one_more", "sampling/__init__", "where((count >= k)", "where((count > k)"),
    pallas("routing", "last_image_id_is_text", "routing",
           "input_id <= rule.last_image_id", "input_id < rule.last_image_id"),
    pallas("rows", "first_unused_row_is_summed", "rows", "(row < end)", "(row <= end)"),
    pallas("index_keys", "window_gains_a_key", "indexer/logits", "& (key < end)", "& (key <= end)"),
    pallas("latent_gather", "page_0_refused", "latent_cache/gather", "row, page >= 0)", "row, page > 0)"),
    pallas("delta_chunks", "no_checkpoint_at_the_end", "recurrent/delta_chunks/walk",
           "passed <= path.end - path.start", "passed < path.end - path.start"),
    # Scales and terms that are dropped, or taken from the wrong place.
    triton("mamba", "dt_min_ignored", "recurrent/mamba/terms", "terms.dt_min, step)", "step, step)"),
    triton("delta_rule", "norm_without_eps", "recurrent/gates", " + L2_EPS)", ")"),
    triton("quantization", "unsigned_range_without_0", "quantization/codes", ' | (RULE.kind == "unsigned")', ""),
    triton("merging", "only_minus_infinity_is_empty", "merging", "tl.abs(suffix_lse) == _INF", "suffix_lse == -_INF"),
    pallas("attention", "first_sequences_v_scale", "attention/softmax",
           "v_scale, work.sequence.index,", "v_scale, 0,"),
    pallas("attention", "sink_in_every_split", "attention/softmax", " & (work.split == 0)", ""),
    pallas("mla", "cache_scale_dropped", "mla/work",
           "(1 if refs.cache_scale is None else refs.cache_scale[0]) / total", "1 / total"),
    pallas("moe", "scale_dropped", "moe", "after, scale=scale)", "after)"),
    pallas("gated_norm", "mean_over_the_row", "recurrent/gated_norm", "(1 / size)", "(1 / width)"),
    pallas("hadamard", "scale_of_one_chunk", "hadamard",
           ", tile * width**-0.5", ", tile * (width // chunks) ** -0.5"),
    pallas("dual_norm", "eps_of_0_means_none", "dual_norm",
           "eps if second_eps is None else second_eps", "second_eps or eps"),
    # Ties that go the other way.
    triton("sampling", "later_token_wins_a_tie", "sampling/sifting", "values > best, ids", "values >= best, ids"),
    triton("routing", "later_group_wins_a_tie", "routing", "(other < group)", "(other > group)"),
    triton("sorting", "equal_keys_reversed", "sorting/counting",
           "index[:, None] < index[None, :]", "index[:, None] > index[None, :]"),
    pallas("sampling", "top_p_keeps_a_tie", "sampling/__init__", "| (mass >= budget)", "| (mass > budget)"),
    pallas("activation", "fatrelu_passes_its_limit", "activation", "gate > limit", "gate >= limit"),
    pallas("cache", "four_wins_a_tie_with_six", "cache/codes", "other_errors) < ", "other_errors) <= "),
    # Rounding.
    triton("norm", "sum_normed_before_rounding", "norm", ".to(x.base.dtype.element_ty)", ""),
    triton("cache", "nearly_half_rounds_up", "cache/codes", "(0.5 - 2**-25)", "(0.5)"),
    pallas("quantization", "power_of_two_rounded_up", "quantization/codes", "+ 0x7FFFFF)", "+ 0x800000)"),
    pallas("matmul", "weights_rounded_to_x", "matmul/portable",
           "part).at[:, inputs])", "part).at[:, inputs]).astype(x.dtype).astype(weights.dtype)"),
    # Stale memory.
    triton("residuals", "entry_read_before_it_is_saved", "residuals",
           "i < 0 or i == SAVE_AT", "i < 0"),
    triton("moe", "dropped_routes_enter_the_scale", "moe", "inner.zero_()", "pass"),
]
# fmt: on

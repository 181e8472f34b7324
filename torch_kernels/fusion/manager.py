"""Runs the rules as Inductor's custom pass, beside any that the program had set."""

import functools
import hashlib
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Self

from torch._dynamo.utils import counters
from torch._inductor import config
from torch._inductor.custom_graph_pass import CustomGraphPass, get_hash_for_files
from torch._inductor.fx_passes.post_grad import remove_noop_ops
from torch._inductor.pattern_matcher import Match, PatternMatcherPass, register_graph_pattern, stable_topological_sort
from torch.fx import Graph

from .rules import RULES


def enable_fusions(
    *,
    mla_dual_norm: bool = True,
    qk_norm_rope: bool = True,
    residual_norm: bool = True,
    norm_quantize: bool = True,
    activation_quantize: bool = True,
) -> "Fusions":
    """Fuse Gemel's ops in all that Inductor compiles from now on. A second call replaces the first.

    Args:
        mla_dual_norm: the norms of latent attention's two latents become `dual_rms_norm`.
        qk_norm_rope: the norms of query and key heads, and the `apply_rope` after them, become one launch.
        residual_norm: a sum and its `rms_norm` become `add_rms_norm`.
        norm_quantize: either norm, and a `quantize` after it, become `norm_and_quantize`.
        activation_quantize: `gated_activation` and `quantize` become `activate_and_quantize`.
    """
    switches = locals().copy()
    for name, switch in switches.items():
        if not isinstance(switch, bool):
            raise TypeError(f"{name} must be True or False, got {switch!r}")
    earlier = config.post_grad_custom_pre_pass
    fusions = Fusions(filter(switches.get, RULES), earlier.earlier if isinstance(earlier, Fusions) else earlier)
    config.post_grad_custom_pre_pass = fusions
    return fusions


class Fusions(CustomGraphPass):
    """What `enable_fusions` installed. As a context manager, it is disabled on the way out."""

    def __init__(self, names: Iterable[str], earlier: Callable[[Graph], None] | None) -> None:
        self.earlier = earlier
        self._counted_before = {name: _count(name) for name in names}

    @property
    def matches(self) -> dict[str, int]:
        """How often each enabled pass has fired since it was enabled, in graphs from Inductor's cache too."""
        return {name: _count(name) - before for name, before in self._counted_before.items()}

    def disable(self) -> None:
        """Leave later compilations alone. What has been compiled stays fused."""
        if config.post_grad_custom_pre_pass is self:
            config.post_grad_custom_pre_pass = self.earlier

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.disable()

    def __call__(self, graph: Graph) -> None:
        # The later hook would be too late: by then Inductor has folded a residual's sum into the product before it.
        if self.earlier is not None:
            self.earlier(graph)
        remove_noop_ops(graph)
        for name in self._counted_before:
            graph.eliminate_dead_code()
            _matcher(name).apply(graph)
        graph.eliminate_dead_code()

    def uuid(self) -> bytes | None:
        """Part of Inductor's cache key. As in Inductor, an earlier pass that has none turns the cache off."""
        earlier = self.earlier.uuid() if isinstance(self.earlier, CustomGraphPass) else None
        if self.earlier is not None and not earlier:
            return None
        package = Path(__file__).parents[1]
        # The rules, the schemas of the ops that they call, and the contracts that decide where they apply.
        sources = sorted(map(str, [*package.rglob("*.py"), *(package.parent / "interop/contracts").glob("*.py")]))
        settings = repr((list(self._counted_before), earlier)).encode()
        return hashlib.sha256(get_hash_for_files(tuple(sources)) + settings).digest()


def _count(name: str) -> int:
    return counters["inductor"][f"gemel_{name}"]


@functools.cache
def _matcher(name: str) -> PatternMatcherPass:
    matcher, (pattern, rewrite) = PatternMatcherPass(f"gemel_{name}"), RULES[name]

    @register_graph_pattern(pattern, pass_dict=matcher)
    def _(match: Match, *args: object, **kwargs: object) -> None:
        with match.graph.inserting_before(max(match.nodes)):
            if rewrite(match.ctx.pattern_to_node):
                # Inductor stores these counters with a cached graph, and adds them again on a hit.
                counters["inductor"][f"gemel_{name}"] += 1
                stable_topological_sort(match.graph)

    return matcher

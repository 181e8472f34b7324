"""How both backends spread a token's experts over lanes, from shapes and options alone.

A token has up to a warp's worth of lanes. Each group of experts has an aligned run of them, and each lane a run of
adjacent experts, in registers. A lane sorts its own once. Every choice then takes two reductions over the lanes' heads,
for the best key and for the lowest id that has it, and the lane that won moves its list up. Where the sort would
cost more than it saves, a loop scans each lane's experts again for every choice.

Keys are floats' bits, arranged to order as int32 do, since a warp reduces integers in one instruction.
"""

import dataclasses
import math

# The keys below that of -inf: no expert at all, and an expert that must come last.
NO_EXPERT = -(2**31)
UNUSABLE = NO_EXPERT + 1
MINUS_INFINITY = -0x7F800000

_WARP = 32
_THREADS = 128
# Up to this many tokens for each processor, the chain of dependent instructions is the bound, and a whole warp makes it
# shortest. Past it their count is, and tokens with few experts share a warp, at this many experts a lane.
_FEW_TOKENS = 8
_SHARED_DEPTH = 8
# With more lanes than this, shuffles cost more than sharing a warp saves.
_MAX_SHARED_LANES = 8
# The sort's code grows with the square of the depth, and the choices that follow it are unrolled.
_MAX_SORTED_DEPTH, _MAX_SORTED_CHOICES = 12, 16


@dataclasses.dataclass(frozen=True)
class Rule:
    """The options of `route` that are compiled into its kernel."""

    top_k: int
    scoring: str
    logit_scale: float
    groups: int | None
    kept_groups: int | None
    renormalize: bool
    eps: float
    scale: float
    first_image_id: int | None
    last_image_id: int | None

    @property
    def demotes(self) -> bool:
        """Whether what is not finite comes last, where it would otherwise score 0."""
        return self.groups is not None or self.scoring == "none"

    @property
    def cancels_total(self) -> bool:
        """Whether the weights are the same if all of a token's scores are multiplied by one number."""
        return self.renormalize and not self.eps


@dataclasses.dataclass(frozen=True)
class RoutingPlan:
    """A program's tiles are `[rows, lanes]`, and `depth` of them hold its tokens' experts.

    Each group has `group_lanes` of the lanes. Without groups, all the experts count as one. The results are
    in the first `choice_lanes`.
    """

    experts: int
    group_size: int
    rows: int
    lanes: int
    group_lanes: int
    choice_lanes: int
    sorts: bool

    @property
    def depth(self) -> int:
        return -(-self.group_size // self.group_lanes)

    @property
    def run(self) -> int:
        """How many adjacent experts one aligned load brings a lane. They all exist, or none does."""
        return math.gcd(self.group_size, self.depth, 4)

    @property
    def is_full(self) -> bool:
        """Whether there is an expert in every place."""
        return self.lanes * self.depth == self.experts

    @property
    def warps(self) -> int:
        return min(self.rows * self.lanes // _WARP, 16)


def plan_routing(tokens: int, experts: int, rule: Rule, processors: int, batch_invariant: bool) -> RoutingPlan:
    """The plan for a GPU. The number of lanes decides the order of a softmax's sum."""
    groups, choices = _next_power_of_2(rule.groups or 1), _next_power_of_2(rule.top_k)
    lanes = max(_next_power_of_2(-(-experts // _SHARED_DEPTH)), 2)
    if batch_invariant or tokens <= _FEW_TOKENS * processors or lanes > _MAX_SHARED_LANES:
        lanes = _WARP
    lanes = max(lanes, groups, choices)
    group_size, group_lanes = experts // (rule.groups or 1), lanes // groups
    return RoutingPlan(
        experts,
        group_size,
        rows=max(_THREADS // lanes, 1),
        lanes=lanes,
        group_lanes=group_lanes,
        choice_lanes=choices if choices <= _WARP else lanes,
        sorts=group_size <= _MAX_SORTED_DEPTH * group_lanes and rule.top_k <= _MAX_SORTED_CHOICES,
    )


def _next_power_of_2(size: int) -> int:
    return 1 << (size - 1).bit_length()

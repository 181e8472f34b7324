"""Choosing how several ranks share a model, or refusing to before any weight is read."""

import math
from dataclasses import replace

from ..architectures import describe_params
from ..checks import expect_flag, expect_int
from ..config import ModelConfig
from ..quantization.plan import Unit, expect_whole_groups, plan
from ..quantization.scheme import Quantization
from ..sharding import Sharding
from ..weights import Weight, list_weights

# The largest size that a refusal suggests.
_MOST_SUGGESTED = 128


def shard_config(
    config: ModelConfig, quantization: Quantization | str | None, ranks: int, by_experts: bool
) -> ModelConfig:
    """The config of a model that `ranks` devices share. Its sharding has no group yet."""
    ranks = expect_int("tensor_parallel_size", ranks, 1)
    if expect_flag("enable_expert_parallel", by_experts) and config.mixture is None:
        raise ValueError(f"enable_expert_parallel needs a model with experts, and this {config.model_type} has none")
    if ranks == 1:
        return config

    weights = _weights(config)
    units = plan(weights, quantization, None)
    granule = math.lcm(Sharding.granule, *(piece.granule for unit in units for piece in unit.kinds()))

    def sharded(size: int, by_experts: bool) -> ModelConfig:
        result = replace(config, sharding=Sharding(size, by_experts, granule))
        _expect_divisible(result)
        split = dict(zip(weights, _weights(result), strict=True))
        expect_whole_groups([Unit({split[matrix]: each for matrix, each in unit.pieces.items()}) for unit in units])  # type: ignore[misc]
        return result

    def fits(size: int, by_experts: bool) -> bool:
        try:
            return bool(sharded(size, by_experts))
        except ValueError:
            return False

    try:
        return sharded(ranks, by_experts)
    except ValueError as error:
        sizes = ", ".join(str(size) for size in range(1, _MOST_SUGGESTED + 1) if fits(size, by_experts))
        other = f"; {ranks} does with enable_expert_parallel={not by_experts}" if fits(ranks, not by_experts) else ""
        raise ValueError(
            f"tensor_parallel_size cannot be {ranks}: {error}. The sizes that work are {sizes}{other}"
        ) from None


def _weights(config: ModelConfig) -> list[Weight]:
    return list_weights(describe_params(config, tied=config.tied_embeddings))


def _expect_divisible(config: ModelConfig) -> None:
    ranks, mixture = config.sharding.ranks, config.mixture
    counts = {"attention heads": config.q_heads}
    if config.recurrence and config.recurrence.is_split:
        counts["key heads of the recurrent layers"] = config.recurrence.groups
    if mixture and config.sharding.by_experts:
        counts["experts"] = mixture.experts
    elif mixture:
        counts["channels of an expert"] = mixture.size
    for name, count in counts.items():
        if count % ranks:
            raise ValueError(f"it does not divide the {count} {name}")
    if config.kv_heads % ranks and ranks % config.kv_heads:
        raise ValueError(f"it is neither a divisor nor a multiple of the {config.kv_heads} KV heads")

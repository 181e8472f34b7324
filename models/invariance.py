"""Which models can give the same bits in any batch. `docs/reproducibility.md` has the reasons."""

from .config import ModelConfig


def expect_invariant(config: ModelConfig) -> None:
    """Refuse a model that cannot. Every scheme and type of cache can, since no scale of theirs follows the batch."""
    if config.paged_layers < config.layers:
        raise ValueError(
            f"batch_invariant is not supported for {config.model_type}: its recurrent layers round a prompt's chunks "
            "and single tokens differently"
        )
    if config.index:
        raise ValueError(
            f"batch_invariant is not supported for {config.model_type}: its sparse attention is scheduled by the batch"
        )

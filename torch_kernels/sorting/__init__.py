"""Sorting routes by expert. Bound by latency: a call is one launch, or two for more than 1024 routes."""

from .groups import align_batches, block_groups, describe_groups
from .routes import align_routes, block_routes, sort_routes

__all__ = ["align_batches", "align_routes", "block_groups", "block_routes", "describe_groups", "sort_routes"]

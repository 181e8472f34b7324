"""Sorting routes by expert. Bound by latency: a call is one launch, or two for more than 1024 routes."""

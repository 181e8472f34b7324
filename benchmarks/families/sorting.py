"""Placeholder."""

ROWS = []

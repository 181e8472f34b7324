"""All that differs between GPU, TPU and CPU. `base.py` is what a kernel body sees."""

from .selection import current_target, dispatch, use

__all__ = ["current_target", "dispatch", "use"]

"""Gives torch a case's arrays as views, so that a write beside one shows."""

from cases.data import is_poison, poison
from gemel import torch_kernels

from .harness import check, numpy_array, poisoned_allocations, torch_tensor


def fused_slice(shape):
    """Like a slice of a fused projection: every axis has gaps, but rows are dense and aligned."""
    return [slice(1, 1 + size) for size in shape[:-1]] + [slice(16, 16 + shape[-1])], 16


def scattered(shape):
    """No stride is 1 and nothing is aligned."""
    return [slice(1, 1 + size) for size in shape[:-1]] + [slice(1, 1 + 3 * shape[-1], 3)], 1


def check_views(case, placement):
    """Run a case on views into poisoned tensors, which must stay poisoned around them."""
    surroundings = []

    def as_view(array):
        window, margin = placement(array.shape or (1,))
        whole = poison((*(axis.stop for axis in window[:-1]), window[-1].stop + margin), array.dtype)
        whole[*window] = array
        surroundings.append((tensor := torch_tensor(whole), window))
        return tensor[*window] if array.ndim else tensor[*window][0]

    with poisoned_allocations():
        check(case, torch_kernels, as_view)
    for tensor, window in surroundings:
        intact = is_poison(numpy_array(tensor))
        intact[*window] = True
        assert intact.all()

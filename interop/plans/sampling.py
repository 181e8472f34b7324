"""How both backends sift a row of logits before they sample from it. `docs/kernels.md` has the reasons."""

from typing import NamedTuple

# A token's class is its id modulo this. Likely tokens tend to have neighbouring ids, which it keeps apart.
_CLASSES = 2048
_GPU_COLUMNS, _GPU_LOADS = 128, 16
# What a part reports: its largest logit, the largest that it did not list, and its mass as given and when tempered.
SUMMARY = 4


class Sift(NamedTuple):
    """Each of `parts` programs lists the best two logits of `columns` classes, with `loads` loads in flight."""

    parts: int
    columns: int
    loads: int
    turns: int

    @staticmethod
    def of(vocabulary: int, *, on_gpu: bool) -> "Sift":
        """It does not depend on the rows, so a row's sums have the same bits in any batch."""
        classes = min(max(1 << (vocabulary - 1).bit_length(), _GPU_COLUMNS), _CLASSES)
        columns, depth = _GPU_COLUMNS if on_gpu else classes, -(-vocabulary // classes)
        turns = -(-depth // (_GPU_LOADS if on_gpu else 1))
        return Sift(classes // columns, columns, -(-depth // turns), turns)

    @property
    def classes(self) -> int:
        return self.parts * self.columns

    @property
    def listed(self) -> int:
        """The length of a row's short list, and of a chunk of the row."""
        return 2 * self.classes

"""The choices that strategies are made of."""

import math
from dataclasses import dataclass
from random import Random

from .case import with_out
from .data import BF16, F16, F32


@dataclass(frozen=True)
class Draw:
    random: Random
    # Whether the call has no tokens.
    empty: bool = False

    def one_of(self, *choices):
        return self.random.choice(choices)

    def between(self, least, most):
        return self.random.randint(least, most)

    def flag(self):
        return self.one_of(False, True)

    def flags(self, *names):
        return {name: self.flag() for name in names}

    def maybe(self, value):
        return self.one_of(None, value)

    def some(self, **options):
        """About half of these. The others keep their defaults."""
        return {name: value for name, value in options.items() if self.flag()}

    def dtype(self):
        return self.one_of(BF16, F16, F32)

    def size(self, most, *, least=1, step=1):
        """A multiple of `step`. Half of them are at a power of two or next to one, where tiles end."""
        low, high = -(-least // step), most // step
        edge = 2 ** self.between(0, int(math.log2(high))) + self.between(-1, 1)
        return step * (edge if self.flag() and low <= edge <= high else self.between(low, high))

    def tokens(self, most=40):
        return 0 if self.empty else self.size(most)

    def rows(self, axes=3):
        """Up to that many leading axes."""
        return (self.tokens(20), *(self.size(4) for _ in range(self.between(1, axes) - 1)))

    def lengths(self, most, sequences=4):
        """The tokens of each sequence. Any but the first may have none."""
        others = [self.one_of(0, 1, self.tokens(most), self.tokens(most)) for _ in range(self.between(1, sequences))]
        return [0] * len(others) if self.empty else [self.tokens(most), *others[1:]]

    def batch(self, queries, keys):
        """The queries and keys of each sequence."""
        return [(count, self.size(keys, least=0)) for count in self.lengths(queries)]

    def padding(self):
        return 0 if self.empty else self.one_of(0, 1, 3)

    def out(self, case):
        return with_out(case) if self.flag() else case

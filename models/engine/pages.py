"""Who uses each page of the cache, and which tokens it holds."""

import hashlib
from array import array
from collections import OrderedDict
from collections.abc import Iterable, Sequence
from itertools import takewhile


def name_pages(names: list[bytes], token_ids: array[int], block_size: int) -> None:
    """Extend `names` to every full page of `token_ids`. A page's name is a digest of all tokens up to its end."""
    for page in range(len(names), len(token_ids) // block_size):
        tokens = token_ids[page * block_size : (page + 1) * block_size].tobytes()
        names.append(hashlib.blake2b(b"".join((*names[-1:], tokens)), digest_size=16).digest())


class Pages:
    """A page that nobody uses is free, but can be found by its name until it is taken. The longest unused go first."""

    def __init__(self, count: int) -> None:
        self.free = OrderedDict.fromkeys(range(count))
        self.users = [0] * count
        self._page_named: dict[bytes, int] = {}
        self._name_of: dict[int, bytes] = {}

    def take(self) -> int:
        """A free page, to be overwritten."""
        page, _ = self.free.popitem(last=False)
        if page in self._name_of:
            del self._page_named[self._name_of.pop(page)]
        self.users[page] = 1
        return page

    def find(self, names: Iterable[bytes]) -> list[int]:
        """The pages of these names, up to the first that is missing."""
        return [self._page_named[name] for name in takewhile(self._page_named.__contains__, names)]

    def share(self, pages: Iterable[int]) -> None:
        """Use pages that were found."""
        for page in pages:
            self.free.pop(page, None)
            self.users[page] += 1

    def publish(self, page: int, name: bytes) -> None:
        """Let a full page be found, unless another has the same tokens."""
        if name not in self._page_named:
            self._page_named[name], self._name_of[page] = page, name

    def release(self, pages: Sequence[int]) -> None:
        """Stop using a sequence's pages. Its end will be taken before its beginning, without which it is useless."""
        for page in reversed(pages):
            self.users[page] -= 1
            if not self.users[page]:
                self.free[page] = None
                self.free.move_to_end(page, last=page in self._name_of)

"""The entries of a configuration file, each checked as it is read."""

from typing import Any

from ..checks import expect_float, expect_int

# Ten times the widest real matrix.
MAX_WIDTH = 2**20
# Between these, a number and its reciprocal are both normal in float32.
MIN_FACTOR, MAX_FACTOR = 1e-30, 1e30


class Entries(dict[str, Any]):
    """A JSON object. Its errors name the key."""

    def size(self, key: str, default: int | None = None, *, most: int = MAX_WIDTH) -> int:
        """A positive integer. Without a `default` for an absent or null one, it is required."""
        value = default if self.get(key) is None else self[key]
        if value is None:
            raise ValueError(f"{key} is missing")
        return expect_int(key, value, 1, most)

    def flag(self, key: str, default: bool = False) -> bool:
        """True or false."""
        value = default if self.get(key) is None else self[key]
        if value not in (True, False):
            raise ValueError(f"{key} must be true or false, got {value!r}")
        return bool(value)

    def factor(self, key: str) -> float:
        """A positive number, which is 1 if absent."""
        if not (value := expect_float(key, self.get(key, 1), 0)):
            raise ValueError(f"{key} must be above 0")
        return expect_float(key, value, MIN_FACTOR, MAX_FACTOR)

    def bound(self, key: str) -> float | None:
        """A positive number, or None if absent or null."""
        return None if self.get(key) is None else self.factor(key)

    def indices(self, key: str) -> list[int]:
        """A list of integers from 0 up, which is empty if absent or null."""
        values = [] if self.get(key) is None else self[key]
        if not isinstance(values, list):
            raise ValueError(f"{key} must be a list of integers, got {values!r}")
        return [expect_int(f"each of {key}", value, 0) for value in values]

    def names(self, key: str) -> list[str]:
        """A list of strings, which is empty if absent or null."""
        values = [] if self.get(key) is None else self[key]
        if not isinstance(values, list) or not all(isinstance(value, str) for value in values):
            raise ValueError(f"{key} must be a list of strings, got {values!r}")
        return values

    def section(self, key: str) -> "Entries":
        """An object, which is empty if absent or null."""
        values = {} if self.get(key) is None else self[key]
        if not isinstance(values, dict):
            raise ValueError(f"{key} must be an object, got {values!r}")
        return Entries(values)

    def choice[T](self, key: str, *choices: T, required: bool = False) -> T:
        """One of `choices`, in either case. The first stands for an absent or null one, unless it is `required`."""
        if (value := self.get(key)) is None:
            if required:
                raise ValueError(f"{key} is missing")
            return choices[0]
        for choice in choices:
            if repr(choice).lower() == repr(value).lower():
                return choice
        raise ValueError(f"{key} {value!r} is not supported; it must be {' or '.join(map(str, choices))}")

    def refuse(self, key: str) -> None:
        """An option that must be absent, off or empty."""
        if self.get(key):
            raise ValueError(f"{key} is not supported")

"""Damaged files, and the caps under which they must be read or refused."""

import copy
import json
import resource
import signal
import time
from contextlib import contextmanager
from pathlib import Path

import pytest
from hypothesis import strategies as st

SECONDS, MEMORY = 5, 2 * 2**30
ESCAPES = "\x1b]0;title\x07\x1b[2J\x9b1m\r\u202e"
NUMBERS = [0, 1, -1, 2, 3, 16, 17, 48, 128, 1024, 2**20, 2**31, 2**63, 10**400, 0.5, 2.0, -0.0, 1e-30, 1e-320, 1e30]
NUMBERS += [1e308, float("inf"), float("nan")]
WORDS = ["", "1", "auto", "*", "re:(", "../a", "[/b]", "\ud800", "\0", "模型", ESCAPES, "x" * 5000]
ATOMS = st.sampled_from([None, True, False, *NUMBERS, *WORDS]) | st.sampled_from(NUMBERS) | st.integers(0, 300)
VALUES = ATOMS | st.lists(ATOMS, max_size=3) | st.dictionaries(st.sampled_from(WORDS), ATOMS, max_size=2)
SPLICES = [b"\xef\xbb\xbf", b"\xff\xfe", b"\r", b"\n", b"\0", b'"', b"[" * 3000, b"9" * 5000, b"\\u001b", b"\\ud800"]


@contextmanager
def capped():
    """Fail if this thread works for more than `SECONDS`. An allocation past `MEMORY` raises."""
    pages = int(Path("/proc/self/statm").read_text().split()[0])
    limits, start = resource.getrlimit(resource.RLIMIT_AS), time.thread_time()
    handler = signal.signal(signal.SIGALRM, lambda *_: pytest.fail("it hangs"))
    signal.alarm(12 * SECONDS)
    resource.setrlimit(resource.RLIMIT_AS, (pages * resource.getpagesize() + MEMORY, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, limits)
        signal.alarm(0)
        signal.signal(signal.SIGALRM, handler)
        assert time.thread_time() - start < SECONDS


def assert_clear(error, *names):
    """It is one of our refusals: a short line that is safe to print, and that has one of `names`."""
    message = str(error)
    assert type(error) in (ValueError, OSError, FileNotFoundError, TimeoutError, MemoryError), repr(error)
    assert message and message.isprintable() and len(message) < 2000, ascii(message[:3000])
    assert not names or any(str(name) in message for name in names), message


@contextmanager
def read_or_refused(*names):
    try:
        with capped():
            yield
    except (ValueError, OSError, MemoryError) as error:
        assert_clear(error, *names)


@contextmanager
def refused(message):
    with pytest.raises((ValueError, OSError, MemoryError), match=message) as caught, capped():
        yield
    assert_clear(caught.value)


def _places(tree):
    for key, value in tree.items() if isinstance(tree, dict) else enumerate(tree[:4]):
        yield tree, key
        if isinstance(value, dict | list):
            yield from _places(value)


@st.composite
def edited(draw, original, keys=(), values=VALUES):
    """A JSON object with a few entries replaced, removed or renamed at any depth, or with some of `keys` added."""
    tree = copy.deepcopy(original)
    for _ in range(draw(st.sampled_from([1, 1, 2, 3]))):
        places = [*_places(tree), *((tree, key) for key in keys)] or [(tree, "")]
        parent, key = places[draw(st.integers(0, len(places) - 1))]
        action = draw(st.sampled_from(["replace"] * 6 + ["remove", "rename"]))
        if action == "replace" or (isinstance(parent, dict) and key not in parent):
            parent[key] = copy.deepcopy(draw(values))
        elif action == "rename" and isinstance(parent, dict):
            parent[key + draw(st.sampled_from(WORDS))] = parent.pop(key)
        else:
            del parent[key]
    return tree


@st.composite
def spliced(draw, data, within=None):
    """Bytes with a few runs overwritten, added or removed among the first `within`, or cut short."""
    for _ in range(draw(st.integers(1, 3))):
        start = draw(st.integers(0, min(within or len(data), len(data))))
        new = draw(st.binary(max_size=8) | st.sampled_from(SPLICES))
        data = data[:start] + new + data[start + draw(st.sampled_from([len(new), len(new), 0, 7, len(data)])) :]
    return data


def damaged(original, keys=(), values=VALUES):
    """The bytes of a JSON file. Most are still JSON, so that they get past the parser."""
    whole = edited(original, keys, values).map(lambda tree: json.dumps(tree).encode())
    return st.sampled_from([whole] * 5 + [spliced(json.dumps(original).encode())]).flatmap(lambda each: each)


def split_safetensors(path):
    data = path.read_bytes()
    end = 8 + int.from_bytes(data[:8], "little")
    return json.loads(data[8:end]), data[end:]


def safetensors_bytes(header, data):
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + data

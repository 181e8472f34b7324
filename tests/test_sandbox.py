"""The process in which chat templates run: its limits, and that it outlasts whatever went wrong before."""

import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime
from types import MappingProxyType

import numpy as np
import pytest
from hostile import ESCAPES, refused

from gemel.models.text import sandbox

FOR_EVER = "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}"
DOUBLING = "{% set n = namespace(a='a') %}{% for _ in range(99) %}{% set n.a = n.a ~ n.a %}{% endfor %}"


def render(source, **variables):
    return sandbox.render(source, variables, datetime.now())


@pytest.mark.parametrize("template", [FOR_EVER, "{% set a = 9 ** (9 ** 9) %}", "{{ ('a' * 10**7) | wordwrap(1) }}"])
def test_a_template_that_does_not_end_is_stopped(monkeypatch, template):
    with monkeypatch.context() as patch, refused("did not finish in 0.2 seconds"):
        patch.setattr(sandbox, "MAX_SECONDS", 0.2)
        render(template)
    assert render("{{ a }}", a=1) == "1"


@pytest.mark.parametrize(
    ("template", "message"),
    [
        (DOUBLING, "needs more than 1024 MiB"),
        ("{% set a = 'a' * 2**31 %}", "needs more than 1024 MiB"),
        ("{% set a = 'a'.center(2**31) %}", "needs more than 1024 MiB"),
        ("{% for _ in range(99999) %}{{ 'a' * 99999 }}{% endfor %}", "at most 16,777,216 characters"),
        ("{% macro a() %}{{ a() }}{% endmacro %}{{ a() }}", "recursion"),
        ("{{ " + "(" * 9999 + " }}", "recursion"),
        ("{{ cycler.__init__.__globals__ }}", "unsafe"),
        ("{% include 'config.json' %}", "no loader"),
        ("{{ raise_exception(text * 999) }}", r"\\x1b\[2J"),
    ],
    ids=lambda value: value[:30],
)
def test_a_template_has_limits(template, message):
    with refused(message):
        render(template, text=ESCAPES)
    assert render("{{ a }}", a=1) == "1"


def test_values_arrive_as_they_were():
    text = f"{ESCAPES}\n\0\u2028é🦜\ud800"
    assert render("{{ a.b }}{{ c }}", a=MappingProxyType({"b": text}), c=np.arange(2)) == f"{text}[0, 1]"
    with refused("must hold only what JSON can: got builtin_function_or_method"):
        render("{{ a('b') }}", a=open)
    with refused("a conversation must be at most 64 MiB"):
        render("a", a="a" * 2**26)


def test_threads_get_their_own_answers():
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda a: render("{{ a }}", a=a), range(200))) == list(map(str, range(200)))


def test_an_interrupted_answer_is_not_given_to_the_next_call():
    previous = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_REAL, 0.1)
            render(FOR_EVER)
    finally:
        signal.signal(signal.SIGALRM, previous)
    assert render("a") == "a"


def test_a_process_that_was_killed_is_replaced():
    render("a")
    os.kill(sandbox._worker._process.pid, signal.SIGKILL)
    sandbox._worker._process.wait()
    assert render("b") == "b"


def test_a_fork_has_its_own_process_and_none_outlives_the_program():
    code = """
import os
from datetime import datetime
from gemel.models.text import sandbox
def worker():
    assert sandbox.render("a", {}, datetime.now()) == "a"
    print(sandbox._worker._process.pid, flush=True)
worker()
if os.fork():
    os.wait()
worker()
"""
    run = subprocess.run([sys.executable, "-c", code], capture_output=True, check=True, timeout=60)
    first, forked, last = map(int, run.stdout.split())
    assert first == last != forked
    assert not any(os.path.exists(f"/proc/{pid}") for pid in (first, forked))

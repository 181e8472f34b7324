"""The generated op reference, and the examples."""

import inspect
import runpy
from pathlib import Path

import pytest

from gemel.interop.contracts import CONTRACTS
from gemel.interop.vllm import VllmOps

GENERATOR = runpy.run_path(str(Path(__file__).parents[1] / "docs" / "generate.py"))


@pytest.mark.parametrize(("path", "write"), [("PAGE", "page"), ("NAMES_PAGE", "names_page")])
def test_a_committed_page_is_current(path, write):
    assert GENERATOR[path].read_text(encoding="utf-8") == GENERATOR[write](), "run `python docs/generate.py`"


def test_a_name_that_is_said_to_be_absent_is():
    assert not set(" ".join(GENERATOR["ABSENT"].values()).split()) & set(dir(VllmOps))


@pytest.mark.parametrize("op", CONTRACTS)
def test_every_argument_is_documented(op):
    section = GENERATOR["op_section"](CONTRACTS[op])
    for name in inspect.signature(CONTRACTS[op]).parameters:
        assert f"\n| `{name}` | " in section


@pytest.mark.parametrize("example", sorted((Path(__file__).parents[1] / "examples").glob("*.py")), ids=lambda p: p.name)
def test_an_example_passes_its_own_check(example, capsys):
    runpy.run_path(str(example))
    assert capsys.readouterr().out

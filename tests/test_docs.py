"""The generated op reference, and the examples."""

import inspect
import runpy
from pathlib import Path

import pytest

from gemel.interop.contracts import CONTRACTS

GENERATOR = runpy.run_path(str(Path(__file__).parents[1] / "docs" / "generate.py"))


def test_the_committed_page_is_current():
    assert GENERATOR["PAGE"].read_text(encoding="utf-8") == GENERATOR["page"](), "run `python docs/generate.py`"


@pytest.mark.parametrize("op", CONTRACTS)
def test_every_argument_is_documented(op):
    section = GENERATOR["op_section"](CONTRACTS[op])
    for name in inspect.signature(CONTRACTS[op]).parameters:
        assert f"\n| `{name}` | " in section


@pytest.mark.parametrize("example", sorted((Path(__file__).parents[1] / "examples").glob("*.py")), ids=lambda p: p.name)
def test_an_example_passes_its_own_check(example, capsys):
    runpy.run_path(str(example))
    assert capsys.readouterr().out

"""The generated pages, and the links between pages."""

import inspect
import re
import runpy
from pathlib import Path

import pytest

from gemel.interop.contracts import CONTRACTS
from gemel.interop.vllm import VllmOps

ROOT = Path(__file__).parents[1]
GENERATOR = runpy.run_path(str(ROOT / "docs" / "generate.py"))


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


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)


@pytest.mark.parametrize("page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda page: page.name)
def test_a_link_leads_to_a_file_and_its_heading(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", prose(target), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings], path

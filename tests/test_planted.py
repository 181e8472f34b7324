"""The table of planted faults follows the source. `python -m tests.planted` plants them."""

import ast

import pytest
from planted.faults import FAULTS, ROOT

import cases


@pytest.mark.parametrize("fault", FAULTS, ids=str)
def test_a_fault_has_one_place_and_changes_the_code(fault):
    source = (ROOT / fault.path).read_text(encoding="utf-8")
    assert source.count(fault.right) == 1
    assert ast.dump(ast.parse(source.replace(fault.right, fault.wrong))) != ast.dump(ast.parse(source))
    assert getattr(cases, fault.family) in cases.FAMILIES

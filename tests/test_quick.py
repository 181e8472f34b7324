"""`--quick` loses no op, backend or target, and still gives each backend every case of the tables."""

from types import SimpleNamespace

from quick import thinned

from cases import CASES


def items_of(path, name, **more):
    def item(case):
        callspec = SimpleNamespace(params={"case": case, **more})
        return SimpleNamespace(path=path, originalname=name, nodeid=f"{path}::{name}[{case}]", callspec=callspec)

    return [*map(item, CASES)]


def test_a_costly_test_keeps_every_op_on_every_target():
    def kinds(items):
        return {(item.callspec.params["case"].op, item.callspec.params["target"]) for item in items}

    pairs = zip(*(items_of("tests/ops/test_absent_hardware.py", "test_it", target=each) for each in "ab"), strict=True)
    items = [item for pair in pairs for item in pair]
    assert kinds(kept := thinned(items)) == kinds(items)
    assert len(kept) < len(items) / 3


def test_the_tables_stay_whole():
    for name in ("test_pallas", "test_triton_on_slices"):
        assert thinned(items := items_of("tests/ops/test_results.py", name)) == items

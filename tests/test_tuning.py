"""Tuning tables, and the sweep that writes them."""

import json
import logging
from pathlib import Path
from typing import NamedTuple

import pytest
from typer.testing import CliRunner

from benchmarks import __main__ as commands
from benchmarks import tune
from gemel.interop import tuning

CARD = "NVIDIA Imagined 1.5"
TABLE = {"kernel": {"rows=16 dtype=bfloat16": {"depth": 128, "stages": 3}}}
# As the first release wrote it. Every later one must read it.
VERSION_1 = """{"version": 1, "card": "NVIDIA Imagined 1.5",
 "kernels": {"kernel": {"rows=16 dtype=bfloat16": {"depth": 128, "stages": 3}}}}
"""


class Tiling(NamedTuple):
    depth: int = 64
    stages: int = 3
    warps: int = 4


def tiling_for(rows, card=CARD, depths=(32, 64, 128)):
    problem = {"rows": tuning.bucket(rows), "dtype": "bfloat16"}
    return tuning.tuned(card, "kernel", Tiling(), problem, depth=depths, stages=(2, 4))


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.setenv(tuning.FOLDER_VARIABLE, str(tmp_path))
    monkeypatch.setattr(tuning, "table_of", tuning.table_of.__wrapped__)
    return tmp_path / "nvidia-imagined-1-5.json"


def test_a_table_changes_only_its_own_card_and_problem(path, monkeypatch):
    tuning.write(path, CARD, TABLE)
    assert [tiling_for(rows).depth for rows in (8, 9, 16, 17)] == [64, 128, 128, 64]
    assert tiling_for(16, card="Another") == tiling_for(16, card="") == Tiling()
    monkeypatch.setenv(tuning.FOLDER_VARIABLE, "")
    assert tiling_for(16) == Tiling()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
def test_the_first_format_opens_however_it_was_saved(path, encoding):
    path.write_text(VERSION_1, encoding=encoding, newline="\r\n")
    assert tuning.read(path) == TABLE


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "not JSON"),
        (VERSION_1[:-9], "truncated"),
        ("[" * 10**6, "not JSON"),
        (" " * 2**25, "at most 16 MiB"),
        ("[]", "a version of 1"),
        (VERSION_1.replace('"version": 1', '"version": 2'), "a version of 1, got 2"),
        (VERSION_1.replace("128", '"128"'), "integer settings"),
        (VERSION_1.replace("128", "128.0"), "integer settings"),
        ('{"version": 1}', '"kernels"'),
    ],
    ids=lambda each: each[:20],
)
def test_a_bad_table_is_named_with_its_cause(path, text, cause):
    path.write_text(text)
    with pytest.raises(ValueError, match=f"{path.name}.*{cause}"):
        tiling_for(16)


def test_a_folder_that_is_named_must_exist(path, monkeypatch):
    monkeypatch.setenv(tuning.FOLDER_VARIABLE, str(path.parent / "absent"))
    with pytest.raises(ValueError, match="GEMEL_TUNING_DIR must name a folder"):
        tiling_for(16)


def test_a_value_that_the_kernel_does_not_offer_is_left_out_aloud(path, caplog):
    tuning.write(path, CARD, TABLE)
    with caplog.at_level(logging.WARNING):
        assert tiling_for(16, depths=(32, 64)) == Tiling()
    assert "uses its heuristic" in caplog.text


def test_the_shipped_tables_are_at_their_cards_paths():
    tables = list(Path(tuning.__file__).with_name("tuned").glob("*.json"))
    assert tables
    for table in tables:
        assert tuning.read(table) and table.stem == tuning.file_stem(json.loads(table.read_bytes())["card"])


class Serial:
    def __init__(self, *_, **__):
        pass

    def __enter__(self):
        return self

    def __exit__(self, *_):
        pass

    def run(self, prepare, jobs):
        for job in jobs:
            try:
                yield job, prepare(job)()
            except AssertionError:
                yield job, None


def swept(monkeypatch, cost, only="^norm: rms_norm, Llama-3-8B, 1 x"):
    """Run the command on a kernel whose time is `cost` of its tiling."""

    def prepare(row, backends):
        if (tiling := tiling_for(16)).depth == 32:
            raise RuntimeError("out of registers")
        return dict.fromkeys(backends, tiling)

    monkeypatch.setattr(tune, "prepare", prepare)
    monkeypatch.setattr(tune, "race", lambda _, entrants: {name: cost(tiling) for name, tiling in entrants.items()})
    monkeypatch.setattr(tune.jax, "clear_caches", lambda: None)
    monkeypatch.setattr(commands, "Workers", Serial)
    monkeypatch.setattr(commands, "_card", lambda: CARD)
    return CliRunner().invoke(commands.app, ["tune", "--only", only])


def wrong_when_deep(tiling):
    assert tiling.depth != 128
    return 12 / tiling.stages


@pytest.mark.parametrize(
    ("cost", "expected"),
    [
        (lambda tiling: 1000 / tiling.depth / tiling.stages, Tiling(128, 4)),
        (lambda tiling: {(128, 3): 8, (64, 4): 9, (128, 4): 20}.get(tiling[:2], 10), Tiling(128, 3)),
        (lambda tiling: 100 - tiling.stages, Tiling()),
        (wrong_when_deep, Tiling(64, 4)),
    ],
    ids=["together", "only apart", "noise", "wrong"],
)
def test_the_sweep_keeps_the_fastest_right_settings_and_other_problems(path, monkeypatch, cost, expected):
    tuning.write(path, CARD, TABLE | {"other": {"rows=1": {"depth": 1}}})
    assert swept(monkeypatch, cost).exit_code == 0
    assert tiling_for(16) == expected
    assert tuning.read(path)["other"] == {"rows=1": {"depth": 1}}


def test_the_held_out_rows_cannot_be_tuned(path, monkeypatch):
    result = swept(monkeypatch, lambda _: 1, only="^held_out")
    assert result.exit_code == 2 and not path.exists()

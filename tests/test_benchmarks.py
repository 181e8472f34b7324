"""The benchmarks' judge and their report. Nothing here depends on a time."""

import functools
import gc
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from ops.harness import TORCH_DEVICE, numpy_array, torch_tensor

from benchmarks import drop_in, goals, parallel_estimate, report, run, workers
from benchmarks.families import ROWS, attention, delta_chunks, latent_layer, mamba, mla_prefill
from benchmarks.frameworks import TORCH
from benchmarks.race import expect_close
from gemel import torch_kernels
from gemel.interop import reference

SMALLEST = {row.group: row for row in sorted(ROWS, key=lambda row: -row.bytes) if row.flops < 10**8}
TINY, Run = attention.Model("tiny", 4, 2, 32), attention.Run
TINY_GDN = delta_chunks.Model("tiny", 1, 2, size=16)
SMALLEST |= {
    "mixed batch": attention.paged("mixed batch", TINY, Run(2, 1, 48), Run(1, 8, 96), Run(2, 16, 16)),
    "fp8 paged decode": attention.paged("fp8 paged decode", TINY, Run(3, 1, 64), fp8=True),
    "windowed decode": attention.paged("windowed decode", TINY, Run(3, 1, 96), window=32),
    "ragged_attention": attention.ragged(TINY, 2, 16),
    "latent_prefill": mla_prefill.prefill("tiny", 2, 8, 64),
    "selective_scan": mamba.mamba("selective_scan", "selective_scan", mamba.Model("tiny", (8,), 4, 1), 2, 5),
    "chunked_scan": mamba.mamba("chunked_scan", "chunked_scan", mamba.Model("tiny", (4, 8), 4, 2), 2, 5),
    "chunked GDN": delta_chunks.rule("chunked GDN", TINY_GDN, 2, 5),
    "chunked KDA": delta_chunks.rule("chunked KDA", TINY_GDN._replace(by_channel=True, lower_bound=-5.0), 1, 9),
    **{row.group: row for row in delta_chunks.halves(TINY_GDN, 128)},
}


def as_list(results):
    return [each for each in results if each is not None] if isinstance(results, list | tuple) else [results]


@pytest.mark.parametrize("row", SMALLEST.values(), ids=SMALLEST)
def test_the_baseline_that_judges_a_row_agrees_with_the_reference(row):
    torch.manual_seed(0)
    tensors = row.build()
    expected = row.run(reference, **{name: numpy_array(t) for name, t in tensors.items()})
    expected = [torch_tensor(array).cpu() for array in as_list(expected)]
    expect_close(row.name, row.settled(as_list(row.plain(TORCH, **tensors, **row.options))), row.settled(expected))


def test_the_baseline_that_judges_the_decoder_layer_agrees_with_the_model():
    sizes = {"q_lora_rank": 32, "kv_lora_rank": 64, "n_routed_experts": 32, "moe_intermediate_size": 16}
    row = latent_layer.layer("tiny", latent_layer.configure(hidden_size=1024, num_attention_heads=2, **sizes), 2, 64)
    torch.manual_seed(0)
    with torch.device(TORCH_DEVICE):
        tensors = row.build()
    expected = row.plain(TORCH, **tensors, **row.options)
    expect_close(row.name, row.run(torch_kernels, **tensors), expected)


@pytest.mark.parametrize("name", drop_in.GRAPHS)
def test_a_pass_fires_in_the_graph_that_times_it(name):
    with torch.device(TORCH_DEVICE):
        arguments = drop_in.GRAPHS[name].build(1)
    assert drop_in.checked(name, arguments, fused=True)


@pytest.mark.parametrize("fault", [0.0, float("nan")])
def test_one_wrong_row_in_thousands_stops_the_run(fault):
    right = torch.ones(8192, 8)
    with pytest.raises(AssertionError, match="triton is wrong"):
        expect_close("triton", [right.index_fill(0, torch.tensor([5]), fault)], [right])


def test_a_missed_target_is_marked():
    times = [{"pallas": 4, "triton": 1, "vllm": 2}, {"pallas": 8, "triton": 0.5, "vllm": 4}]
    results = report.Results("card", rows=[{"group": "rms_norm", "us": us} for us in times])
    assert "| rms_norm | 1.0 | 0.50 (missed) | 4.00 |" in report.summary(results)


def test_a_goal_counts_its_rows_and_the_slow_ones_are_named():
    first, second, third = goals.STREAMING[:3]
    rows = [
        {"name": first, "us": {"pallas": 4, "triton": 1, "vllm": 2}, "limit_us": 0.9},
        {"name": second, "us": {"pallas": 1, "triton": 1, "vllm": 2}},
        {"name": third, "us": {"pallas": 9, "triton": 9, "vllm": 1}, "outdated": True},
    ]
    _, table, slow, starved = report.goals(report.Results("card", rows=rows))
    assert f"| 2 of {len(goals.WORST.names)} | 1.35 | 1.00 (missed) | 2.00 |" in table
    assert "| 0.8 | 0.50 (missed) | 2.00 |" in table
    assert f"| 1 of {len(goals.STREAMING)} | 0.88 | 0.23 (missed) | 0.90 |" in table
    assert slow.splitlines()[2:] == [f"| {first} | 0.50 | 2.00 |"]
    assert starved.splitlines()[2:] == [f"| {first} | 0.23 | 0.90 |"]


def test_every_goal_has_rows_that_exist():
    assert all(goal.names and set(goal.names) <= set(report.GROUPS) for goal in goals.GOALS)


def test_a_missed_speedup_is_marked():
    results = report.Results("card", rows=[{"group": "int4 decode step", "speedup": {"pallas": 1.9, "triton": 2.1}}])
    assert "1.90 (missed) on Pallas and 2.10 on Triton" in report.speedups(results)[0]


def test_a_window_that_grows_with_its_context_is_marked():
    rows = [
        {"group": "windowed decode", "us": us} for us in ({"pallas": 10, "triton": 10}, {"pallas": 13, "triton": 11})
    ]
    assert "1.30 (missed) on Pallas and 1.10 on Triton" in report.window_growth(report.Results("card", rows=rows))[0]


def test_a_slow_warm_up_is_marked():
    results = report.Results("card", rows=[{"group": "warm-up", "us": {"pallas": 21e6, "triton": 4e6}}])
    assert "21.0 s (missed) on Pallas and 4.0 s on Triton" in report.warm_ups(results)[0]


def test_only_outdated_rows_are_named_as_such():
    rows = [{"name": "permute, small"}, {"name": "permute, large", "outdated": True}]
    assert report.outdated(report.Results("card", rows=rows))[0].endswith("** permute, large.")
    assert not report.outdated(report.Results("card", rows=rows[:1]))


def test_what_a_card_lacks_is_named_by_its_group_or_else_by_its_row():
    rows = [{"name": name, "group": group} for name, group in report.GROUPS.items()]
    assert not report.unmeasured(report.Results("card", rows=rows))
    some = [row for row in rows[1:] if row["group"] != "permute"]
    assert report.unmeasured(report.Results("card", rows=some))[1] == f"{rows[0]['name']}; permute."


@pytest.mark.parametrize("breaks_the_device", [True, False])
def test_a_job_that_breaks_its_device_does_not_share_its_process_with_the_next(breaks_the_device, monkeypatch):
    def measure(job):
        threads.append(threading.current_thread())
        if job == 1:
            raise RuntimeError("wrong")
        return job

    def device_works():
        if breaks_the_device and threads:
            raise RuntimeError("an illegal memory access")
        return True

    threads = []
    monkeypatch.setattr(workers, "ProcessPoolExecutor", lambda *_: ThreadPoolExecutor(1))
    monkeypatch.setattr(workers, "_device_works", device_works)
    monkeypatch.setattr(gc, "freeze", lambda: None)
    with workers.Workers(1) as pool:
        assert dict(pool.run(lambda job: lambda: measure(job), range(3))) == {0: 0, 1: None, 2: 2}
    assert threads[0] is threads[1] and (threads[1] is not threads[2]) == breaks_the_device


def sleeper(seconds):
    return functools.partial(time.sleep, seconds) if seconds else functools.partial(int, 7)


def test_a_job_that_hangs_costs_only_itself():
    with workers.Workers(1, patience=2) as pool:
        assert dict(pool.run(sleeper, [3600, 0])) == {3600: None, 0: 7}


def test_a_run_without_baselines_keeps_their_times_out_of_its_ratios(tmp_path, monkeypatch):
    monkeypatch.setattr(report, "FOLDER", tmp_path)
    results, row = report.Results("card"), {"name": ROWS[0].name, "group": ROWS[0].group, "bytes": 1, "flops": 0}
    for us in ({"pallas": 4, "vllm": 3, "xla": 8}, {"pallas": 2}, {"pallas": 1}):
        results.add(row | {"us": us})
    assert not results.ratios(ROWS[0].group, "pallas", "xla")
    assert "| 1.00 |  |  | (8.00) |  |" in report.details(report.Results.read(results.path))


def test_only_a_row_with_a_peer_goes_without_baselines():
    with_peer, without = (next(row for row in ROWS if bool(row.peer) == has) for has in (True, False))
    assert run.heat_of(with_peer, has_peer=True, baselines=False).contenders == ("pallas", "triton", "vllm")
    assert "xla" in run.heat_of(without, has_peer=True, baselines=False).contenders


def test_the_committed_pages_are_current_and_have_every_row():
    measured = set()
    for path in report.FOLDER.glob("*.json"):
        results = report.Results.read(path)
        measured |= {row["name"] for row in results.rows}
        page = (report.DOCS / f"{path.stem}.md").read_text(encoding="utf-8")
        assert page == report.page(results), "run `python -m benchmarks.report`"
    assert measured == set(report.GROUPS)


def test_the_documented_estimate_is_current():
    page = (report.DOCS / "parallel.md").read_text(encoding="utf-8")
    assert page == parallel_estimate.refreshed(page), "run `python -m benchmarks.report`"
    assert page == parallel_estimate.refreshed(page.replace("| 32 | Whole |", "| 32 | Stale |"))
    slope, fixed = parallel_estimate.layer_line()
    assert f"about {fixed:.0f} µs and {1e-6 / slope:.1f} TB/s" in page

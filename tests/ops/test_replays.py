"""Calls that are replayed from a recording, against calls that run their Python."""

import pytest
import torch

from gemel import pallas_kernels, torch_kernels
from gemel.interop import for_torch, replay
from gemel.interop.bridges import torch_bridge
from gemel.torch_kernels import runtime

from .harness import THOROUGH, TORCH_DEVICE, call, converted, expect_contract, over, torch_tensor

# It also multiplies in torch.
NOT_REPLAYED = {"latent_prefill"}
BOTH = pytest.mark.parametrize("ops", [torch_kernels, for_torch(pallas_kernels)], ids=["triton", "pallas"])


def forbid_python(monkeypatch):
    for module in (runtime, torch_bridge):
        monkeypatch.setattr(module, "expect_writable", lambda *_: pytest.fail("the call was not replayed"))


@pytest.mark.gpu
@BOTH
@over(THOROUGH)
def test_a_replay_takes_other_tensors(case, ops):
    kept = []  # so that no address comes twice
    for arguments in map(case.build, (0, 1, 2, 0)):
        kept.append(given := converted(arguments, torch_tensor))
        expect_contract(case, arguments, given, call(ops, case.op, given))


@pytest.mark.gpu
@BOTH
def test_a_replay_runs_none_of_the_ops_python_and_tells_autograd_of_its_writes(ops, monkeypatch):
    x, residual = torch.ones(2, 7, 256, device="cuda")
    for _ in range(2):
        ops.add_rms_norm(x, residual)
    forbid_python(monkeypatch)
    version = residual._version
    assert ops.add_rms_norm(x, residual)[1] is residual
    assert residual._version > version and (residual == 4).all()


@pytest.mark.gpu
@BOTH
def test_a_replay_is_not_taken_for_another_call(ops):
    def expect_norm(x, *args, **options):
        wanted = torch.rms_norm(x.detach().resolve_neg(), [64], eps=options.get("eps", 1e-6))
        torch.testing.assert_close(ops.rms_norm(x, *args, **options), wanted)

    rows = torch.randn(9, 64, device="cuda")
    for _ in range(3):
        expect_norm(rows[:4])
        expect_norm(rows[:4], eps=0.5)
        expect_norm(rows[:8:2])
        expect_norm(rows.flatten()[1:257].view(4, 64))
        expect_norm(torch._neg_view(rows[:4]))
        expect_norm(same := rows[:4].clone(), out=same)
    expect_norm(rows[:4], out=torch.empty_like(same))
    with pytest.raises(NotImplementedError, match="for inference"):
        ops.rms_norm(rows[:4].clone().requires_grad_()).sum().backward()


@pytest.mark.gpu
@BOTH
@over(case for case in THOROUGH if case.op in ("paged_attention", "resolve_residency", "route"))
def test_a_compiled_op_takes_other_tensors(case, ops):
    """Some of these operators take lists."""
    torch.compiler.reset()
    compiled, kept = torch.compile(getattr(ops, case.op), fullgraph=True), []
    for arguments in map(case.build, (0, 1, 2, 0)):
        kept.append(given := converted(arguments, torch_tensor))
        results = compiled(**given)
        expect_contract(case, arguments, given, results if isinstance(results, tuple) else (results,))


@pytest.mark.gpu
@BOTH
def test_the_operators_of_a_compiled_graph_are_replayed(ops, monkeypatch):
    torch.compiler.reset()
    compiled = torch.compile(lambda x, residual: ops.add_rms_norm(x * 2, residual)[0], fullgraph=True)
    for turn in range(4):
        if turn == 2:
            forbid_python(monkeypatch)
        x, residual = torch.randn(2, 5, 192, device="cuda")
        x, residual, summed = x.clone(), residual.clone(), 2 * x + residual
        torch.testing.assert_close(compiled(x, residual), torch.rms_norm(summed, [192], eps=1e-6))
        torch.testing.assert_close(residual, summed)


def addresses(value):
    if isinstance(value, torch.Tensor):
        return value.data_ptr() if value.numel() else 0
    return tuple(map(addresses, value)) if isinstance(value, tuple) else value


@pytest.fixture
def launched(monkeypatch):
    """The arguments of each Triton launch, which does nothing else."""
    launches = []

    def note(kernel, grid, arguments):
        launches.append(addresses((grid, *arguments.values())))
        replay.note_launch(lambda *again: launches.append(again), grid, *arguments.values())

    monkeypatch.setattr(runtime, "interpret", note)
    return launches


def run_replay(recorded, arguments):
    tensors = [value for value in arguments.values() if isinstance(value, torch.Tensor)]
    return recorded(0, tensors, [tensor.data_ptr() for tensor in tensors]), tensors


@pytest.mark.no_gpu
@over(case for case in THOROUGH if case.op not in NOT_REPLAYED)
def test_a_replay_launches_what_the_op_would(case, launched):
    op, first, second = getattr(torch_kernels, case.op), *(converted(case.build(i), torch_tensor) for i in (0, 1))
    _, recorded = replay.record(op, (), first)
    launched.clear()
    _, tensors = run_replay(recorded, second)
    replayed = list(launched)
    launched.clear()
    # The op is given the replay's own allocations, in order.
    with Reallocate(tensors[sum(isinstance(each, torch.Tensor) for each in second.values()) :]):
        op(**second)
    assert launched and replayed == launched


class Reallocate(replay.Recording):
    def __init__(self, allocations):
        super().__init__([])
        self.allocations = iter(allocations)

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if "empty" in func.__name__:
            return next(self.allocations)
        return super().__torch_dispatch__(func, types, args, kwargs)


@pytest.mark.no_gpu
def test_a_replay_refuses_tensors_that_overlap_otherwise(launched):
    def op(a, b):
        replay.overlap(a, b)

    rows = torch.zeros(12)
    _, apart = replay.record(op, (rows[:4], rows[4:8]), {})
    _, together = replay.record(op, (rows[:4], rows[:4]), {})
    for start, stale in ((8, [False, True]), (4, [True, False]), (1, [True, True]), (0, [False, True])):
        pair = {"a": rows[4:8], "b": rows[start : start + 4]}
        assert [run_replay(each, pair)[0] is replay.STALE for each in (apart, together)] == stale


@pytest.mark.parametrize("op", [torch.clone, torch.Tensor.zero_, torch.Tensor.sum, lambda x: x.T.reshape(-1), torch.t])
def test_a_call_that_does_more_than_launch_has_no_replay(op):
    with torch.inference_mode():
        assert replay.record(op, (torch.ones(2, 3, device=TORCH_DEVICE),), {})[1] is None


@pytest.mark.no_gpu
@BOTH
def test_a_call_that_is_being_recorded_gives_its_results(ops):
    x, residual = torch.ones(2, 3, 8)
    (normed, summed), _ = replay.record(ops.add_rms_norm, (x, residual), {"out": x})
    assert normed is x and summed is residual
    torch.testing.assert_close(torch.stack([x, residual / 2]), torch.ones(2, 3, 8))

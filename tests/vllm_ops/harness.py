"""Recorded calls, and arguments for others."""

import inspect
import re
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from ops.harness import TORCH_DEVICE, numpy_array
from vectors import replay

from gemel import torch_kernels
from gemel.interop import reference
from gemel.interop.vllm import VllmOps

VECTORS = Path(__file__).parent.parent / "vectors"


def recordings(folder, pattern=""):
    """The recordings in a folder whose names start with a match of `pattern`."""
    return [path for path in replay.cases(VECTORS / folder) if re.match(pattern, path.stem)]


def normal(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(TORCH_DEVICE)


def integers(values, dtype=torch.int64):
    return torch.tensor(values, dtype=dtype, device=TORCH_DEVICE)


def expected(op, *tensors, **options):
    results = getattr(reference, op)(*(t if t is None else numpy_array(t) for t in tensors), **options)
    results = results if isinstance(results, tuple) else (results,)
    return [torch.from_numpy(np.array(result)).to(TORCH_DEVICE) for result in results if result is not None]


def recorded_call(name):
    """A recording's op and its arguments by name, on the CPU."""
    call, before, _ = replay.load(next(VECTORS.glob(f"*/{name}.safetensors")))
    arguments = dict(
        zip(list(inspect.signature(getattr(VllmOps, call["op"])).parameters)[1:], call["args"], strict=False)
    )
    arguments |= call["kwargs"]
    return call["op"], {key: replay.view(v, before) if isinstance(v, dict) else v for key, v in arguments.items()}


def backend_calls(op, arguments):
    """The ops that a call of a vLLM name runs, with their arguments."""
    backend = mock.Mock(wraps=torch_kernels)
    getattr(VllmOps(backend), op)(**arguments)
    return backend.method_calls


def expect_refusal(ops, recording, changes, message):
    """A recorded call, with `changes`, must raise before it writes anything."""
    op, arguments = recorded_call(recording)
    with pytest.raises((TypeError, ValueError), match=re.escape(message)):
        getattr(ops, op)(**arguments | changes)
    for name, before in recorded_call(recording)[1].items():
        if isinstance(before, torch.Tensor):
            assert numpy_array(arguments[name]).tobytes() == numpy_array(before).tobytes()

"""Replay recorded calls of vLLM's CUDA ops against another implementation.

A file's `call` metadata is JSON: `op`, `args`, `kwargs`, `returns` and `checks`. A tensor is a view
(`buffer`, `dtype`, `shape`, `strides`, `offset`, counted in elements) of a byte buffer, which is stored
zlib-compressed as `before.<buffer>` and, where a check reads it, `after.<buffer>`. Buffers listed in
`host` stay on the CPU. A byte that no check covers must not change. A check's `rule` is one of:

exact     the same bits
close     within `atol` + `rtol` * |recorded|, with NaN and infinities in the same places
codes     fp8 or int8 codes, at most a `share` of them off, and by one step only
sets      the same values in any order between consecutive `splits` of a vector
position  indices that fall between the same `splits` and select the same entries of `table`
ignore    unspecified, or not stored
"""

import json
import zlib
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open

Json = dict[str, Any]
Buffers = dict[str, torch.Tensor]


def cases(folder: str | Path) -> list[Path]:
    """Every recording in or below `folder`."""
    return sorted(Path(folder).rglob("*.safetensors"))


def check(ops: object, path: str | Path, device: str = "cpu") -> None:
    """Make the recorded call on `ops`; raise AssertionError unless it has the recorded effect."""
    call, before, after = load(path)
    try:
        got = run(ops, call, before, device)
        for item in call["checks"]:
            if item["rule"] != "ignore":
                _compare(item, got, after)
        for name, old in before.items():
            stray = ((got[name] != old) & ~covered(call["checks"], name, len(old))).nonzero()
            if len(stray):
                raise AssertionError(f"{len(stray)} bytes of {name} must not change, from byte {int(stray[0])}")
    except AssertionError as error:
        raise AssertionError(f"{Path(path).stem}: {error}") from error


def load(path: str | Path) -> tuple[Json, Buffers, Buffers]:
    """A recording's call, and its buffers before and after."""
    stages: dict[str, Buffers] = {"before": {}, "after": {}}
    with safe_open(path, framework="pt") as file:
        for key in file.keys():  # noqa: SIM118 (not a dict)
            stage, name = key.split(".")
            raw = zlib.decompress(bytes(file.get_tensor(key).tolist()))
            stages[stage][name] = torch.frombuffer(bytearray(raw), dtype=torch.uint8)
        return json.loads(file.metadata()["call"]), stages["before"], stages["after"]


def run(ops: object, call: Json, before: Buffers, device: str) -> Buffers:
    """Call the op on copies of `before`. The result also holds the bytes of the returned tensors."""
    live = {name: old.to("cpu" if name in call["host"] else device, copy=True) for name, old in before.items()}

    def argument(value: Any) -> Any:
        if isinstance(value, dict):
            return view(value, live)
        return tuple(value) if isinstance(value, list) else value

    op = getattr(ops, call["op"], None)
    if op is None:
        raise AssertionError(f"ops has no {call['op']}")
    result = op(*map(argument, call["args"]), **{key: argument(value) for key, value in call["kwargs"].items()})
    if call["returns"]:
        tensors = result if isinstance(result, (tuple, list)) else [result]
        found = [(t.dtype, list(t.shape)) if isinstance(t, torch.Tensor) else t for t in tensors]
        wanted = [(getattr(torch, spec["dtype"]), spec["shape"]) for spec in call["returns"]]
        if found != wanted:
            raise AssertionError(f"returned {found}, recorded {wanted}")
        for spec, tensor in zip(call["returns"], tensors, strict=True):
            live[spec["buffer"]] = tensor.contiguous().flatten().view(torch.uint8)
    return {name: buffer.to("cpu", copy=True) for name, buffer in live.items()}


def view(spec: Json, buffers: Buffers) -> torch.Tensor:
    """The tensor that `spec` describes, sharing memory with its buffer."""
    typed = buffers[spec["buffer"]].view(getattr(torch, spec["dtype"]))
    return typed.as_strided(spec["shape"], spec["strides"], spec["offset"])


def covered(checks: list[Json], name: str, size: int) -> torch.Tensor:
    """Which of the `size` bytes of buffer `name` lie under one of `checks`."""
    mask = torch.zeros(size, dtype=torch.bool)
    for spec in (item["view"] for item in checks if item["view"]["buffer"] == name):
        width = getattr(torch, spec["dtype"]).itemsize
        strides = [stride * width for stride in spec["strides"]]
        mask.as_strided([*spec["shape"], width], [*strides, 1], spec["offset"] * width).fill_(True)
    return mask


def _compare(item: Json, got: Buffers, recorded: Buffers) -> None:
    spec, rule = item["view"], item["rule"]
    ours, theirs = view(spec, got), view(spec, recorded)
    if rule == "exact":
        wrong = _bits(ours) != _bits(theirs)
    elif rule == "close":
        wrong = ~torch.isclose(ours.double(), theirs.double(), item["rtol"], item["atol"], equal_nan=True)
    elif rule == "codes":
        steps, written = (_rank(ours) - _rank(theirs)).abs(), ~theirs.float().isnan()
        few = (steps != 0).sum() <= max(1, item["share"] * int(written.sum()))
        wrong = (steps > (1 if few else 0)) | (ours.float().isfinite() != theirs.float().isfinite())
    elif rule == "sets":
        ours, theirs = (torch.cat([p.sort().values for p in t.tensor_split(item["splits"])]) for t in (ours, theirs))
        wrong = ours != theirs
    elif rule == "position":
        splits, table = torch.tensor(item["splits"]), view(item["table"], got)
        wrong = torch.bucketize(ours, splits, right=True) != torch.bucketize(theirs, splits, right=True)
        last = len(table) - 1
        moved = table[ours.clamp(0, last)] != view(item["table"], recorded)[theirs.clamp(0, last)]
        wrong |= torch.where(theirs > last, ours != theirs, moved)
    else:
        raise ValueError(f"unknown rule {rule!r}")
    if wrong.any():
        at = tuple(wrong.nonzero()[0].tolist())
        limits = "".join(f", {key} {item[key]}" for key in ("atol", "rtol", "share") if key in item)
        raise AssertionError(
            f"{spec['buffer']} ({spec['dtype']}{spec['shape']} at offset {spec['offset']}; {rule}{limits}): "
            f"{int(wrong.sum())} of {wrong.numel()} differ, first at {at}: "
            f"got {ours[at].item()}, recorded {theirs[at].item()}"
        )


def _bits(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.view({1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[tensor.itemsize])


def _rank(codes: torch.Tensor) -> torch.Tensor:
    """8-bit codes as integers that are one apart for neighbouring values."""
    bits = _bits(codes).int()
    return torch.where(bits < 0, -(bits & 0x7F), bits) if codes.is_floating_point() else bits

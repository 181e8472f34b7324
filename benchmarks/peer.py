"""Loads vLLM 0.35's compiled kernels, FlashAttention-3, FlashMLA and its Triton expert layer, without installing it."""

import importlib.util
import re
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any
from unittest import mock

import torch
import triton

type Call = Callable[[], Any]

_LIBRARIES = (
    "_C_stable_libtorch.abi3.so",
    "_moe_C_stable_libtorch.abi3.so",
    "_vllm_fa3_C.abi3.so",
    "_flashmla_C.abi3.so",
)
_EXPERTS = "vllm.model_executor.layers.fused_moe"

# vLLM's `fused_moe` module, once loaded.
triton_experts: Any = None


def load(folder: Path) -> None:
    """Register the kernels found in an unpacked vLLM wheel."""
    global triton_experts
    for name in _LIBRARIES:
        torch.ops.load_library(str(_find(folder, name)))
    triton_experts = _load_experts(_find(folder, "layers/fused_moe/fused_moe.py"))


def _find(folder: Path, name: str) -> Path:
    if found := next(folder.rglob(name), None):
        return found
    raise FileNotFoundError(f"{folder} must hold vLLM 0.35's {name}")


def _load_experts(path: Path) -> ModuleType:
    """vLLM's own kernel, launcher and tuned settings. What they import from the rest of vLLM is stood in for."""
    compiled = SimpleNamespace(
        moe_sum=torch.ops._moe_C.moe_sum, moe_align_block_size=torch.ops._moe_C.moe_align_block_size
    )
    platform = mock.Mock(**{"is_rocm.return_value": False, "is_integrated_gpu.return_value": False})
    stand_ins = {
        "tl": triton.language,
        "triton": triton,
        "ops": compiled,
        "envs": SimpleNamespace(VLLM_BATCH_INVARIANT=False, VLLM_TUNED_CONFIG_FOLDER=None),
        "current_platform": platform,
        "round_up": lambda size, unit: triton.cdiv(size, unit) * unit,
        "get_device_name_as_file_name": lambda: torch.cuda.get_device_name().replace(" ", "_"),
        "resolve_moe_use_td": lambda: False,
    }
    align = _import(path.with_name("moe_align_block_size.py"), stand_ins)
    module = _import(path, stand_ins | {"moe_align_block_size": align.moe_align_block_size})
    # Asked at every call whether the user has overridden the tuned settings.
    sys.modules[_EXPERTS] = mock.Mock(get_config=lambda: None)
    return module


def _import(path: Path, stand_ins: dict[str, Any]) -> ModuleType:
    spec = importlib.util.spec_from_file_location(f"peer_{path.stem}", path)
    assert spec and spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    imported = re.findall(r"^(?:from|import) (vllm[\w.]*)", path.read_text(encoding="utf-8"), re.MULTILINE)
    with mock.patch.dict(sys.modules, {name: mock.MagicMock(**stand_ins) for name in imported}):
        spec.loader.exec_module(module)
    vars(module).update(stand_ins)
    return module

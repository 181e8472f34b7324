"""Loads vLLM 0.35's compiled kernels, FlashAttention-3, FlashMLA and its Triton ops, without installing it."""

import importlib
import importlib.abc
import importlib.util
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any
from unittest import mock

import torch
import triton
from triton.language.extra import libdevice

type Call = Callable[[], Any]

_LIBRARIES = (
    "_C_stable_libtorch.abi3.so",
    "_moe_C_stable_libtorch.abi3.so",
    "_vllm_fa3_C.abi3.so",
    "_flashmla_C.abi3.so",
)
# The beginnings of the names of the modules that hold kernels, or help to launch them.
_KERNELS = (
    "model_executor.layers.fused_moe.moe_align_block_size",
    "model_executor.layers.mamba.ops",
    "model_executor.warmup.jit_warmup",
    "models.kimi_k3.nvidia.ops.third_party.kda",
    "third_party.flash_linear_attention",
    "triton_utils.allocation",
    "utils.math_utils",
)


def load(folder: Path) -> None:
    """Register the kernels found in an unpacked vLLM wheel, and let `module` read its Python."""
    for name in _LIBRARIES:
        torch.ops.load_library(str(_find(folder, name)))
    load_python(folder)


def load_python(folder: Path) -> None:
    """The part of `load` that needs no GPU."""
    _WHEEL.root = _find(folder, "model_executor").parent
    if _WHEEL not in sys.meta_path:
        sys.meta_path.insert(0, _WHEEL)


def module(name: str) -> Any:
    """The wheel's module `vllm.<name>`, with the kernels that it imports. The rest of vLLM is stood in for."""
    if _WHEEL.root is None:
        raise RuntimeError("load an unpacked vLLM wheel first")
    _WHEEL.wanted.add(name)
    if isinstance(sys.modules.get(f"vllm.{name}"), _StandIn):
        del sys.modules[f"vllm.{name}"]
    # Only the modules' plain references use einops.
    einops = sys.modules.setdefault("einops", _StandIn("einops"))
    try:
        return importlib.import_module(f"vllm.{name}")
    finally:
        if isinstance(einops, _StandIn):
            del sys.modules["einops"]


def _find(folder: Path, name: str) -> Path:
    if found := min(folder.rglob(name), key=lambda path: len(path.parts), default=None):
        return found
    raise FileNotFoundError(f"{folder} must hold vLLM 0.35's {name}")


class _StandIn(ModuleType):
    """A package that has every name."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return _STAND_INS[name] if name in _STAND_INS else mock.MagicMock(name=name)


class _Wheel(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Answers every import from vLLM, with the wheel's file or with a stand-in."""

    def __init__(self) -> None:
        self.root: Path | None = None
        self.wanted: set[str] = set()

    def find_spec(self, fullname: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        package, _, name = fullname.partition(".")
        if package != "vllm" or self.root is None:
            return None
        if name not in self.wanted and not name.startswith(_KERNELS):
            return ModuleSpec(fullname, self, is_package=True)
        place = self.root.joinpath(*name.split("."))
        file = place / "__init__.py" if place.is_dir() else place.with_suffix(".py")
        return importlib.util.spec_from_file_location(fullname, file)

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return _StandIn(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        pass


class _Hopper:
    """vLLM's `current_platform`. It is none of the things that it does not say it is."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("is_"):
            return lambda *_, **__: name in ("is_cuda", "is_cuda_alike", "is_arch_support_pdl")
        return mock.MagicMock(name=name)

    def get_device_name(self, device_id: int = 0) -> str:
        return torch.cuda.get_device_name(device_id) if torch.cuda.is_available() else "NVIDIA H200"

    def has_device_capability(self, capability: int, device_id: int = 0) -> bool:
        return capability <= 90

    def is_device_capability(self, capability: int, device_id: int = 0) -> bool:
        return capability == 90

    is_device_capability_family = is_device_capability


_WHEEL, _PLATFORM = _Wheel(), _Hopper()
# What the kernels' modules need of the rest, whichever module they take it from.
_STAND_INS: dict[str, Any] = {
    "VLLM_BATCH_INVARIANT": False,
    "VLLM_TUNED_CONFIG_FOLDER": None,
    "_custom_ops": torch.ops._moe_C,
    "current_platform": _PLATFORM,
    "tl": triton.language,
    "tldevice": libdevice,
    "triton": triton,
    "HAS_TRITON": True,
    "CustomOp": type("CustomOp", (torch.nn.Module,), {"register": lambda *_, **__: lambda layer: layer}),
    "NULL_BLOCK_ID": 0,
    "PAD_SLOT_ID": -1,
    "async_tensor_h2d": lambda data, device, dtype: torch.as_tensor(data, device=device, dtype=dtype),
    "get_config": lambda: None,
    "get_device_name_as_file_name": lambda: _PLATFORM.get_device_name().replace(" ", "_"),
    "num_compute_units": lambda device=0: torch.cuda.get_device_properties(device).multi_processor_count,
    "resolve_moe_use_td": lambda: False,
    "use_tensor_descriptor": lambda *_: False,
}

"""Checks an installed Gemel that has one framework only: `python installed.py jax|torch`."""

import importlib
import importlib.resources
import importlib.util
import sys

import numpy as np

from gemel.interop import reference

[backend] = sys.argv[1:]
package, arrays, absent = {
    "jax": ("pallas_kernels", "jax.numpy", "torch"),
    "torch": ("torch_kernels", "torch", "jax"),
}[backend]

assert importlib.util.find_spec(absent) is None, f"gemel[{backend}] brought in {absent}"
for name in ("interop", "models", package):
    folder = importlib.resources.files(f"gemel.{name}")
    assert str(folder).startswith(sys.prefix), f"gemel.{name} came from {folder}"
    assert (folder / "py.typed").is_file(), f"gemel.{name} has no py.typed"

assert list(importlib.resources.files("gemel.interop").glob("tuned/*.json")), "no tuning table was installed"
assert importlib.resources.files("gemel.interop").parent.joinpath("pallas_kernels/targets/chaining/handler.c").is_file()

x = np.linspace(-1, 1, 256, dtype=np.float32).reshape(2, 128)
normed = importlib.import_module(f"gemel.{package}").rms_norm(importlib.import_module(arrays).asarray(x))
np.testing.assert_allclose(np.asarray(normed), reference.rms_norm(x), rtol=1e-5)

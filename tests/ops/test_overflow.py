"""float16 arguments and results that are in range, where what lies between them is not."""

import numpy as np
import pytest

from cases import CASES
from cases.case import edited
from cases.data import F16
from cases.mamba import scan
from cases.rows import unpermute

from .harness import BACKENDS, expect_reference, over, run

CASES_OF_AN_OP = 2
# The powers of two by which arguments are scaled. A `scale` follows from the others.
POWERS = {
    # Squares.
    "rms_norm": {"x": 9},
    "add_rms_norm": {"x": 9, "residual": 9},
    "dual_rms_norm": {"x": 9},
    "gated_rms_norm": {"x": 9},
    "qk_norm_rope": {"qkv": 8},
    "rope_and_cache": {"qkv": 8},
    "indexed_rope_and_cache": {"qkv": 8},
    "write_index_keys": {"k": 9},
    "attend_residuals": {"residual": 8, "saved": 8},
    "norm_and_quantize": {"x": 9, "residual": 9},
    # Scores before their scale.
    "paged_attention": {"q": 8, "k_cache": 8, "scale": -16},
    "ragged_attention": {"q": 8, "k": 8, "scale": -16},
    "latent_attention": {"q": 13, "q_rope": 13, "scale": -13},
    "sparse_latent_attention": {"q": 13, "scale": -13},
    "latent_prefill": {"q": 13, "scale": -13},
    "index_logits": {"q": 8, "k": 8, "scale": -16},
    "paged_index_logits": {"q": 8, "cache": 8, "scale": -16},
    # A wider state. The chunked forms round it to float16 for their products, as their contracts say.
    "selective_step": {"x": 9, "b": 9, "state": 18, "c": -10},
    "delta_step": {"v": 9, "state": 18, "scale": -10},
}


def scaled(powers):
    def edit(arguments):
        for name, power in powers.items():
            if name == "scale":
                arguments[name] = (arguments.get(name) or arguments["q"].shape[-1] ** -0.5) * 2.0**power
            elif (array := arguments.get(name)) is not None:
                finite = np.isfinite(array)
                # Some arguments are loud already. Two of them must still have a sum.
                room = 15 - np.frexp(abs(array[finite]).max())[1] if array.dtype == "f2" else power
                np.multiply(array, 2.0 ** min(power, room), out=array, where=finite, dtype=np.float32)

    return edit


def cancelling(arguments):
    """Each term passes float16's range, and the second half of them takes away the first."""
    x, half = arguments["x"], arguments["x"].shape[1] // 2
    x[:, :half], x[:, half : 2 * half], x[:, 2 * half :], arguments["weight"][:] = 256, -256, 0, 256


def cancelling_taps(arguments):
    """Likewise among the taps."""
    arguments["x"][:], arguments["state"][:], arguments["weight"][:] = 512, 512, 0
    arguments["weight"][0], arguments["weight"][1] = 256, -256


def cancelling_routes(arguments):
    """Likewise among the routes of a token."""
    y, weights = arguments["y"], arguments["weights"]
    arguments["positions"][:] = np.flatnonzero(np.isfinite(y).all(1))[0]
    y[np.isfinite(y)], weights[:] = 512, 0
    weights[:, :2] = 256, -256


def takes_the_powers(case, names):
    """Whether they are all float16, but for a state, which must be wider."""
    arrays = {name: array for name, array in case.build(0).items() if name in names and hasattr(array, "dtype")}
    return arrays and all(array.size and (array.dtype == "f2") != (n == "state") for n, array in arrays.items())


def of_op(op, names, edit):
    own = (case for case in CASES if case.op == op and not case.gpu and "-float16" in case.name)
    chosen = [case for case in own if takes_the_powers(case, names)][:CASES_OF_AN_OP]
    assert chosen, op
    return [edited("loud", case, edit) for case in chosen]


LOUD = [case for op, powers in POWERS.items() for case in of_op(op, powers, scaled(powers))]
LOUD += [case for op in ("skinny_matmul", "grouped_matmul") for case in of_op(op, ("x", "weight"), cancelling)]
# The table's float16 scan has `b` and `c` packed into `x`, where they would be scaled with it.
LOUD += [edited("loud", scan([3, 6], (2, 5), 8, 1, F16), scaled(POWERS["selective_step"]))]
LOUD += of_op("causal_conv", ("x",), cancelling_taps)
LOUD += [edited("loud", unpermute(3, 4, 16, F16), cancelling_routes)]


@pytest.mark.parametrize("backend", BACKENDS)
@over(LOUD)
def test_only_results_need_to_be_in_range(case, backend):
    results = run(backend, case.op, case.build(0))
    assert not any(np.isinf(each).any() for each in results if each is not None and each.dtype == "f2")
    expect_reference(case, case.build(0), results)

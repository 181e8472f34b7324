"""An `LLM` that runs out of memory, runs for long, or runs beside another thread's."""

import gc
import os
import resource
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from test_scheduling import TINY
from test_start_up import ONE_BUCKET
from tiny_models import Oracle, greedy, random_prompts, save_model

from gemel.models import LLM
from gemel.models.runners import jax_runner, torch_runner

RUNNERS = {"jax": jax_runner, "torch": torch_runner}
# Triton's interpreter takes a third of a second a step.
QUICK = ["jax", pytest.param("torch", marks=pytest.mark.gpu)]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("llama"), num_hidden_layers=1, **TINY)


def exhaust(backend):
    """Ask the framework for more than any device has, so that the error is its own."""
    if backend == "jax":
        with jax.ensure_compile_time_eval():
            jnp.zeros(2**48, jnp.uint8).block_until_ready()
    torch.empty(2**48, dtype=torch.uint8, device="cuda" if torch.cuda.is_available() else "cpu")


@pytest.mark.parametrize("backend", RUNNERS)
@pytest.mark.parametrize(
    ("function", "advice"),
    [("run", "running a step; lower max_num_batched_tokens"), ("allocate_caches", r"call restore_cache\(\) again")],
)
def test_running_out_of_memory_says_what_to_do_and_the_llm_goes_on(folder, backend, function, advice, monkeypatch):
    # A size of page that no other test has, so that JAX traces the step again.
    block_size = 48 if function == "run" else 16
    llm, prompts = LLM(folder, backend=backend, block_size=block_size, **ONE_BUCKET), random_prompts(2)
    llm.release_cache()
    with monkeypatch.context() as patch, pytest.raises(MemoryError, match=advice):
        patch.setattr(RUNNERS[backend], function, lambda *_: exhaust(backend))
        llm.restore_cache()
        llm.generate(prompts, greedy(2))
    llm.restore_cache()
    Oracle(folder).assert_greedy(prompts, llm.generate(prompts, greedy(2)))


@pytest.mark.parametrize("backend", RUNNERS)
def test_running_out_of_memory_while_loading_names_the_cache(folder, backend, monkeypatch):
    monkeypatch.setattr(RUNNERS[backend], "allocate_caches", lambda *_: exhaust(backend))
    with pytest.raises(MemoryError, match=r"loading the model; lower .*kv_cache_memory_bytes"):
        LLM(folder, backend=backend, **ONE_BUCKET)


def test_a_step_that_fails_on_the_device_spoils_no_later_one(folder, monkeypatch):
    """XLA reports such an error late, and passes it on to whatever is made of the step's results."""
    run = jax_runner.run

    def greedy_for_memory(ops, program, block_size, params, held, packed, floats):
        if program.tokens > 1:
            scratch = jax.lax.optimization_barrier(jnp.full((2**20, 2**20), packed[0]))
            packed = packed.at[0].set(scratch[packed[1], packed[2]])
        return run(ops, program, block_size, params, held, packed, floats)

    monkeypatch.setattr(jax_runner, "run", greedy_for_memory)
    llm = LLM(folder, backend="jax", block_size=80, **ONE_BUCKET | {"max_num_batched_tokens": 8})
    before = llm.generate(random_prompts(1), greedy(3))
    with pytest.raises(MemoryError, match="running a step"):
        llm.generate(random_prompts(5), greedy(3))
    assert llm.generate(random_prompts(1), greedy(3)) == before


FULL_CARD = """
import contextlib, gc, json, pathlib, sys
import pytest
from gemel.models import LLM, SamplingParams

backend, folder = sys.argv[1:]
sizes = {"vocab_size": 512, "hidden_size": 256, "intermediate_size": 16384, "max_position_embeddings": 4096}
config = sizes | {"model_type": "llama", "num_hidden_layers": 1, "num_attention_heads": 2}
pathlib.Path(folder, "config.json").write_text(json.dumps(config))
if backend == "torch":
    import torch
    torch.cuda.set_per_process_memory_fraction(0.02)
    block = lambda: torch.empty(2**24, dtype=torch.uint8, device="cuda")
else:
    import jax
    block = lambda: jax.numpy.zeros(2**24, "uint8").block_until_ready()

llm = LLM(folder, backend=backend, dtype="bfloat16", load_format="dummy", max_num_seqs=1, num_gpu_blocks_override=256)
answer = lambda length: llm.generate([7, 9] * length, SamplingParams(temperature=0, max_tokens=1))
short, taken = answer(2), []
with contextlib.suppress(RuntimeError, ValueError):
    while True:
        taken.append(block())
del taken[-2:]
with pytest.raises(MemoryError, match="lower max_num_batched_tokens"):
    answer(1000)
assert answer(2) == short
taken.clear()
assert len(answer(1000)[0].token_ids) == 1
"""


@pytest.mark.gpu
@pytest.mark.parametrize("backend", RUNNERS)
def test_a_full_card_refuses_a_long_prompt_until_there_is_room(backend, tmp_path):
    """The process has a small share of the card, so that the other tests keep theirs."""
    share = {"XLA_PYTHON_CLIENT_PREALLOCATE": "true", "XLA_PYTHON_CLIENT_MEM_FRACTION": "0.02"}
    subprocess.run([sys.executable, "-c", FULL_CARD, backend, str(tmp_path)], env=os.environ | share, check=True)


@pytest.mark.parametrize("backend", QUICK)
def test_memory_is_flat_over_ten_thousand_steps(folder, backend):
    def memory_after(steps):
        for _ in range(steps // 25):
            queue.add(draw(256, size=1).tolist(), greedy(25))
            [(_, done)] = queue
            assert len(done.token_ids) == 25
        gc.collect()
        resident = int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()
        on_device = sum(a.nbytes for a in jax.live_arrays()) if backend == "jax" else torch.cuda.memory_reserved()
        return np.array([sys.getallocatedblocks(), resident, on_device])

    draw = np.random.default_rng(0).integers
    with LLM(folder, backend=backend, num_gpu_blocks_override=8, **ONE_BUCKET).queue() as queue:
        before = memory_after(1000)
        objects, resident, on_device = memory_after(10_000) - before
    # Fewer objects than there were requests, and under 200 bytes a step.
    assert objects < 400
    assert resident < 2 * 10**6
    assert on_device <= 0


@pytest.mark.parametrize("backend", RUNNERS)
def test_threads_may_each_load_and_run_a_model(folder, backend):
    def answer(prompts):
        llm = LLM(folder, backend=backend, **ONE_BUCKET)
        llm.generate(prompts, greedy(1))
        llm.release_cache()
        llm.restore_cache()
        return llm.generate(prompts, greedy(2))

    prompts = [random_prompts(1, seed=seed) for seed in range(3)]
    with ThreadPoolExecutor(len(prompts)) as pool:
        answers = list(pool.map(answer, prompts))
    for each in zip(prompts, answers, strict=True):
        Oracle(folder).assert_greedy(*each)

"""A process that has used a model ends cleanly, however late XLA's threads are."""

import subprocess
import sys
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from tiny_models import save_model

from gemel.models.runners.jax_copies import HostCopies

# After this, other threads run only while the main one waits, and its last wait comes when Python is shutting down.
STARVE_THREADS = """
import contextlib, os, sys, time

class Lingering:
    def __del__(self, sleep=time.sleep):
        sleep(1)

sys.lingering = Lingering()
sys.setswitchinterval(60)
core = [min(os.sched_getaffinity(0))]
for thread in map(int, os.listdir("/proc/self/task")):
    with contextlib.suppress(ProcessLookupError):
        os.sched_setaffinity(thread, core)
        if thread != os.getpid():
            os.setpriority(os.PRIO_PROCESS, thread, 19)
"""

# Each step takes long enough that the last is still running at the end.
GENERATE = f"""
import sys
import jax, jax.numpy as jnp
from gemel.models import LLM, SamplingParams

llm = LLM(sys.argv[1], backend="jax", dtype="float32", max_num_seqs=1, max_num_batched_tokens=1)
runner, run = llm.engine.runner, llm.engine.runner._run

@jax.jit
def delay(results):
    spun = jax.lax.fori_loop(0, 30, lambda _, x: jnp.sin(x @ x), jnp.full((400, 400), results.sum(), float))
    return jnp.where(jnp.isnan(spun).any(), 0, results)

runner._run = lambda *arguments: delay(run(*arguments))
sampling = SamplingParams(max_tokens=2, stop_token_ids=list(range(int(sys.argv[2]))))
llm.generate([1], sampling)
{STARVE_THREADS}
print(llm.generate([1], sampling)[0].finish_reason)
"""


@pytest.mark.parametrize(("stop_tokens", "reason"), [(0, "length"), (258, "stop")])
def test_a_process_ends_cleanly_whether_or_not_its_last_step_is_read(tmp_path, stop_tokens, reason):
    folder = save_model(tmp_path, num_hidden_layers=1, vocab_size=258, eos_token_id=None)
    run = subprocess.run([sys.executable, "-c", GENERATE, folder, str(stop_tokens)], capture_output=True, text=True)
    assert (run.returncode, run.stdout) == (0, f"{reason}\n"), run.stderr


class Results:
    """Stands in for a step's array, to record when its copy is waited for."""

    def __init__(self, error=None):
        self.has_run, self.waits, self.error = False, 0, error

    def copy_to_host_async(self):
        pass

    def is_ready(self):
        return self.has_run

    def __array__(self):
        self.waits += 1
        if self.error:
            raise self.error
        return np.arange(3)


def test_unread_copies_are_ended_once_their_steps_have_run_and_the_rest_at_the_end():
    copies, steps = HostCopies(), [Results() for _ in range(4)]
    copies.start(steps[0])
    copies.start(steps[1])()
    copies.start(steps[2])
    assert [step.waits for step in steps] == [0, 1, 0, 0]
    steps[0].has_run = steps[1].has_run = True
    copies.start(steps[3])
    assert [step.waits for step in steps] == [1, 1, 0, 0]
    del copies
    assert [step.waits for step in steps] == [1, 1, 1, 1]


def test_a_failed_step_raises_to_its_reader_alone():
    copies, failed = HostCopies(), Results(jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED"))
    read = copies.start(failed)
    failed.has_run = True
    assert copies.start(jnp.arange(2))().tolist() == [0, 1]
    with pytest.raises(jax.errors.JaxRuntimeError, match="RESOURCE_EXHAUSTED"):
        read()


def test_an_unread_array_is_freed_by_a_later_step_even_if_it_was_deleted():
    copies, results = HostCopies(), jnp.arange(3).block_until_ready()
    copies.start(results)
    results.delete()
    unread = weakref.ref(results)
    del results
    assert unread() is not None
    copies.start(jnp.arange(2))
    assert unread() is None

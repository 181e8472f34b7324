"""One process of a parallel run. It writes what each case gave to a folder, and may then outlive another rank.

It imports one framework, and takes its rank from the variables that `torchrun` sets.
"""

import dataclasses
import json
import os
import sys
import time
from pathlib import Path

from safetensors.numpy import load_file

from gemel.models import LLM, SamplingParams

PROMPTS = [[5, 260, 131, 17, 200], [64]]
GREEDY = SamplingParams(temperature=0, max_tokens=3, ignore_eos=True)
SMALL = {"dtype": "float32", "max_model_len": 16, "max_num_seqs": 2, "max_num_batched_tokens": 8}


def load(backend, **options):
    llm = LLM(backend=backend, **SMALL, **options)
    # Each shape takes long to compile.
    llm.engine.launcher.limits = dataclasses.replace(llm.engine.limits, shapes=((8, 2),))
    return llm


def results(llm, update):
    """With its own weights, and then with those of the folder `update`, if there is one."""
    found = {"greedy": llm.generate(PROMPTS, GREEDY)}
    if update:
        addresses = llm.engine.runner.cache_addresses()
        found["unseeded"] = llm.generate(PROMPTS, SamplingParams(temperature=5, max_tokens=3, logprobs=1))
        assert llm.engine.runner.cache_addresses() == addresses
        llm.release_cache()
        llm.update_weights(load_file(Path(update, "model.safetensors")))
        llm.restore_cache()
        found["updated"] = llm.generate(PROMPTS, GREEDY)
    return {name: [(done.token_ids, done.logprobs) for done in each] for name, each in found.items()}


def die_after_the_others_finish(folder, processes):
    """A process has its results once its first device does. Its second may still owe the others their last exchange."""
    deadline = time.monotonic() + 120
    while not all(Path(folder, str(rank)).exists() for rank in range(processes)):
        assert time.monotonic() < deadline, "another rank gave no results"
        time.sleep(0.01)
    os._exit(9)


def main(backend, folder, cases):
    rank, processes = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    if backend == "jax" and processes > 1:
        import jax

        address = f"127.0.0.1:{os.environ['MASTER_PORT']}"
        # A death raises an error in the others at once, but at exit they wait for the dead.
        jax.distributed.initialize(
            address, processes, rank, coordinator_bind_address=address, shutdown_timeout_seconds=5
        )
    if "OWN_GROUP" in os.environ:
        import torch.distributed

        torch.distributed.init_process_group(os.environ["OWN_GROUP"])
    found = []
    for options in cases:
        update, dying = options.pop("update", None), options.pop("dying", None)
        llm = load(backend, **options)
        found.append(results(llm, update))
        draft = Path(folder, f"draft{rank}")
        draft.write_text(json.dumps(found))
        draft.replace(Path(folder, str(rank)))
        if rank == dying:
            die_after_the_others_finish(folder, processes)
        while dying is not None:
            llm.generate(PROMPTS, GREEDY)


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], json.loads(sys.argv[3]))

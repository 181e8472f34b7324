"""The runner: `python -m benchmarks --peer FOLDER`."""

import itertools
import re
from importlib.metadata import version
from pathlib import Path
from typing import Annotated, Any

import torch
import typer

from gemel.interop.preallocation import share_gpu_memory

from . import decode_step, peer, report, warm_up
from .families import ROWS
from .race import CONTENDERS
from .workers import race_rows


def main(
    vllm: Annotated[Path | None, typer.Option("--peer", help="An unpacked vLLM 0.35 wheel to race against.")] = None,
    only: Annotated[str, typer.Option(help="A regular expression over 'family: row name'.")] = "",
    baselines: Annotated[bool, typer.Option(help="Also time XLA and torch.compile.")] = True,
    jobs: Annotated[int, typer.Option(min=1, help="Processes that compile rows at once.")] = 8,
) -> None:
    """Check and time Gemel's ops on this GPU, and write benchmarks/results/<card>.json."""
    try:
        chosen = re.compile(only).search
    except re.error as error:
        raise typer.BadParameter(str(error), param_hint="--only") from None
    rows = [row for row in ROWS if chosen(f"{row.family}: {row.name}")]
    others = [f"mla: {warm_up.NAME}", *(f"model: {name}" for name in decode_step.GROUPS)]
    if not rows and not any(map(chosen, others)):
        raise typer.BadParameter(f"no row matches {only!r}", param_hint="--only")
    if not torch.cuda.is_available():
        raise SystemExit("The benchmarks need an NVIDIA GPU, and torch sees none.")
    if vllm is not None:
        try:
            peer.load(vllm)
        except OSError as error:
            raise typer.BadParameter(str(error), param_hint="--peer") from None
    share_gpu_memory()

    results = report.Results.of_card(torch.cuda.get_device_name())
    results.software = {name: version(name) for name in ("jax", "torch", "triton")}

    def record(row: dict[str, Any]) -> None:
        print(row["name"], *(f"{name} {us:g} µs" for name, us in row["us"].items()), sep="  ", flush=True)
        results.add(row)

    # The steps go first, while this process holds none of the card's memory.
    for step in itertools.chain(decode_step.race_steps(chosen, vllm), warm_up.race_warm_ups(chosen)):
        record(step)
    absent = (["vllm"] if vllm is None else []) + ([] if baselines else ["xla", "torch.compile"])
    failed = []
    for row, measured in race_rows(rows, tuple(name for name in CONTENDERS if name not in absent), vllm, jobs):
        if measured is None:
            failed.append(row.name)
        else:
            record(measured)
    print(f"\n{report.summary(results)}\nWritten to {results.path}. `python -m benchmarks.report` updates the docs.")
    if failed:
        raise SystemExit(f"These rows failed, and were not recorded: {'; '.join(failed)}")


if __name__ == "__main__":
    typer.run(main)

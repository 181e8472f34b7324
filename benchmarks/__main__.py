"""The commands: `python -m benchmarks --peer FOLDER`, and `python -m benchmarks tune`."""

import itertools
import re
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path
from typing import Annotated, Any

import torch
import typer

from gemel.interop import tuning
from gemel.interop.preallocation import share_gpu_memory

from . import decode_step, peer, report, run, tune, warmup
from .families import ROWS, held_out
from .workers import Workers

app = typer.Typer(add_completion=False)
Only = Annotated[str, typer.Option(help="A regular expression over 'family: row name'.")]
Jobs = Annotated[int, typer.Option(min=1, help="Processes that compile rows at once.")]


@app.callback(invoke_without_command=True)
def main(
    context: typer.Context,
    vllm: Annotated[Path | None, typer.Option("--peer", help="An unpacked vLLM 0.35 wheel to race against.")] = None,
    only: Only = "",
    baselines: Annotated[bool, typer.Option(help="Time XLA and torch.compile even where vLLM has a kernel.")] = True,
    jobs: Jobs = 8,
) -> None:
    """Check and time Gemel's ops on this GPU, and write benchmarks/results/<card>.json."""
    if context.invoked_subcommand:
        if only or vllm:
            raise typer.BadParameter("tune takes its options after its name, and needs no peer")
        return
    chosen = _pattern(only)
    rows = [row for row in ROWS if chosen(f"{row.family}: {row.name}")]
    others = [f"mla: {warmup.NAME}", *(f"model: {name}" for name in decode_step.GROUPS)]
    if not rows and not any(map(chosen, others)):
        raise typer.BadParameter(f"no row matches {only!r}", param_hint="--only")
    results = report.Results.of_card(_card())
    results.software = {name: version(name) for name in ("jax", "torch", "triton")}
    if vllm is not None:
        try:
            peer.load(vllm)
        except OSError as error:
            raise typer.BadParameter(str(error), param_hint="--peer") from None

    def record(row: dict[str, Any]) -> None:
        print(row["name"], *(f"{name} {us:g} µs" for name, us in row["us"].items()), sep="  ", flush=True)
        results.add(row)

    # The steps go first, while this process holds none of the card's memory.
    for step in itertools.chain(decode_step.race_steps(chosen, vllm), warmup.race_warmups(chosen)):
        record(step)
    failed = []
    with Workers(jobs, vllm) as workers:
        heats = [run.heat_of(row, has_peer=vllm is not None, baselines=baselines) for row in rows]
        for heat, measured in workers.run(run.prepare_record, heats):
            if measured is None:
                failed.append(heat.name)
            else:
                record(measured)
    print(f"\n{report.summary(results)}\nWritten to {results.path}. `python -m benchmarks.report` updates the docs.")
    if failed:
        raise SystemExit(f"These rows failed, and were not recorded: {'; '.join(failed)}")


@app.command("tune")
def tune_card(only: Only = "", jobs: Jobs = 8) -> None:
    """Sweep launch settings on this GPU, and keep in its tuning table those that beat the heuristics."""
    chosen = _pattern(only)
    rows = [row.name for row in ROWS if row.group != held_out.GROUP and chosen(f"{row.family}: {row.name}")]
    if not rows:
        raise typer.BadParameter(f"no row that may be tuned matches {only!r}", param_hint="--only")
    if not (path := tuning.path_of(card := _card())):
        raise SystemExit(f"{tuning.FOLDER_VARIABLE} is empty, which switches tuning tables off. Name a folder there.")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        table = tuning.read(path) if path.exists() else {}
    except (OSError, ValueError) as error:
        raise SystemExit(str(error)) from None
    with Workers(jobs, patience=tune.PATIENCE) as workers:
        found = tune.sweep(rows, list(report.BACKENDS), workers)
    tuning.write(path, card, tune.updated(table, found))
    print(f"{sum(map(bool, found.values()))} of {len(found)} problems have better settings. Written to {path}.")


def _pattern(only: str) -> Callable[[str], object]:
    try:
        return re.compile(only).search
    except re.error as error:
        raise typer.BadParameter(str(error), param_hint="--only") from None


def _card() -> str:
    if not torch.cuda.is_available():
        raise SystemExit("The benchmarks need an NVIDIA GPU, and torch sees none.")
    share_gpu_memory()
    return torch.cuda.get_device_name()


if __name__ == "__main__":
    app()

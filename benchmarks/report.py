"""The results file, and the tables and chart that `python -m benchmarks.report` makes of it."""

import dataclasses
import json
import math
import statistics
from collections.abc import Iterable, Sequence
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import FixedLocator, NullLocator, StrMethodFormatter

from gemel.interop.tuning import file_stem

from . import decode_step, parallel_estimate, warmup
from .families import ROWS
from .goals import BANDWIDTH, GOALS, WORST, Goal, Record
from .race import BASELINES
from .row import is_compute_bound
from .targets import MAX_MEMORY_RATIO, MAX_WARM_UP_SECONDS, MAX_WINDOW_GROWTH, SHARES_OF_LIMIT, SPEEDUPS, TARGETS

FORMAT_VERSION = 1
FOLDER = Path(__file__).parent / "results"
DOCS = Path(__file__).parent.parent / "docs"
# Each row's group, by its name.
GROUPS = {row.name: row.group for row in ROWS} | decode_step.GROUPS | {warmup.NAME: warmup.GROUP}
BACKENDS = {"pallas": "Pallas", "triton": "Triton"}
_NEARLY_LEVEL = 0.97
_COLUMNS = {**BACKENDS, "vllm": "vLLM", "xla": "XLA", "torch.compile": "torch.compile"}


@dataclasses.dataclass
class Results:
    """One card's rows. A row is always replaced whole, so that its times come from one run.

    The times of baselines that a run left out are kept apart, and enter no ratio.
    """

    card: str
    software: dict[str, str] = dataclasses.field(default_factory=dict)
    rows: list[Record] = dataclasses.field(default_factory=list)

    @staticmethod
    def read(path: Path) -> "Results":
        stored = json.loads(path.read_text(encoding="utf-8"))
        if (found := stored.pop("version", None)) != FORMAT_VERSION:
            raise ValueError(f"{path} must have format version {FORMAT_VERSION}, got {found}")
        return Results(**stored)

    @staticmethod
    def of_card(card: str) -> "Results":
        """What has been measured on `card` so far."""
        results = Results(card)
        return Results.read(results.path) if results.path.exists() else results

    @property
    def path(self) -> Path:
        return FOLDER / f"{file_stem(self.card)}.json"

    def add(self, row: Record) -> None:
        """Replace or add a row, and save. Rows keep the table's order, and one that has left the table is dropped."""
        measured = {each["name"]: each for each in self.rows}
        old = measured.get(row["name"], {})
        times = old.get("earlier_us", {}) | old.get("us", {})
        earlier = {name: times[name] for name in BASELINES if name in times and name not in row["us"]}
        measured[row["name"]] = row | ({"earlier_us": earlier} if earlier else {})
        self.rows = [measured[name] for name in GROUPS if name in measured]
        FOLDER.mkdir(exist_ok=True)
        stored = {"version": FORMAT_VERSION, **dataclasses.asdict(self)}
        partial = self.path.with_suffix(".partial")
        partial.write_text(json.dumps(stored, indent=1, ensure_ascii=False) + "\n", encoding="utf-8")
        partial.replace(self.path)

    def ratios(self, group: str, backend: str, peer: str = "vllm") -> list[float]:
        """The peer's time over the backend's, for each row of a group that has both."""
        times = (row["us"] for row in self.rows if row["group"] == group)
        return [us[peer] / us[backend] for us in times if peer in us and backend in us]


def summary(results: Results) -> str:
    """Each group's geometric mean ratio, against its target."""

    def mean(group: str, backend: str, peer: str) -> str:
        if not (ratios := results.ratios(group, backend, peer)):
            return ""
        return _marked(statistics.geometric_mean(ratios), TARGETS.get(group, 0) if peer == "vllm" else 0)

    pairs = [("pallas", "vllm"), ("triton", "vllm"), ("pallas", "xla"), ("triton", "torch.compile")]
    return _table(
        ["Rows", "Target", *(f"{_COLUMNS[ours]} against {_COLUMNS[peer]}" for ours, peer in pairs)],
        ([group, f"{TARGETS.get(group, '')}", *(mean(group, *pair) for pair in pairs)] for group in _groups(results)),
    )


def goals(results: Results) -> list[str]:
    """A section with each goal over those of its rows that this card has, and then the rows that are too slow."""

    def cells(goal: Goal) -> list[str]:
        ratios = [goal.ratios(results.rows, backend).values() for backend in BACKENDS]
        figures = (_marked(goal.combine(each), goal.target) if each else "" for each in ratios)
        return [goal.label, f"{len(ratios[0])} of {len(goal.names)}", f"{goal.target or ''}", *figures]

    def short_of(goal: Goal, mark: float, title: str) -> list[str]:
        ratios = [goal.ratios(results.rows, backend) for backend in BACKENDS]
        rows = sorted(((name, [each[name] for each in ratios]) for name in ratios[0]), key=lambda row: min(row[1]))
        lines = [[name, *(f"{ratio:.2f}" for ratio in own)] for name, own in rows if round(min(own), 2) < mark]
        return [_table([title, *BACKENDS.values()], lines)] if lines else []

    return [
        "## Goals",
        _table(["Rows", "Measured", "Goal", *BACKENDS.values()], map(cells, GOALS)),
        *short_of(WORST, _NEARLY_LEVEL, f"Below {_NEARLY_LEVEL} of vLLM"),
        *short_of(BANDWIDTH, BANDWIDTH.target, f"Below {BANDWIDTH.target} of the bandwidth"),
    ]


def details(results: Results) -> str:
    """Every row's times, and the rate of Gemel's faster backend."""

    def cells(row: Record) -> list[str]:
        best = min(us for name, us in row["us"].items() if name in BACKENDS)
        compute_bound = is_compute_bound(row["flops"], row["bytes"])
        rate = f"{row['flops'] / best / 1e6:.0f} TFLOPS" if compute_bound else f"{row['bytes'] / best / 1e6:.2f} TB/s"
        times = {name: f"({_microseconds(us)})" for name, us in row.get("earlier_us", {}).items()}
        times |= {name: _microseconds(us) for name, us in row["us"].items()}
        return [row["name"], *(times.get(name, "") for name in _COLUMNS), rate]

    return _table(
        ["Row", *_COLUMNS.values(), "Gemel's best"], map(cells, (row for row in results.rows if row["bytes"]))
    )


def against_limits(results: Results) -> list[str]:
    """A section with some groups as a share of what the card can do, and against the fastest other contender."""

    def figures(row: Record) -> list[float]:
        best = min((us for name, us in row["us"].items() if name not in BACKENDS), default=math.nan)
        return [mark / row["us"][backend] for mark in (row["limit_us"], best) for backend in BACKENDS]

    lines = []
    for group, share in SHARES_OF_LIMIT.items():
        if rows := {row["name"]: figures(row) for row in results.rows if row["group"] == group}:
            lines += [[name, *(f"{figure:.2f}" for figure in each)] for name, each in rows.items()]
            means = map(statistics.geometric_mean, zip(*rows.values(), strict=True))
            targets = [target for target in (share, TARGETS.get(group, 0)) for _ in BACKENDS]
            stated = f"targets of {share} and {TARGETS[group]}" if group in TARGETS else f"a target of {share}"
            lines.append([f"**Mean**, against {stated}" if share else "**Mean**", *map(_marked, means, targets)])
    header = (f"{name}{what}" for what in ("'s share", " against the best other") for name in BACKENDS.values())
    method = "A share is of the bandwidth measured in the same run for decode, and of cuBLAS's dense rate for prefill."
    return ["## Against the card's limits", method, _table(["Row", *header], lines)] if lines else []


def speedups(results: Results) -> list[str]:
    """A sentence for each quantized decode step."""

    def sentence(row: Record) -> str:
        target = SPEEDUPS[row["group"]]
        figures = " and ".join(
            f"{_marked(row['speedup'][name], target)} on {label}" for name, label in BACKENDS.items()
        )
        return f"The {row['group']}'s speed over bfloat16's is {figures}; the target is {target}."

    return [sentence(row) for row in results.rows if "speedup" in row]


def window_growth(results: Results) -> list[str]:
    """A sentence on what a longer context costs a window, once both have been timed."""
    times = [row["us"] for row in results.rows if row["group"] == "windowed decode"]
    if len(times) < 2:
        return []
    growths = {label: times[-1][name] / times[0][name] for name, label in BACKENDS.items()}
    figures = " and ".join(
        f"{growth:.2f}{' (missed)' * (growth > MAX_WINDOW_GROWTH)} on {label}" for label, growth in growths.items()
    )
    return [f"A window's time at the longest context over the shortest is {figures}; the limit is {MAX_WINDOW_GROWTH}."]


def warm_ups(results: Results) -> list[str]:
    """A sentence on the cold warm-up, if it has been timed."""

    def figure(seconds: float, label: str) -> str:
        return f"{seconds:.1f} s{' (missed)' * (seconds > MAX_WARM_UP_SECONDS)} on {label}"

    times = [row["us"] for row in results.rows if row["group"] == warmup.GROUP]
    figures = [" and ".join(figure(us[name] / 1e6, label) for name, label in BACKENDS.items()) for us in times]
    return [f"A cold warm-up of latent attention takes {each}; the limit is {MAX_WARM_UP_SECONDS}." for each in figures]


def unmeasured(results: Results) -> list[str]:
    """A section that names what this card lacks, if anything: whole groups, and rows of the others."""
    names, groups = ({row[key] for row in results.rows} for key in ("name", "group"))
    missing = dict.fromkeys(name if group in groups else group for name, group in GROUPS.items() if name not in names)
    return ["## Not measured on this card", "; ".join(missing) + "."] if missing else []


def outdated(results: Results) -> list[str]:
    """A warning that names the rows whose code has changed since they were timed, if any."""
    names = "; ".join(row["name"] for row in results.rows if row.get("outdated"))
    return [f"**These were timed before their code last changed:** {names}."] if names else []


def memory(results: Results) -> list[str]:
    """A sentence on peak memory during the decode steps, if any has run."""
    ratios = [row["memory_ratio"] for row in results.rows if "memory_ratio" in row]
    if not ratios:
        return []
    figures = " and ".join(f"{max(each[name] for each in ratios):.3f} on {label}" for name, label in BACKENDS.items())
    return [f"Peak device memory over weights plus cache is at most {figures}; the target is {MAX_MEMORY_RATIO}."]


def page(results: Results) -> str:
    """The generated page."""
    software = ", ".join(f"{name} {version}" for name, version in results.software.items())
    sections = [
        f"# Benchmarks on the {results.card}",
        f"Generated by `python -m benchmarks.report` from `benchmarks/results/{results.path.name}`, with {software}. "
        "[Performance](performance.md) gives the method. A ratio is the peer's time over Gemel's: above 1 is faster.",
        *outdated(results),
        f"![Ratios to vLLM]({results.path.stem}.png)",
        *goals(results),
        "## Geometric means",
        summary(results),
        *speedups(results),
        *window_growth(results),
        *warm_ups(results),
        *memory(results),
        *against_limits(results),
        "## Every row, in microseconds",
        *["A baseline's time in brackets is from another run."] * any("earlier_us" in row for row in results.rows),
        details(results),
        *unmeasured(results),
    ]
    return "\n\n".join(sections) + "\n"


def chart(results: Results) -> Figure:
    """A bar for each family's mean ratio to vLLM, and a dot for each of its rows."""
    families: dict[str, list[dict[str, float]]] = {}
    for row in results.rows:
        if "vllm" in row["us"] and not row.get("outdated"):
            families.setdefault(row["family"].replace("_", " "), []).append(row["us"])
    figure = Figure(figsize=(8, 1.2 + 0.28 * len(families)), dpi=120, layout="constrained")
    axes = figure.subplots()
    for shift, color, (backend, label) in zip((-0.19, 0.19), ("#3b6fb6", "#e08a2e"), BACKENDS.items(), strict=True):
        for place, times in enumerate(families.values()):
            ratios = [us["vllm"] / us[backend] for us in times]
            length = statistics.geometric_mean(ratios) - 1
            axes.barh(place + shift, length, 0.36, left=1, color=color, label=None if place else label)
            axes.plot(ratios, [place + shift] * len(ratios), ".", color="black", markersize=3)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_xscale("log")
    axes.use_sticky_edges = False
    axes.xaxis.set(major_locator=FixedLocator([0.5, 0.7, 1, 1.5, 2, 3, 5, 10, 20, 50]), minor_locator=NullLocator())
    axes.xaxis.set_major_formatter(StrMethodFormatter("{x:g}"))
    axes.set_yticks(range(len(families)), families)
    axes.set_ylim(len(families) - 0.4, -0.6)
    axes.set_xlabel("vLLM's time over Gemel's (bars: geometric mean; dots: rows)")
    axes.set_title(f"Against vLLM 0.35's CUDA kernels on an {results.card}")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="lower right")
    return figure


def _groups(results: Results) -> list[str]:
    """Those with a target first."""
    measured = [row["group"] for row in results.rows if "speedup" not in row and row["group"] != warmup.GROUP]
    return [group for group in dict.fromkeys([*TARGETS, *measured]) if group in measured]


def _marked(ratio: float, target: float) -> str:
    return f"{ratio:.2f}" + (" (missed)" if ratio < target else "")


def _microseconds(us: float) -> str:
    return f"{us:.2f}" if us < 10 else f"{us:.1f}" if us < 1000 else f"{us:.0f}"


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [header, ["---", *["---:"] * (len(header) - 1)], *rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


if __name__ == "__main__":
    for path in FOLDER.glob("*.json"):
        measured = Results.read(path)
        (DOCS / f"{path.stem}.md").write_text(page(measured), encoding="utf-8")
        chart(measured).savefig(DOCS / f"{path.stem}.png")
    parallel = DOCS / "parallel.md"
    parallel.write_text(parallel_estimate.refreshed(parallel.read_text(encoding="utf-8")), encoding="utf-8")

"""Sweeps the launch settings that kernels offer, on the benchmarks' rows. `docs/performance.md` has the method."""

import contextlib
import statistics
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import jax

from gemel.interop import replay, tuning

from .families import BY_NAME
from .race import prepare, race
from .workers import Workers

# A smaller gain than this is within the noise between two runs.
LEAST_GAIN = 1.03
# The seconds after which a trial is taken to hang.
PATIENCE = 45

type Problem = tuple[str, str]  # A kernel, and the key of its problem.
type Changes = tuple[tuple[str, int], ...]


class Trial(NamedTuple):
    """A row on one backend, with some settings of one of its problems changed from the heuristic's."""

    row: str
    backend: str
    problem: Problem | None = None
    changes: Changes = ()


class Outcome(NamedTuple):
    """The time of a trial whose result was right, and what its kernels offered."""

    us: float
    offers: dict[Problem, tuning.Offer]


def sweep(rows: Sequence[str], backends: Sequence[str], workers: Workers) -> dict[Problem, tuning.Settings]:
    """For each problem that the rows pose, the settings that beat the heuristic's. They are empty if none do."""

    def run(trials: Iterable[Trial]) -> dict[Trial, Outcome]:
        return {trial: outcome for trial, outcome in workers.run(prepare_trial, list(trials)) if outcome}

    plain = run(Trial(row, backend) for row in rows for backend in backends)
    offers = {problem: offer for outcome in plain.values() for problem, offer in outcome.offers.items()}
    # Rows may share a problem. A change is then judged on all of them.
    posed_by = {problem: [trial for trial in plain if problem in plain[trial].offers] for problem in offers}

    def gains(candidates: list[tuple[Problem, Changes]]) -> dict[tuple[Problem, Changes], float]:
        tried = {each: [Trial(*trial[:2], *each) for trial in posed_by[each[0]]] for each in candidates}
        outcomes = run(trial for trials in tried.values() for trial in trials)
        return {
            each: statistics.geometric_mean(plain[Trial(*trial[:2])].us / outcomes[trial].us for trial in trials)
            for each, trials in tried.items()
            if all(trial in outcomes for trial in trials)
        }

    singles = gains([(problem, (change,)) for problem, offer in offers.items() for change in _changes(offer)])
    # The best of many noisy times is too good, so each finalist is timed again.
    finals = gains([(problem, changes) for problem in offers for changes in _finalists(problem, singles)])
    chosen: dict[Problem, tuning.Settings] = {problem: {} for problem in offers}
    for (problem, changes), gain in sorted(finals.items(), key=lambda item: item[1]):
        if gain >= LEAST_GAIN:
            # All the settings are stored, so that a later heuristic cannot make a mix that was never tried.
            chosen[problem] = offers[problem].heuristic | dict(changes)
            print(f"{gain:.2f} times as fast with {dict(changes)}: {' '.join(problem)}", flush=True)
    return chosen


def updated(table: tuning.Table, chosen: dict[Problem, tuning.Settings]) -> tuning.Table:
    """With these problems' entries replaced or removed, and the others kept."""
    table = {kernel: dict(problems) for kernel, problems in table.items()}
    for (kernel, key), settings in chosen.items():
        table.setdefault(kernel, {}).pop(key, None)
        table[kernel] |= {key: settings} if settings else {}
    return table


def prepare_trial(trial: Trial) -> Callable[[], Outcome | None]:
    """Compile a trial. Gives the function that checks and times it, or gives None if its settings cannot run."""
    row = BY_NAME[trial.row]
    jax.clear_caches()
    try:
        with _applied(trial) as offers:
            entrants = prepare(row, [trial.backend])
    except Exception:
        if trial.changes:  # They need more shared memory or registers than there are, say.
            return lambda: None
        raise

    def measure() -> Outcome:
        with _applied(trial):
            return Outcome(race(row, entrants)[trial.backend], offers)

    return measure


@contextlib.contextmanager
def _applied(trial: Trial) -> Iterator[dict[Problem, tuning.Offer]]:
    with tuning.trial({trial.problem: dict(trial.changes)} if trial.problem else {}) as offers, replay.suspended():
        yield offers


def _changes(offer: tuning.Offer) -> list[tuple[str, int]]:
    return [
        (name, value) for name, values in offer.choices.items() for value in values if value != offer.heuristic[name]
    ]


def _finalists(problem: Problem, singles: dict[tuple[Problem, Changes], float]) -> list[Changes]:
    """The best single change, and the best change of every setting together."""
    ranked = sorted(singles, key=singles.__getitem__)
    better = [changes[0] for own, changes in ranked if own == problem and singles[own, changes] >= LEAST_GAIN]
    return list(dict.fromkeys([(better[-1],), tuple(dict(better).items())])) if better else []

"""Settling a run's gates before it starts, so that a mistake in them costs no night."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple
from zlib import crc32

from evalfleet_core.analysis.summary import summary_of
from evalfleet_core.base.errors import InputError
from evalfleet_core.client.comparisons import find_baseline
from evalfleet_core.gates.thresholds import flag_of, score_bounds, unknown_scores
from evalfleet_core.model.baselines import PREVIOUS, stride
from evalfleet_core.model.experiments import Gates
from evalfleet_core.model.scale import Scale
from evalfleet_orchestrator.cases import spool
from evalfleet_orchestrator.drive.loop import Watcher
from evalfleet_orchestrator.start.deriving import DeriveRequest, derive
from evalfleet_orchestrator.start.submission import Submission

if TYPE_CHECKING:
    from evalfleet_core.client.registry import Registry


class Resolved(NamedTuple):
    """The gates to pin. With a `rescore`, that is to be stored first, and is then their baseline."""

    gates: Gates
    rescore: Submission | None = None


def resolve(registry: Registry, submission: Submission, asked: Gates, watcher: Watcher) -> Resolved:
    """Check the gates, and give their baseline as an experiment's id."""
    _check_bounds(registry, submission, asked, watcher)
    return with_baseline(registry, submission, asked, watcher)


def with_baseline(registry: Registry, submission: Submission, asked: Gates, watcher: Watcher) -> Resolved:
    """Find the gates' baseline, and have it rescored if the submission has other versions of its scorers."""
    if (reference := asked.get("baseline")) is None:
        return Resolved(asked)
    if "stop_early" in asked:
        asked = {"order_seed": _order_seed(submission), **asked}
    case_ids = _case_ids(submission) if reference == PREVIOUS else ()
    found = find_baseline(
        registry,
        {
            "reference": reference,
            "name": submission.name,
            "config": submission.config,
            "plan": submission.plan,
            "scorers": submission.scorers,
            "case_ids": list(islice(case_ids, 0, None, stride(submission.case_count))),
            "dataset": submission.dataset,
        },
    )
    gates: Gates = {**asked, "baseline": found["experiment_id"]}
    if (baseline := found["experiment_id"]) is None:
        watcher.notice("This eval has no passing run of these cases yet, so this one will have no baseline.")
        return Resolved(gates)
    if reference == PREVIOUS:
        gates["anchor"] = found["anchor"]
    if not found["outdated"]:
        return Resolved(gates)
    changed = f"The baseline {baseline} has another version of {', '.join(found['outdated'])}"
    try:
        rescore = derive(registry, DeriveRequest(baseline, submission.name), submission, Watcher())
    except InputError as error:
        watcher.notice(f"{changed}, and cannot be rescored. {error}")
        return Resolved(gates)
    assert isinstance(rescore, Submission)
    watcher.notice(f"{changed}, so its stored outputs are rescored first.")
    return Resolved(gates, rescore)


def _order_seed(submission: Submission) -> int:
    """Return a seed that follows the code: a run that is repeated gets the same sample, and new code a new one."""
    code = submission.plan["code"]
    return crc32(code["digest"].encode()) if code else 0


def _case_ids(submission: Submission) -> Iterator[str]:
    if submission.folder and not submission.dataset:
        for batch in spool.batches(Path(submission.folder)):
            yield from (case_id for case_id, _ in batch["cases"])


def _check_bounds(registry: Registry, submission: Submission, gates: Gates, watcher: Watcher) -> None:
    """Refuse a bound that is off its scale, or on a score that no scorer is likely to give.

    A scorer may name its scores as it likes.
    """
    scales = {scorer["name"]: Scale.of(scorer) for scorer in submission.scorers}
    for gate, name, bound in score_bounds(gates):
        possible = [scales[name]] if name in scales else scales.values()
        if possible and not any(scale.holds(bound) for scale in possible):
            ranges = " and ".join(dict.fromkeys(f"{scale.low:g} to {scale.high:g}" for scale in possible))
            raise InputError(f"{flag_of(gate)} {name}={bound:g} is outside {ranges}, where that score lies.")
    if not (unknown := dict.fromkeys(name for _, name, _ in score_bounds(gates) if name not in scales)):
        return
    digests = {scorer["name"]: scorer["digest"] for scorer in submission.scorers}
    last = next(registry.experiments(name=submission.name, status="completed", limit=1), None)
    seen = summary_of(last)["stats"] if last else {}
    plain = set(submission.built_in_scorers)
    for scorer in last["scorers"] if last else ():
        name = scorer["name"]
        if digests.get(name) == scorer["digest"] and name in seen and seen[name]["scored"]:
            plain.add(name)
    if plain >= digests.keys() and not seen.keys() & unknown:
        raise InputError(unknown_scores(gates, digests)[0])
    for name in unknown:
        if name not in seen:
            watcher.notice(
                f"No scorer is named {name!r}. Unless one gives a score of that name, the run exits 2."
            )

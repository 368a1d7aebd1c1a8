"""An eval's completed runs, from which its baselines are chosen.

Whether a run may be a baseline takes a comparison with the one before it, even if it asked for none. That is put
off until a baseline is wanted, so that an eval which never has one pays nothing, and is then stored.
"""

from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from typing import NamedTuple

from sqlalchemy import Connection, func, select

from evalfleet_core.gates import baselines
from evalfleet_core.gates.baselines import EligibleRun, Setting
from evalfleet_core.model.baselines import stride
from evalfleet_core.model.experiments import Gates, Plan
from evalfleet_registry.refusals import Conflict
from evalfleet_registry.store import artifacts, schema
from evalfleet_registry.store.db.database import Database, DiskFull, now
from evalfleet_registry.store.experiments import listing
from evalfleet_registry.store.experiments import rows as experiments
from evalfleet_registry.store.experiments.rows import ExperimentRow, Standing
from evalfleet_registry.store.reports.pairing import Sides
from evalfleet_registry.store.verdicts import judging, lineage

_RESULT = schema.results.c


class Seeker(NamedTuple):
    """A run that wants a baseline, whether it is about to start or has ended."""

    setting: Setting
    plan: Plan | None
    case_ids: Sequence[str | None]
    """Its cases, or those that stand for them. An outside harness's result may have no id."""


class Held(NamedTuple):
    """What a run is held against: a baseline for the step, and an anchor for the drift."""

    baseline: ExperimentRow
    anchor: list[str]


class History:
    """The completed runs of one eval, oldest first."""

    def __init__(self, database: Database, workspace_id: str, name: str) -> None:
        self._database = database
        c = schema.experiments.c
        query = artifacts.visible(schema.experiments, workspace_id).order_by(c.key)
        with database.read() as conn:
            found = conn.execute(query.where(c.title == name, c.status == "completed", c.done > 0)).all()
            self._runs = {row.id: ExperimentRow.of(row) for row in found}
            self._origins = {run.id: lineage.origin(conn, run) for run in self._runs.values()}
        self._eligible: list[EligibleRun] = []
        self._unsettled = list(self._runs.values())[::-1]

    def previous(self, seeker: Seeker) -> Held | None:
        """Return what `previous` is for a run that starts now."""
        self.settle()
        return self._nearest(seeker, self._eligible)

    def previous_of(self, experiment: ExperimentRow) -> Held | None:
        """Return what `previous` is for a stored experiment: it looks only at runs that were drawn before it."""
        with self._database.read() as conn:
            origin = lineage.origin(conn, experiment)
            seeker = Seeker(_setting(experiment, origin), experiment.plan, _case_ids(conn, experiment))
        self.settle(before=experiment.key)
        earlier = [run for run in self._eligible if self._origins[run.experiment_id].key < origin.key]
        return self._nearest(seeker, earlier)

    def like_for_like(self, baseline: ExperimentRow, setting: Setting) -> ExperimentRow:
        """Return the baseline, or where its scorers are outdated, a rescore of it with the present ones."""
        if not _setting(baseline, baseline).outdated(setting):
            return baseline
        for run in reversed(self._runs.values()):
            source = run.plan.get("source") if run.plan else None
            if (
                source
                and (source["experiment_id"], source["command"]) == (baseline.id, "rescore")
                and _setting(run, run).digests == setting.digests
                and 10 * run.tally["scorer_errors"] <= run.total
            ):
                return run
        return baseline

    def settle(self, before: int | None = None) -> None:
        """Give a standing to each run that lacks one, or only to those before the key `before`."""
        while self._unsettled and (before is None or self._unsettled[-1].key < before):
            run = self._unsettled.pop()
            standing = run.standing or self._keep(run, self._standing(run))
            self._runs[run.id] = run._replace(standing=standing)
            if standing["eligible"]:
                origin = self._origins[run.id]
                place = standing.get("accepted_after_key", origin.key), standing.get("accepted_at", 0)
                self._eligible.append(EligibleRun(run.id, _setting(run, origin), place))

    def _nearest(self, seeker: Seeker, runs: Sequence[EligibleRun]) -> Held | None:
        digest = seeker.plan["cases_digest"] if seeker.plan else None
        selected = bool(seeker.plan and seeker.plan.get("selection"))
        with self._database.read() as conn:
            by_digest = {digest: len(seeker.case_ids)} if digest else {}

            @cache
            def shared(experiment_id: str) -> int:
                run = self._runs[experiment_id]
                own = (run.plan and run.plan["cases_digest"]) or run.id
                if own not in by_digest:
                    by_digest[own] = _shared(conn, run, seeker.case_ids)
                return by_digest[own]

            found = baselines.nearest(seeker.setting, len(seeker.case_ids), runs, shared, selected=selected)
            if found is None:
                return None
            baseline = self._runs[found]
            assert baseline.standing is not None
            # A baseline from outside a sweep may have been anchored to a run of another arm.
            anchor = [
                run.id
                for run in listing.remaining(conn, baseline.standing["anchor"])
                if seeker.setting.is_same_arm(_setting(run, self._origins.get(run.id, run)))
            ]
        return Held(self.like_for_like(baseline, seeker.setting), anchor)

    def _standing(self, run: ExperimentRow) -> Standing:
        own, gates = judging.settled(self._database, run).verdict, judging.pinned_terms(run).gates
        if own is None or _reused(run) or not baselines.is_eligible(own, None):
            return {"eligible": False, "anchor": []}
        if "anchor" in gates:  # It asked for `previous`, so its own verdict has said it all.
            with self._database.read() as conn:
                baseline = judging.pinned_baseline(conn, run)
            held = Held(baseline, gates["anchor"]) if baseline else None
        elif held := self.previous_of(run):
            terms: Gates = {**gates, "anchor": held.anchor}
            unasked = judging.verdict_against(self._database, Sides(held.baseline, run), judging.Terms(terms))
            if not baselines.is_eligible(own, unasked):
                return {"eligible": False, "anchor": []}
        with self._database.read() as conn:
            anchor = [member.in_anchor for member in listing.remaining(conn, held.anchor if held else ())]
        handed = baselines.hand_on(anchor, held.baseline.in_anchor if held else None, run.in_anchor)
        return {"eligible": True, "anchor": handed}

    def _keep(self, run: ExperimentRow, standing: Standing) -> Standing:
        """Store the standing, unless the run has been given one meanwhile, as by an acceptance."""
        with suppress(DiskFull), self._database.write() as conn:
            if stored := experiments.get(conn, run.id, lock=True).standing:
                return stored
            experiments.change(conn, run, standing=standing)
        return standing


def accept(database: Database, workspace_id: str, experiment_id: str) -> ExperimentRow:
    """Make a completed run the latest eligible one, whatever its verdict, and the whole of a new anchor."""
    with database.read() as conn:
        run = experiments.get(conn, experiment_id, workspace_id)
    if run.status != "completed" or not run.done:
        state = {"running": "is not finished", "failed": "failed", "completed": "has no results"}[run.status]
        raise Conflict(f"{run.id} {state}, and only a completed run can be a baseline.")
    require_fresh(run)
    # Earlier runs are held against the baselines of their own time.
    History(database, workspace_id, run.title).settle()
    with database.write() as conn:
        run = experiments.get(conn, run.id, lock=True)
        standing: Standing = {
            "eligible": True,
            "anchor": [run.id],
            "accepted_at": now(conn),
            "accepted_after_key": conn.execute(select(func.max(schema.experiments.c.key))).scalar_one(),
        }
        experiments.change(conn, run, standing=standing)
    return judging.settled(database, run._replace(standing=standing))


def require_fresh(run: ExperimentRow) -> None:
    """Refuse as a baseline a run that repeats another's replies, or that is only a sample."""
    if run.is_sample:
        raise Conflict(
            f"{run.id} stopped early, so it is only a sample and cannot be a baseline. "
            f"`evalfleet retry {run.id}` runs the rest of its trials, as an experiment that can."
        )
    if run.parent_id:
        raise Conflict(f"{run.id} holds fresh trials of {run.parent_id}, and cannot be a baseline.")
    if reused := _reused(run):
        raise Conflict(
            f"{run.id} reused the model's replies in {reused}, so it is not a fresh draw and cannot be a "
            "baseline. Run the eval without --reuse."
        )


def _reused(run: ExperimentRow) -> str | None:
    return run.plan.get("reuse") if run.plan else None


def _setting(run: ExperimentRow, origin: ExperimentRow) -> Setting:
    return Setting.of(origin.config, origin.plan, run.scorers)


def _case_ids(conn: Connection, run: ExperimentRow) -> Sequence[str | None]:
    every = stride(run.done // run.trials) * run.trials
    query = select(_RESULT.case_id).where(_RESULT.experiment_key == run.key, _RESULT.number % every == 0)
    return conn.scalars(query).all()


def _shared(conn: Connection, run: ExperimentRow, case_ids: Sequence[str | None]) -> int:
    """Count the cases that the run has too. Those without an id are paired by their place."""
    named = [case_id for case_id in case_ids if case_id is not None]
    own = select(func.count()).where(_RESULT.experiment_key == run.key, _RESULT.trial == 0)
    shared = conn.execute(own.where(_RESULT.case_id.in_(named))).scalar_one()
    if unnamed := len(case_ids) - len(named):
        shared += min(unnamed, conn.execute(own.where(_RESULT.case_id.is_(None))).scalar_one())
    return shared

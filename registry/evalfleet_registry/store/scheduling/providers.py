"""Keeping each provider's state, which all of a workspace's workers and experiments share."""

import hashlib
import json

from sqlalchemy import Connection, delete, select, update

from evalfleet_core.analysis.usage import usages_in
from evalfleet_core.model.experiments import ProviderWait
from evalfleet_core.quotas.exchange import News, Provider, Standing, Unit
from evalfleet_core.quotas.state import FORGET_AFTER_S, State
from evalfleet_registry.store.db.database import later, now_later, upsert
from evalfleet_registry.store.experiments import rows as experiments
from evalfleet_registry.store.experiments.rows import ExperimentRow
from evalfleet_registry.store.schema import experiments as experiment_table
from evalfleet_registry.store.schema import providers, results, traces

_SHOWN_S = 6.0
"""For how long an experiment says that it waits, after the last sign of that."""
_RENEW_S = 2.0
_WITNESSES = 20
_CLOCK_SKEW_S = 1.0


def exchange(
    conn: Connection, workspace_id: str, experiment_id: str, provider: Provider, news: News
) -> Standing:
    key = {"workspace_id": workspace_id, "name": hashlib.sha256(json.dumps(provider).encode()).hexdigest()}
    new = upsert(conn, providers).values(**key, state={}, asked_at=0)
    conn.execute(new.on_conflict_do_nothing())
    stored = later(conn, select(providers.c.state).filter_by(**key).with_for_update())
    read_experiment, moment = experiments.get_later(conn, experiment_id, workspace_id), now_later(conn)()
    experiment, state = read_experiment(), State.of(next(iter(stored()), [{}])[0])
    if state.is_stale(moment):
        state = State()
        old = (providers.c.workspace_id == workspace_id, providers.c.name != key["name"])
        unused = select(providers.c.name).where(*old, providers.c.asked_at < moment - FORGET_AFTER_S)
        conn.execute(
            delete(providers).where(*old, providers.c.name.in_(unused.with_for_update(skip_locked=True)))
        )
    if news.in_doubt:
        _hear_results(conn, experiment, provider, state)
    standing = state.exchange(news, moment)
    conn.execute(update(providers).filter_by(**key).values(state=state.as_json(), asked_at=moment))
    is_kept_waiting = news.waiting > len(standing.delays_s) or any(standing.delays_s)
    is_due = abs(experiment.provider_wait_at - moment) > _RENEW_S
    if (
        is_kept_waiting
        and is_due
        and (standing.is_paced or news.ceilings_per_s or standing.failing_s > _RENEW_S)
    ):
        wait = _wait(provider, news, state, standing)
        running = update(experiment_table).filter_by(key=experiment.key, status="running")
        conn.execute(running.values(provider_wait=wait, provider_wait_at=moment))
    return standing


def wait_of(experiment: ExperimentRow, moment: float) -> ProviderWait | None:
    """Return the provider for which an experiment's trials are waiting now, if any."""
    is_recent = experiment.status == "running" and abs(moment - experiment.provider_wait_at) < _SHOWN_S
    return experiment.provider_wait if is_recent else None


def _wait(provider: Provider, news: News, state: State, standing: Standing) -> ProviderWait:
    def per_min(unit: Unit) -> float | None:
        found = state.paces[unit].per_s if unit in state.paces else None
        known = [per_s for per_s in (found, news.ceilings_per_s.get(unit)) if per_s]
        return round(60 * min(known), 1) if known else None

    return {
        "origin": provider.origin,
        "model": provider.model,
        "requests_per_min": per_min("requests"),
        "tokens_per_min": per_min("tokens"),
        "error": standing.error if standing.failing_s > _RENEW_S else None,
    }


def _hear_results(conn: Connection, experiment: ExperimentRow, provider: Provider, state: State) -> None:
    """Take the latest results as news of successes, since a process that has met no failure tells of none."""
    c = results.c
    own = select(c.created_at, traces.c.started_at, c.marks).where(c.experiment_key == experiment.key)
    own = own.join(traces, (traces.c.experiment_key == c.experiment_key) & (traces.c.trace_id == c.trace_id))
    for created_at, started_at, marks in later(conn, own.order_by(c.number.desc()).limit(_WITNESSES))():
        used = [name for usage in usages_in(marks) for name in usage.get("models", ())]
        # A reply names its model with a date.
        is_witness = provider.model and any(name.startswith(provider.model) for name in used)
        if is_witness and marks["outcome"] == "ok":
            began_at = min(started_at, created_at - marks["duration_s"]) - _CLOCK_SKEW_S
            state.note_success(began_at, began_at)

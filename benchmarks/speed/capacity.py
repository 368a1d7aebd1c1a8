"""What one registry process on PostgreSQL takes in a second, from a client that does nothing else."""

import signal
import time
from collections import Counter

from benchmarks.speed.figures import Figure
from benchmarks.speed.rigs import STANDING, Rig
from evalfleet_core.base.ids import new_trace_id
from evalfleet_core.base.values import to_json
from evalfleet_core.base.version import __version__
from evalfleet_core.model.results import Evidence, Measurements
from evalfleet_core.model.working import FLEET_DRIVER_ID, WIRE_VERSION

_WORKER_ID = "benchmark"
_SLOTS = 128


def capacity(trials=(1000, 8000, 16000), batches=(1, 16, 128), heartbeats=300):
    with Rig(STANDING, slots=1) as rig:
        rig.run(1)
        rig.fleet.workers[0].signal(signal.SIGTERM)
        rig.fleet.workers[0].wait()
        commit = _real_commit(rig.registry)
        for count, batch in zip(trials, batches, strict=True):
            rig.prepare(count)
            experiment_id = rig.project.run("run", "on_evalfleet.py", "--detach").stdout.strip()
            took_s = _work_through(rig.registry, experiment_id, count, batch, commit, heartbeats)
            rig.project.run("cancel", experiment_id)
            for step in ("claims", "commits"):
                yield Figure(f"{step.capitalize()} a second, {batch} to a request", count / took_s[step])
            whole_s = took_s["dispatch"] + took_s["claims"] + took_s["commits"]
            yield Figure(f"Trials a second, dispatch included, {batch} to a request", count / whole_s)
            yield Figure(f"Heartbeats a second, {batch} leases each", heartbeats / took_s["heartbeats"])


def _real_commit(registry):
    """The result and trace of a trial of the workload, as its worker sent them."""
    experiment_id = registry.experiment("latest")["experiment_id"]
    (result,) = registry.results(experiment_id)
    (spans,) = registry.traces(experiment_id, [result["trace_id"]]).values()
    return {
        "marks": {key: result[key] for key in Measurements.__required_keys__},
        "score_owners": {},
        "evidence": to_json({key: result[key] for key in Evidence.__required_keys__}),
        "spans": [(span["span_id"], to_json(span)) for span in spans],
    }


def _work_through(registry, experiment_id, count, batch, commit, heartbeats):
    took_s = Counter()

    def timed(step, call, *args):
        started = time.perf_counter()
        answer = call(*args)
        took_s[step] += time.perf_counter() - started
        return answer

    def sync(step, items):
        body = {"worker_id": _WORKER_ID, "commits": [], "releases": [], "claims": [], step: items}
        return timed(step, registry.sync, body)

    done = 0
    while done < count:
        registry.heartbeat(_beat([]))
        due = timed("dispatch", registry.dispatch, experiment_id, FLEET_DRIVER_ID)["trials"]
        for start in range(0, len(due), batch):
            claims = [
                {"experiment_id": experiment_id, "case_id": case, "trial": trial, "trace_id": new_trace_id()}
                for case, trial, _ in due[start : start + batch]
            ]
            assert all(sync("claims", claims)["grants"])
            for _ in range(0 if done else heartbeats):
                beat = _beat([claim["trace_id"] for claim in claims])
                assert not timed("heartbeats", registry.heartbeat, beat)["revoked"]
            assert set(sync("commits", [claim | commit for claim in claims])["commits"]) == {"stored"}
            done += len(claims)
    return took_s


def _beat(trace_ids):
    return {
        "worker_id": _WORKER_ID,
        "wire_version": WIRE_VERSION,
        "version": __version__,
        "standing": True,
        "slots": _SLOTS,
        "idle_slots": 0,
        "trace_ids": trace_ids,
        "finalizing": [],
    }

"""Plays the orchestrator's and a worker's part against a registry, one request at a time."""

import json

from evalfleet_core.base.ids import new_id, new_span_id, new_trace_id
from evalfleet_core.model.working import WIRE_VERSION
from evalfleet_core.traces import attributes as attrs
from evalfleet_core.traces.model_calls import no_usage


def played(registry, scores, **new):
    """A completed experiment with a case for each score. None is the agent's error."""
    driver = Driver(registry, cases=len(scores), **new)
    for (case_id, _), score in zip(driver.dispatch(), scores, strict=True):
        driver.commit(driver.claim(case_id), score, "error" if score is None else "ok")
    registry.end(driver.id, None)
    return driver


class Driver:
    def __init__(self, registry, cases=3, trials=1, seal=True, slots=100, **new):
        self.registry = registry
        self.id = new_id("experiment")
        self.worker_id = f"worker of {self.id}"
        self.new = {
            "experiment_id": self.id,
            "name": "played",
            "config": {},
            "plan": {"trials": trials, "verify_timeout_s": 0, "cases_digest": "", "code": None},
            "scorers": [{"name": "right", "digest": "one", "source_digest": "one"}],
            "driver": "caller",
            "driver_id": self.worker_id,
            "concurrency": None,
        } | new
        body = json.dumps({"input": "?", "expected": None, "metadata": {}, "tags": []})
        self.batch = {"start": 0, "cases": [(f"c{n}", body) for n in range(cases)]}
        registry.create_experiment(self.new)
        registry.add_cases(self.id, self.batch)
        if seal:
            registry.seal(self.id, cases)
        self._slots = slots
        self.beat()

    def beat(self, trace_ids=()):
        beat = {"worker_id": self.worker_id, "wire_version": WIRE_VERSION, "version": "", "standing": False}
        return self.registry.heartbeat(
            beat | {"slots": self._slots, "idle_slots": 0, "trace_ids": list(trace_ids), "finalizing": []}
        )

    def dispatch(self):
        return [
            (case_id, trial)
            for case_id, trial, _ in self.registry.dispatch(self.id, self.worker_id)["trials"]
        ]

    def claim(self, case_id, trial=0):
        """The attempt, or None if the trial was not granted."""
        claim = {"experiment_id": self.id, "case_id": case_id, "trial": trial, "trace_id": new_trace_id()}
        [grant] = self._sync(claims=[claim])["grants"]
        return grant and claim

    def release(self, attempt, **why):
        self._sync(releases=[attempt | why])

    def commit(self, attempt, score=1.0, outcome="ok", spans=None):
        """What became of the result: stored, repeated or discarded."""
        marks = {"outcome": outcome, "scores": {"right": score} if outcome == "ok" else {}}
        marks |= {"scorer_errors": {}, "duration_s": 0.1, "usage": no_usage(), "error": None}
        root = attrs.root(new_span_id(), 1, 2, attempt["trial"], 1, "?", marks)
        result = {"marks": marks, "score_owners": {}, "evidence": '{"output": "!"}'}
        result["spans"] = [("span", text) for text in spans or [json.dumps(root)]]
        return self._sync(commits=[attempt | result])["commits"][0]

    def show(self):
        return self.registry.experiment(self.id)

    def results(self):
        return list(self.registry.results(self.id))

    def _sync(self, **parts):
        return self.registry.sync(
            {"worker_id": self.worker_id, "commits": [], "releases": [], "claims": []} | parts
        )

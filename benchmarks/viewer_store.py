"""A store for the viewer's benchmark, filled through dispatch, claim and commit, with no agent behind them."""

import random
import time

from sqlalchemy import insert

from evalfleet_core.base.ids import new_id, new_span_id, new_trace_id
from evalfleet_core.base.settings import DEFAULT_WORKSPACE
from evalfleet_core.base.values import to_json
from evalfleet_core.model.working import WIRE_VERSION
from evalfleet_core.traces import attributes as attrs
from evalfleet_core.traces.verify import score_spans
from evalfleet_registry.store import schema
from evalfleet_registry.store.datasets import pushing
from evalfleet_registry.store.experiments import rows as experiments
from evalfleet_registry.store.scheduling import dispatch, lifecycle, pinning, sync, workers
from evalfleet_registry.store.suites import lifecycle as suite_lifecycle
from evalfleet_registry.store.suites import rows as suites

TRIALS_PER_CASE = 3
SCORERS = ("correct", "tool_choice", "tone")
LARGE_TRACE_SPANS = 3000
LARGE_OUTPUT_BYTES = 5_000_000
TRIALS_PER_NIGHT_KEPT = 30
"""So a store of 150,000 trials an experiment also has 5,000 earlier runs."""

_BATCH = 2000
_NIGHTLY_EVALS = 40
_SKILLS = {"small": 0.7, "medium": 0.84, "large": 0.85}
_TOPICS = ("refund", "delivery", "invoice", "warranty", "address", "cancellation")
_CITIES = ("Leeds", "Zürich", "São Paulo", "Казань", "大阪", "Austin", "Pune")
_ERRORS = (
    ("error", "KeyError: order {}"),
    ("timeout", "No answer within 120 s"),
    ("blocked", "issue_refund has a side effect and no stub"),
)


class Played:
    """An experiment whose orchestrator and worker are played by this process."""

    def __init__(
        self, database, name, cases=None, *, dataset=None, scorers=SCORERS, config=None, suite_id=None, **plan
    ):
        """`cases` is a list of ids and bodies, or else `dataset` is what `push` gave."""
        self.database, self.id = database, new_id("experiment")
        self._worker_id = f"worker-{self.id[-6:]}"
        new = {
            "experiment_id": self.id,
            "name": name,
            "config": config or {},
            "plan": {"trials": 1, "verify_timeout_s": 0, "cases_digest": "", "code": None, **plan},
            "scorers": [{"name": scorer, "digest": "1", "source_digest": "1"} for scorer in scorers],
            "driver": "caller",
            "driver_id": self._worker_id,
            "concurrency": None,
            "suite_id": suite_id,
        }
        if dataset:
            pinning.start(database, DEFAULT_WORKSPACE, *dataset, new)
        else:
            with database.write() as conn:
                lifecycle.create(conn, DEFAULT_WORKSPACE, new)
                lifecycle.add_cases(conn, self._row(conn), _batch(cases))
                lifecycle.seal(conn, self._row(conn), len(cases))
        with database.read() as conn:
            self._pinned = {scorer["name"]: scorer for scorer in self._row(conn).scorers}
        self._claimed = []

    def play(self, result_of, count=None):
        """Commit `count` more results, or all.

        `result_of(case_id, trial)` gives marks, output and tool calls.
        """
        while count != 0 and (self._claimed or self._claim()):
            now, self._claimed = self._claimed[:count], self._claimed[count or _BATCH :]
            self._sync(
                commits=[self._commit(claim, **result_of(claim["case_id"], claim["trial"])) for claim in now]
            )
            count = count and count - len(now)
        return self

    def end(self, failure=None):
        lifecycle.end(self.database, DEFAULT_WORKSPACE, self.id, failure)
        return self

    def _claim(self):
        beat = {"worker_id": self._worker_id, "wire_version": WIRE_VERSION, "version": "", "standing": False}
        with self.database.write() as conn:
            workers.heartbeat(
                conn, beat | {"slots": 1200, "idle_slots": 0, "trace_ids": [], "finalizing": []}
            )
        due = dispatch.take_due(self.database, DEFAULT_WORKSPACE, self.id, self._worker_id)["trials"]
        self._claimed = [
            {"experiment_id": self.id, "case_id": case_id, "trial": trial, "trace_id": new_trace_id()}
            for case_id, trial, _ in due
        ]
        self._sync(claims=self._claimed)
        return self._claimed

    def _commit(self, claim, output=None, tool_calls=(), **given):
        usage = {"input_tokens": 0, "output_tokens": 0, "llm_calls": 0, "tool_calls": 0, "cost_usd": None}
        marks = {"outcome": "ok", "scores": {}, "scorer_errors": {}, "duration_s": 0.1, "usage": usage}
        marks |= {"error": None} | given
        details = {name: {"scorer": name, "scorer_version": 1} for name in marks["scores"]}
        evidence = {"output": output, "tool_calls": list(tool_calls), "traceback": None}
        evidence |= {"score_details": details, "truncated": [], "printed": "", "dropped_spans": 0}
        end_ns = time.time_ns()
        start_ns = end_ns - int(marks["duration_s"] * 1e9)
        root = attrs.root(new_span_id(), start_ns, end_ns, claim["trial"], 1, claim["case_id"], marks)
        root["attributes"][attrs.OUTPUT] = attrs.payload(output)
        spans = [
            *_tool_spans(root, tool_calls),
            *score_spans(marks["scores"], details, self._pinned, root["span_id"], end_ns),
            root,
        ]
        encoded = [(span["span_id"], to_json(span)) for span in spans]
        return claim | {"marks": marks, "score_owners": {}, "evidence": to_json(evidence), "spans": encoded}

    def _sync(self, commits=(), claims=()):
        sync.apply(
            self.database,
            {"worker_id": self._worker_id, "commits": commits, "releases": [], "claims": claims},
        )

    def _row(self, conn):
        return experiments.get(conn, self.id, lock=True)


def push(database, name, cases):
    """Gives the dataset's id and revision."""
    push_id = new_id("push")
    ending = {"case_count": len(cases), "input_key": None, "archive_missing": False}
    with database.write() as conn:
        pushing.begin(conn, DEFAULT_WORKSPACE, {"push_id": push_id, "name": name})
        pushing.stage(conn, DEFAULT_WORKSPACE, push_id, _batch(cases))
        pushed = pushing.end(conn, DEFAULT_WORKSPACE, push_id, ending | {"name": name})
    return pushed["dataset_id"], pushed["revision"]


def sweep(database, name, cases, models, **options):
    """Start a suite. Gives its id, and its experiments by model."""
    suite_id = new_id("suite")
    with database.write() as conn:
        suite_lifecycle.create(conn, DEFAULT_WORKSPACE, suite_id)
    options |= {"suite_id": suite_id, "set_keys": ["model"], "sweep_keys": ["model"]}
    arms = {model: Played(database, name, cases, config={"model": model}, **options) for model in models}
    with database.write() as conn:
        suite_lifecycle.seal(conn, suites.get(conn, suite_id))
    return suite_id, arms


def fill(database, trials):
    """Gives the ids of what it made.

    That is the nights of many evals, a suite with `trials` in all, two completed experiments on a dataset, a
    running one, and one with two large trials.
    """
    cases = [_case(number) for number in range(max(2, trials // TRIALS_PER_CASE))]
    dataset = push(database, "tickets", cases)
    ids = {"dataset": dataset[0]}
    _add_nights(database, cases[:20], trials // TRIALS_PER_NIGHT_KEPT)
    ids["suite"], arms = sweep(database, "routing", cases, _SKILLS, max_errors="100%")
    for model, arm in arms.items():
        arm.play(_agent(_SKILLS[model])).end()
    for role, skill in (("baseline", 0.85), ("candidate", 0.8)):
        gates = {"baseline": ids["baseline"], "min_scores": {"correct": 0.7}} if "baseline" in ids else {}
        plan = {"trials": TRIALS_PER_CASE, "max_errors": "3%", "gates": gates}
        played = Played(database, "support", dataset=dataset, config={"model": role}, **plan)
        ids[role] = played.play(_agent(skill)).end().id
    large = Played(database, "large", [(name, cases[0][1]) for name in ("spans", "output")])
    ids["large"] = large.play(_large_result).end().id
    running = Played(database, "support", cases, config={"model": "next"}, trials=TRIALS_PER_CASE)
    ids["running"] = running.play(_agent(0.9), len(cases) * TRIALS_PER_CASE * 99 // 100).id
    return ids


def _add_nights(database, cases, count):
    """Store a red run and a green one, and `count` copies of them. Those have no results, which no list reads."""
    played = [
        Played(database, "nightly", cases, max_errors="100%", gates={"min_scores": {"tone": low}})
        for low in (1, 0)
    ]
    ids = [one.play(_agent(0.9)).end().id for one in played]
    with database.write() as conn:
        red, green = (experiments.get(conn, one)._asdict() for one in ids)
        for number in range(count):
            own, age_s = new_id("experiment"), (count - number) / _NIGHTLY_EVALS * 86_400
            row = (green if number % 7 else red) | {
                "id": own,
                "name": own,
                "title": f"nightly-{number % _NIGHTLY_EVALS}",
            }
            row |= {moment: row[moment] - age_s for moment in ("created_at", "finished_at")}
            conn.execute(insert(schema.experiments), {name: row[name] for name in row if name != "key"})


def _batch(cases):
    empty = {"input": None, "expected": None, "metadata": {}, "tags": []}
    return {"start": 0, "cases": [(case_id, to_json(empty | body)) for case_id, body in cases]}


def _case(number):
    topic, city = _TOPICS[number % len(_TOPICS)], _CITIES[number % len(_CITIES)]
    return f"ticket-{number}", {
        "input": f"I am writing from {city} about the {topic} for order A{number:06}. "
        "I asked last week and have heard nothing since. Could you tell me where it stands?",
        "expected": {"answer_contains": topic, "tools": [{"name": "lookup_order", "args": {}}]},
        "metadata": {"city": city, "difficulty": number % 5, "ticket": number},
        "tags": [topic],
    }


def _agent(skill):
    chance = random.Random(skill)

    def result_of(case_id, trial):
        tokens = chance.randrange(300, 4000)
        spent = {"llm_calls": 2, "input_tokens": tokens, "output_tokens": tokens // 9}
        duration_s, cost_usd = chance.lognormvariate(1, 0.7), round(tokens * 2e-6, 6)
        model = spent | {"cached_tokens": 0, "duration_s": duration_s * 0.8}
        model |= {"cost_usd": cost_usd, "known_cost_usd": cost_usd}
        usage = spent | {"tool_calls": 1, "cost_usd": cost_usd, "models": {"scripted": model}}
        result = {"duration_s": duration_s, "usage": usage}
        if chance.random() < 0.02:
            outcome, error = chance.choice(_ERRORS)
            return result | {"outcome": outcome, "error": error.format(chance.randrange(10**6))}
        answer = (
            f"Thank you for waiting. Your parcel P{chance.randrange(10**7):07} has left our depot in "
            f"{chance.choice(_CITIES)}, and should reach you within {chance.randrange(2, 9)} days. "
            "I have added a note to your account, so you need not explain it again if you write back."
        )
        scores = {"correct": float(chance.random() < skill), "tool_choice": float(chance.random() < 0.95)}
        scores["tone"] = round(chance.betavariate(8, 2), 3)
        return result | {"output": {"answer": answer}, "tool_calls": [_call(case_id)], "scores": scores}

    return result_of


def _large_result(case_id, trial):
    result = {"scores": dict.fromkeys(SCORERS, 1.0), "duration_s": 300.0}
    if case_id == "spans":
        calls = [_call(f"A{number:06}") for number in range(LARGE_TRACE_SPANS - len(SCORERS) - 1)]
        return result | {"output": "Done.", "tool_calls": calls}
    line = "One line of a report that is far longer than anyone will read.\n"
    return result | {"output": line * (LARGE_OUTPUT_BYTES // len(line))}


def _call(order_id):
    found = {"status": "shipped", "carrier": "post", "items": 2}
    return {
        "name": "lookup_order",
        "args": {"order_id": order_id},
        "result": found,
        "error": None,
        "stubbed": False,
    }


def _tool_spans(root, calls):
    step_ns = (root["end_ns"] - root["start_ns"]) // max(1, len(calls))
    for index, call in enumerate(calls):
        yield {
            "span_id": new_span_id(),
            "parent_span_id": root["span_id"],
            "name": call["name"],
            "start_ns": root["start_ns"] + index * step_ns,
            "end_ns": root["start_ns"] + (index + 1) * step_ns,
            "status": "ok",
            "attributes": {
                attrs.TYPE: "tool",
                attrs.TOOL_NAME: call["name"],
                attrs.INPUT: to_json(call["args"]),
                attrs.OUTPUT: to_json(call["result"]),
            },
        }

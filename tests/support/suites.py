"""A suite's experiments as plain documents."""

from evalfleet_core.analysis.scores import ScoreSpec
from evalfleet_core.analysis.summary import summarize
from evalfleet_core.gates.findings import CaseSide, FindingsBuilder
from evalfleet_core.gates.verdict import judge
from evalfleet_core.model.experiments import PublicExperiment
from evalfleet_core.model.scale import USUAL_SCALE
from evalfleet_core.suites.leaderboard import leaderboard
from evalfleet_core.suites.verdict import suite_verdict
from evalfleet_core.traces.model_calls import no_usage


class Arm:
    """An experiment with one value of the score `right` for each case, each of which cost `cost_usd`."""

    def __init__(self, model, values, cost_usd=None, *, name="shop", scale=USUAL_SCALE, gates=(), **changes):
        usage = no_usage() if cost_usd is None else no_usage() | {"llm_calls": 1, "cost_usd": cost_usd}
        self.scores = {"right": ScoreSpec("right", scale)}
        common = {"outcome": "ok", "scorer_errors": {}, "error": None, "duration_s": 2.0, "usage": usage}
        self.results = [
            {**common, "case_id": f"c{n}", "trial": 0, "scores": {"right": value}}
            for n, value in enumerate(values)
        ]
        self.experiment = {
            **dict.fromkeys(PublicExperiment.__annotations__),
            "experiment_id": f"experiment_{name}_{model}",
            "suite_id": "suite_1",
            "name": name,
            "status": "completed",
            "driver": "embedded",
            "pause_kind": None,
            "started_at": 0,
            "config": {"model": model},
            "plan": {"trials": 1, "code": {}, "set_keys": ["model"], "sweep_keys": ["model"]},
            "summary": summarize([(one["case_id"], one) for one in self.results], self.scores),
            "progress": {"done": len(values), "total": len(values)},
            "tally": {"scores": {}},
            **changes,
        }
        if self.experiment["status"] == "completed":
            self.experiment["verdict"] = judge(self.experiment, dict(gates), None).verdict


def right(count, of=100):
    return [1.0] * count + [0.0] * (of - count)


def board_of(*arms):
    by_id = {arm.experiment["experiment_id"]: arm for arm in arms}

    def pairs_of(best, other):
        builder = FindingsBuilder(by_id[best].scores, by_id[other].scores)
        for one, two in zip(by_id[best].results, by_id[other].results, strict=False):
            builder.add(one["case_id"], CaseSide([one], None), CaseSide([two], None))
        return builder.scores

    return leaderboard([arm.experiment for arm in arms], pairs_of)


def suite_of(*arms, status="completed"):
    members = [arm.experiment for arm in arms]
    return {
        "suite_id": "suite_1",
        "status": status,
        "verdict": suite_verdict(members),
        "experiments": members,
    }

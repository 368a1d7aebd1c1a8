"""A suite's verdict. It only gathers its experiments' stored verdicts, so the two cannot disagree.

False alarms are controlled before that, by the `alarm_share` that each experiment pins.
"""

from collections.abc import Sequence

from evalfleet_core.model.experiments import PublicExperiment
from evalfleet_core.model.verdict import Verdict, VerdictResult
from evalfleet_core.suites.arms import member_label

_WORST_FIRST: tuple[VerdictResult, ...] = ("error", "regression", "pass")


class SuiteVerdict(Verdict):
    """The worst of the experiments' verdicts. The `baseline` and the limits' `gates` are only in those."""

    failing: list[str]
    """The ids of the experiments that did not pass."""


def suite_verdict(members: Sequence[PublicExperiment]) -> SuiteVerdict | None:
    """Return the verdict once every experiment has ended. One that failed makes it an `error`."""
    if not members or any(member["status"] == "running" for member in members):
        return None
    own = [(member, member["verdict"] or _without_verdict(member)) for member in members]
    return {
        "result": min((verdict["result"] for _, verdict in own), key=_WORST_FIRST.index),
        "reasons": [f"{member_label(one)}: {text}" for one, verdict in own for text in verdict["reasons"]],
        "baseline": None,
        "compared_cases": sum(verdict["compared_cases"] for _, verdict in own),
        "failed": list(dict.fromkeys(gate for _, verdict in own for gate in verdict["failed"])),
        "warnings": _warnings(members),
        "gates": [],
        "failing": [one["experiment_id"] for one, verdict in own if verdict["result"] != "pass"],
    }


def _without_verdict(member: PublicExperiment) -> Verdict:
    failure = member["failure"]
    reason = f"It failed, so it has no verdict. {failure['reason']}" if failure else "It has no results."
    return Verdict(
        result="error", reasons=[reason], baseline=None, compared_cases=0, failed=[], warnings=[], gates=[]
    )


def _warnings(members: Sequence[PublicExperiment]) -> list[str]:
    """Return each warning once, after the experiments that have it."""
    labels: dict[str, list[str]] = {}
    for member in members:
        for text in member["verdict"]["warnings"] if member["verdict"] else ():
            labels.setdefault(text, []).append(member_label(member))
    return [
        f"{'Every experiment' if len(own) == len(members) > 1 else '; '.join(own)}: {text}"
        for text, own in labels.items()
    ]

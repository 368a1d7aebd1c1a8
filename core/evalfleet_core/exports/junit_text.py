"""JUnit XML for a CI system: a `testsuite` for each experiment, with a test case for each trial."""

import json
import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import UTC, datetime
from html import escape
from itertools import islice
from typing import IO, Any, NamedTuple

from evalfleet_core.analysis.summary import summary_of
from evalfleet_core.base.figures import document, spelled
from evalfleet_core.exports.members import Member
from evalfleet_core.model.experiments import Experiment
from evalfleet_core.model.results import Result
from evalfleet_core.model.scale import USUAL_SCALE, Scale
from evalfleet_core.model.verdict import Verdict
from evalfleet_core.suites.arms import member_label
from evalfleet_core.wording import compared

MAX_BYTES = 29_000_000
"""Of test cases. GitLab reads no file of 30 MB."""
_DETAILS_SHARE = 1 / 6
_BRIEF_CHARS = 100
_MESSAGE_CHARS = 500
_DETAIL_CHARS = 4000
_CHUNK_CHARS = 1 << 16
_IN_MEMORY_BYTES = 1 << 20


class _Problem(NamedTuple):
    """The `error`, `failure` or `skipped` element of a test case that did not pass."""

    element: str
    kind: str
    message: str
    details: str


class _Trial(NamedTuple):
    """A trial's test case, whole and without its details. `element` is that of its problem, or `passed`."""

    element: str
    whole: str
    brief: str

    @property
    def is_bad(self) -> bool:
        return self.element in ("error", "failure")


def write(experiment: Experiment, results: Iterable[Result]) -> Iterator[str]:
    return _write(experiment["name"], [_Section(experiment["name"], experiment, results)])


def write_suite(suite: Mapping[str, Any], members: Sequence[Member]) -> Iterator[str]:
    return _write(suite["suite_id"], [_Section(member_label(one), one, results) for one, results in members])


def _write(name: str, sections: Sequence["_Section"]) -> Iterator[str]:
    """Yield the XML. The counts come before the test cases, which therefore wait in a temporary file."""
    with _spool() as trials, _spool() as body:
        room = _Room()
        for section in sections:
            for trial in section.trials():
                room.expect(trial)
                trials.write(json.dumps(trial) + "\n")
        room.share_out()
        trials.seek(0)
        spooled = (_Trial(*json.loads(line)) for line in trials)
        sizes = [sum(map(body.write, section.test_cases(spooled, room))) for section in sections]
        counts = sum((section.counts for section in sections), Counter[str]())
        totals = _totals(_attribute(name), counts, sum(section.total_s for section in sections))
        yield f'<?xml version="1.0" encoding="UTF-8"?>\n<testsuites {totals}>\n'
        body.seek(0)
        for section, size in zip(sections, sizes, strict=True):
            yield section.head()
            for start in range(0, size, _CHUNK_CHARS):
                yield body.read(min(_CHUNK_CHARS, size - start))
            yield "  </testsuite>\n"
    yield "</testsuites>\n"


class _Section:
    """One experiment's `testsuite`. Read its `trials`, then its `test_cases`, and only then its `head`."""

    def __init__(self, name: str, experiment: Experiment, results: Iterable[Result]) -> None:
        self._name, self._experiment, self._results = _attribute(name), experiment, results
        self._result_count = 0
        self.counts: Counter[str] = Counter()
        self.total_s = 0.0

    def trials(self) -> Iterator[_Trial]:
        plan = self._experiment["plan"]
        repeated = plan is not None and plan["trials"] > 1
        scales = {name: Scale.of(stats) for name, stats in summary_of(self._experiment)["stats"].items()}
        for result in self._results:
            # CI systems merge test cases that share a name.
            name = result["case_id"] + (f" [trial {result['trial']}]" if repeated or result["trial"] else "")
            yield _trial(self._name, name, result["duration_s"], _problem(result, scales))
            self._result_count += 1
            self.total_s += result["duration_s"]

    def test_cases(self, spooled: Iterator[_Trial], room: "_Room") -> Iterator[str]:
        """Yield what there is room for of its own trials, which are next in `spooled`, and then its verdict."""
        left_out = Counter[str]()
        for trial in islice(spooled, self._result_count):
            text = room.fit(trial)
            (self.counts if text else left_out)[trial.element] += 1
            yield text
        message = "They are left out to keep this file under 30 MB. The CSV and JSON exports have them all."
        for element, number in sorted(left_out.items()):
            problem = None if element == "passed" else _Problem(element, "", message, "")
            yield self._extra(f"[{number:,} more: {element}]", problem)
        if problem := _without_verdict(self._experiment, self._result_count):
            yield self._extra("[the experiment completed]", problem)
        elif (verdict := self._experiment["verdict"]) and (problem := _failed_gates(verdict)):
            yield self._extra("[the verdict]", problem)

    def _extra(self, name: str, problem: _Problem | None) -> str:
        self.counts[problem.element if problem else "passed"] += 1
        return _test_case(self._name, name, 0, problem)

    def head(self) -> str:
        experiment, verdict = self._experiment, self._experiment["verdict"]
        started = datetime.fromtimestamp(experiment["started_at"], UTC)
        return (
            f"  <testsuite {_totals(self._name, self.counts, self.total_s)} "
            f'skipped="{self.counts["skipped"]}" timestamp="{started:%Y-%m-%dT%H:%M:%S}">\n'
            "    <properties>\n"
            f'      <property name="experiment_id" value="{_attribute(experiment["experiment_id"])}"/>\n'
            f'      <property name="status" value="{experiment["status"]}"/>\n'
            f"{_properties(verdict) if verdict else ''}"
            "    </properties>\n"
        )


def _totals(name: str, counts: Counter[str], total_s: float) -> str:
    return (
        f'name="{name}" tests="{counts.total()}" failures="{counts["failure"]}" '
        f'errors="{counts["error"]}" time="{total_s:.3f}"'
    )


class _Room:
    """The file's room. The first failures' details come first, then every failure, the passes, and more details."""

    def __init__(self) -> None:
        self._bytes = Counter[str]()

    def expect(self, trial: _Trial) -> None:
        brief_bytes = len(trial.brief.encode())
        self._bytes["bad" if trial.is_bad else "good"] += brief_bytes
        self._bytes["details"] += len(trial.whole.encode()) - brief_bytes

    def share_out(self) -> None:
        """Turn what is needed into what is given."""
        free = MAX_BYTES - min(self._bytes["details"], int(MAX_BYTES * _DETAILS_SHARE))
        bad = min(self._bytes["bad"], free)
        good = min(self._bytes["good"], free - bad)
        self._bytes = Counter(bad=bad, good=good, details=MAX_BYTES - bad - good)

    def fit(self, trial: _Trial) -> str:
        """Return as much of the test case as there is room for, which may be nothing."""
        brief_bytes = len(trial.brief.encode())
        if not self._take("bad" if trial.is_bad else "good", brief_bytes):
            return ""
        return trial.whole if self._take("details", len(trial.whole.encode()) - brief_bytes) else trial.brief

    def _take(self, share: str, size: int) -> bool:
        fits = size <= self._bytes[share]
        self._bytes[share] -= size * fits
        return fits


def _spool() -> IO[str]:
    return tempfile.SpooledTemporaryFile(_IN_MEMORY_BYTES, "w+", encoding="utf-8", newline="")


def _trial(suite: str, name: str, duration_s: float, problem: _Problem | None) -> _Trial:
    whole = _test_case(suite, name, duration_s, problem)
    if problem is None:
        return _Trial("passed", whole, whole)
    brief = problem._replace(message=_short(problem.message, _BRIEF_CHARS), details="")
    return _Trial(problem.element, whole, min(whole, _test_case(suite, name, duration_s, brief), key=len))


def _problem(result: Result, scales: Mapping[str, Scale]) -> _Problem | None:
    """Return why the trial is not a pass, or None if it is one."""
    if (outcome := result["outcome"]) != "ok":
        return _Problem("error", outcome, result["error"] or outcome, _details(result))
    if errors := result["scorer_errors"]:
        message = "; ".join(f"{name}: {error}" for name, error in errors.items())
        return _Problem("error", "scorer_error", message, _details(result))
    values = {name: value for name, value in result["scores"].items() if value is not None}
    if not values:
        return _Problem("skipped", "", "No scorer gave a score.", "")
    if short := [name for name, value in values.items() if scales.get(name, USUAL_SCALE).falls_short(value)]:
        message = ", ".join(f"{name} = {values[name]!r}" for name in short)
        return _Problem("failure", "score", message, _details(result))
    return None


def _failed_gates(verdict: Verdict) -> _Problem | None:
    """Return why the verdict is no pass, unless the trials with an error say it all."""
    if set(verdict["failed"]) <= {"errors"}:
        return None
    element = "failure" if verdict["result"] == "regression" else "error"
    return _Problem(element, verdict["result"], " ".join(verdict["reasons"]), compared(verdict))


def _properties(verdict: Verdict) -> str:
    values = {"verdict": verdict["result"], "baseline": verdict["baseline"] or ""}
    values["compared_cases"] = str(verdict["compared_cases"])
    if "of_sample" in verdict:
        values["stopped_early"] = "true"
    return "".join(
        f'      <property name="{name}" value="{_attribute(text)}"/>\n' for name, text in values.items()
    )


def _without_verdict(experiment: Experiment, result_count: int) -> _Problem | None:
    if experiment["status"] == "failed":
        reason = failure["reason"] if (failure := experiment["failure"]) else ""
        return _Problem("error", "failed", f"The experiment failed. {reason}".rstrip(), "")
    if experiment["status"] != "completed":
        extent = f"{result_count:,} of {max(result_count, experiment['progress']['total']):,} trials"
        return _Problem("error", "unfinished", f"The experiment is unfinished, at {extent}.", "")
    if not result_count:
        return _Problem("error", "empty", "The experiment has no results.", "")
    return None


def _details(result: Result) -> str:
    fields: Mapping[str, Any] = result
    lines = [
        f"{name}: {detail['comment']}"
        for name, detail in (result.get("score_details") or {}).items()
        if detail.get("comment")
    ]
    lines += [
        f"{name}: {document(fields.get(name), indent=None)}" for name in ("input", "expected", "output")
    ]
    if traceback := result.get("traceback"):
        lines.append(traceback)
    return "\n".join(_short(line, _DETAIL_CHARS) for line in lines)


def _test_case(suite: str, name: str, duration_s: float, problem: _Problem | None) -> str:
    head = f'    <testcase classname="{suite}" name="{_attribute(name)}" time="{duration_s:.3f}"'
    if problem is None:
        return f"{head}/>\n"
    element, message = problem.element, _short(problem.message, _MESSAGE_CHARS)
    kind = f' type="{problem.kind}"' if problem.kind else ""
    # Some CI systems show only the text, and others only the attribute.
    text = escape(_legal(f"{message}\n{problem.details}".rstrip(), multiline=True), quote=False)
    return f'{head}>\n      <{element}{kind} message="{_attribute(message)}">{text}</{element}>\n    </testcase>\n'


def _short(text: str, limit_chars: int) -> str:
    """Shorten text but keep both ends, since a traceback's cause is at its end."""
    return text if len(text) <= limit_chars else f"{text[: limit_chars // 2]} … {text[-limit_chars // 2 :]}"


def _attribute(text: str) -> str:
    return escape(_legal(text))


def _legal(text: str, *, multiline: bool = False) -> str:
    """Spell out the characters that XML 1.0 cannot hold, even as references."""
    return spelled(text, multiline=multiline).replace("\ufffe", r"\ufffe").replace("\uffff", r"\uffff")

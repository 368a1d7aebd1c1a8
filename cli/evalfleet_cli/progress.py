"""A run's progress on standard error: a live bar on a terminal, and periodic lines elsewhere."""

import time
from collections import defaultdict, deque
from collections.abc import Callable, Collection
from typing import TYPE_CHECKING

from evalfleet_cli.output import tell
from evalfleet_cli.render.text import paint
from evalfleet_core.base.figures import count, duration, safe, score
from evalfleet_core.model.experiments import Experiment, Progress, Stall
from evalfleet_core.suites.arms import arm_label, member_label
from evalfleet_core.suites.model import Suite
from evalfleet_core.wording import exclusion_notices, halts, waiting_for
from evalfleet_orchestrator.drive.loop import Stalls, Watcher

if TYPE_CHECKING:
    from evalfleet_cli.render.bar import Bar

_VERIFYING = "verifying traces"
_REPEAT_NOTICE_S = 60.0
_PACE_WINDOW_S = 300.0
_SIDES = {
    "baseline": "the baseline's code",
    "candidate": "this run's code",
    "mixture": "a mixture of the two",
}


class Pace:
    """The recent rate, so that neither work before a resume nor an old outage skews the time left."""

    def __init__(self) -> None:
        self._samples: deque[tuple[float, int]] = deque()
        self._now = 0.0

    def record(self, now: float, done: int) -> None:
        self._now = now
        if not self._samples or (done != self._samples[-1][1] and now - self._samples[-1][0] >= 1):
            self._samples.append((now, done))
        while len(self._samples) > 2 and now - self._samples[1][0] > _PACE_WINDOW_S:
            self._samples.popleft()

    def time_left_s(self, done: int, total: int) -> float | None:
        if len(self._samples) < 2:
            return None
        since, done_then = self._samples[0]
        return (total - done) * (self._now - since) / (done - done_then) if done > done_then else None


class ProgressWatcher(Watcher):
    """The orchestrator's watcher for a command, which tells a person how the run is going."""

    def __init__(self, resuming: bool, live: bool, clock: Callable[[], float] = time.monotonic) -> None:
        self._resuming = resuming
        self._live = live
        self._clock = clock
        self._bar: Bar | None = None
        self._pace = Pace()
        self._noticed: dict[str, float] = {}
        self._warned: set[str] = set()
        self._stalls = Stalls()
        self._started_at = self._printed_at = clock()
        self._suite: _SuiteProgress | None = None

    def started(self, experiment: Experiment) -> None:
        if experiment["status"] != "running":
            return
        self.close()
        self._pace, self._stalls = Pace(), Stalls()
        self._started_at = self._printed_at = self._clock()
        tell("\n".join(_opening_lines(experiment, self._resuming)))
        if self._live:
            from evalfleet_cli.render.bar import Bar

            self._bar = Bar(experiment["progress"], _figures(experiment, 0, "starting"))

    def suite_started(self, suite: Suite) -> None:
        self._suite = _SuiteProgress(suite)
        self._started_at = self._printed_at = self._clock()
        tell("\n".join(_suite_opening_lines(suite, self._resuming)))
        if self._live:
            from evalfleet_cli.render.bar import Bar

            self._bar = Bar(self._suite.progress, self._suite.rows(None))

    def advanced(self, experiment: Experiment, running: int, stall: Stall | None) -> None:
        on_fleet = experiment["driver"] == "fleet" and experiment["status"] == "running"
        excluded = exclusion_notices(experiment["excluded_workers"]) if on_fleet else []
        about = f"{experiment['name']}: " if self._suite else ""
        for warning in (about + text for text in (*cost_warnings(experiment), *excluded)):
            if warning not in self._warned:
                self._warned.add(warning)
                self.notice(warning)
        now = self._clock()
        if self._suite:
            self._advance_suite(self._suite, experiment, running, stall, now)
        elif experiment["status"] == "running":
            self._pace.record(now, experiment["progress"]["done"])
            activity = self._activity(
                experiment, stall, self._stalls.lasting(stall, running, now), self._pace
            )
            self._show(experiment["progress"], _figures(experiment, running, activity), " | ", now)

    def drawing(self, batch: Experiment) -> None:
        if batch["experiment_id"] not in self._warned and (plan := batch["plan"]):
            self._warned.add(batch["experiment_id"])
            total, on = batch["progress"]["total"], _SIDES[plan["fresh"]["side"]]
            size = f"{count(total // plan['trials'], 'case')} again, in {count(total, 'fresh trial')}"
            self._print(paint(f"{safe(batch['name'])}: running {size} on {on}", "quiet"))

    def _advance_suite(
        self, suite: "_SuiteProgress", experiment: Experiment, running: int, stall: Stall | None, now: float
    ) -> None:
        lasting = suite.stalls[experiment["experiment_id"]].lasting(stall, running, now)
        if last_line := suite.note(experiment, running, self._activity(experiment, stall, lasting, None)):
            self._print(last_line)
        progress = suite.progress
        self._pace.record(now, progress["done"])
        left_s = None if halts(stall) else self._pace.time_left_s(progress["done"], progress["total"])
        self._show(progress, suite.rows(left_s), "\n  ", now)

    def _activity(
        self, experiment: Experiment, stall: Stall | None, lasting: Stall | None, pace: Pace | None
    ) -> str:
        """Say what the experiment is doing, and give notice of a stall that lasts."""
        if lasting and halts(lasting) and lasting["kind"] != "no_registry":  # The loop has told of that one.
            self.notice(f"{lasting['message'].rstrip('.')}. The run waits meanwhile.")
        going = [] if halts(lasting) else [_activity(experiment, None if halts(stall) else pace)]
        return ", ".join(filter(None, [*going, lasting and waiting_for(lasting)]))

    def _show(self, progress: Progress, rows: list[list[str]], between: str, now: float) -> None:
        if self._bar:
            self._bar.shown = progress, rows
        elif now - self._printed_at >= min(60, max(5, (now - self._started_at) / 10)):
            self._printed_at = now
            tell(between.join(", ".join(row) for row in rows if row))

    def _print(self, line: str) -> None:
        (self._bar.print if self._bar else tell)(line)

    def notice(self, text: str) -> None:
        now = self._clock()
        self._noticed = {said: at for said, at in self._noticed.items() if now - at < _REPEAT_NOTICE_S}
        if text not in self._noticed:
            self._noticed[text] = now
            self._print(paint(safe(text, multiline=True), "warning"))

    def close(self) -> None:
        if self._bar:
            self._bar.close()
            self._bar = None


class _SuiteProgress:
    """A suite's experiments: a row for each that is under way, and a last line for each that stops."""

    def __init__(self, suite: Suite) -> None:
        self._members = {member["experiment_id"]: member for member in suite["experiments"]}
        self._under_way: dict[str, list[str]] = {}
        self._stopped: set[str] = set()
        self.stalls: defaultdict[str, Stalls] = defaultdict(Stalls)

    @property
    def progress(self) -> Progress:
        return _in_all(self._members.values())

    def note(self, experiment: Experiment, running: int, activity: str) -> str | None:
        """Take an experiment's state. Return its last line, if it has just stopped."""
        experiment_id, label = experiment["experiment_id"], safe(member_label(experiment), 80)
        if experiment_id in self._members:
            self._members[experiment_id] = experiment
        elif (source := experiment["plan"] and experiment["plan"].get("source")) and not source[
            "calls_agent"
        ]:
            label = f"The baseline of {label}"
        is_going = experiment["status"] == "running" and (experiment["paused"] is None or running)
        counts, scores = _figures(experiment, running, activity if is_going else "")
        row = [f"{paint(label, 'strong')}: {counts[0]}", *counts[1:], *scores]
        if is_going:
            if running or activity or experiment["progress"]["done"]:  # Or its trials only wait in the queue.
                self._under_way[experiment_id] = row
            self._stopped.discard(experiment_id)
            return None
        self._under_way.pop(experiment_id, None)
        if experiment_id in self._stopped:
            return None
        self._stopped.add(experiment_id)
        return ", ".join([*row, _how_it_stopped(experiment)])

    def rows(self, left_s: float | None) -> list[list[str]]:
        progress, members = self.progress, self._members.values()
        ended = sum(member["status"] != "running" for member in members)
        whole = [
            f"{ended:,}/{len(members):,} experiments",
            f"{progress['done']:,}/{progress['total']:,} trials",
        ]
        left = [f"about {duration(max(left_s, 1))} left"] if left_s else []
        return [whole + left, *self._under_way.values()]


def _how_it_stopped(experiment: Experiment) -> str:
    if failure := experiment["failure"]:
        return paint("failed: " + safe(failure["reason"].partition("\n")[0], 200), "bad")
    if experiment["paused"] is not None:
        return paint(f"paused: {safe(experiment['paused'], 200)}", "warning")
    result = experiment["verdict"]["result"] if experiment["verdict"] else "completed"
    return paint(result, "bad" if result in ("error", "regression") else "good")


def _in_all(members: Collection[Experiment]) -> Progress:
    each = [member["progress"] for member in members]
    return {"done": sum(one["done"] for one in each), "total": sum(one["total"] for one in each)}


def _suite_opening_lines(suite: Suite, resuming: bool) -> list[str]:
    members = suite["experiments"]
    progress, evals = _in_all(members), len({member["name"] for member in members})
    shape, size = count(len(members), "experiment"), count(progress["total"], "trial")
    if (arms := len(set(map(arm_label, members)))) > 1:
        shape += f" ({count(evals, 'eval')} by {arms:,} arms)"
    named = paint(f"({safe(suite['suite_id'])})", "quiet")
    if resuming:
        opening = f"Resuming a suite of {shape}: {progress['done']:,} of {size} done {named}"
        return [opening, "Using the pinned code. Later edits have no effect."]
    return [f"Running a suite of {shape}: {size} {named}"]


def _opening_lines(experiment: Experiment, resuming: bool) -> list[str]:
    done, total = experiment["progress"]["done"], experiment["progress"]["total"]
    plan, size = experiment["plan"], count(total, "trial")
    if resuming or done:
        size = f"{done:,} of {size} done"
    elif plan and plan["trials"] > 1:
        size += f" of {count(total // plan['trials'], 'case')}"
    name, experiment_id = paint(safe(experiment["name"]), "strong"), safe(experiment["experiment_id"])
    lines = [f"{'Resuming' if resuming else 'Running'} {name}: {size} {paint(f'({experiment_id})', 'quiet')}"]
    if resuming and plan and (code := plan["code"]):
        pinned = safe(f"{code['eval_file']}, snapshot {code['digest'][:12]}")
        lines.append(f"Using the pinned code ({pinned}). Later edits have no effect.")
    return lines


def _activity(experiment: Experiment, pace: Pace | None) -> str:
    done, total = experiment["progress"]["done"], experiment["progress"]["total"]
    if experiment["paused"]:
        return "pausing"
    if done >= total:
        return _VERIFYING
    left_s = pace.time_left_s(done, total) if pace else None
    return "" if left_s is None else f"about {duration(max(left_s, 1))} left"


def _figures(experiment: Experiment, running: int, activity: str) -> list[list[str]]:
    """Return two rows: the counts of trials, and the running scores."""
    done, total, tally = experiment["progress"]["done"], experiment["progress"]["total"], experiment["tally"]
    if running and done == total:
        activity = activity.replace(_VERIFYING, "confirming")
    failed = sum(number for outcome, number in tally["outcomes"].items() if outcome != "ok")
    counts = [
        f"{done:,}/{total:,} trials ({done * 100 // max(total, 1)}%)",
        paint(count(failed, "error"), "bad") if failed else "0 errors",
        paint(count(tally["scorer_errors"], "scorer error"), "bad") if tally["scorer_errors"] else "",
        f"{running:,} running" if running else "",
        activity,
    ]
    scores = [f"{safe(name, 40)} {paint(score(value), 'strong')}" for name, value in tally["scores"].items()]
    return [list(filter(None, counts)), scores]


def cost_warnings(experiment: Experiment) -> list[str]:
    """Say why the cost so far may be more than is known."""
    tally = experiment["tally"]
    warnings = [_unpriced_warning(model, experiment) for model in tally.get("unpriced", ())]
    if (
        experiment.get("max_cost_usd")
        and tally["outcomes"].get("ok")
        and not (warnings or tally.get("cost_usd"))
    ):
        warnings.append(
            "No cost has been seen so far, so --max-cost limits nothing. "
            "Report a model call that is not made over HTTP with record_usage()."
        )
    return warnings


def _unpriced_warning(model: str, experiment: Experiment) -> str:
    warning = (
        f"The cost of {model} is unknown, and counts toward no total. "
        "It has no known price (give one with Eval(prices=...)), or a call to it reported no tokens."
    )
    if experiment.get("max_cost_usd") is not None:
        warning += " --max-cost cannot limit it."
    if (plan := experiment["plan"]) and plan.get("budgets_cost"):
        warning += " Budget(max_cost_usd=...) cannot limit it."
    if plan and "max_total_cost_usd" in plan.get("gates", {}):
        warning += " The --max-total-cost gate will fail."
    return warning

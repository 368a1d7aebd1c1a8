"""A run's progress on standard error: a live bar on a terminal, and periodic lines elsewhere."""

import time
from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING

from evalfleet_cli.output import tell
from evalfleet_cli.render.exclusions import exclusion_notices
from evalfleet_cli.render.text import paint
from evalfleet_core.base.figures import count, duration, safe, score
from evalfleet_core.model.experiments import Experiment, Stall
from evalfleet_core.wording import halts, waiting_for
from evalfleet_orchestrator.drive.loop import Stalls, Watcher

if TYPE_CHECKING:
    from evalfleet_cli.render.bar import Bar

_REPEAT_NOTICE_S = 60.0
_PACE_WINDOW_S = 300.0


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

    def advanced(self, experiment: Experiment, running: int, stall: Stall | None) -> None:
        on_fleet = experiment["driver"] == "fleet" and experiment["status"] == "running"
        excluded = exclusion_notices(experiment["excluded_workers"]) if on_fleet else []
        for warning in (*cost_warnings(experiment), *excluded):
            if warning not in self._warned:
                self._warned.add(warning)
                self.notice(warning)
        if experiment["status"] != "running":
            return
        now = self._clock()
        self._pace.record(now, experiment["progress"]["done"])
        lasting = self._stalls.lasting(stall, running, now)
        if lasting and halts(lasting) and lasting["kind"] != "no_registry":  # The loop has told of that one.
            self.notice(f"{lasting['message'].rstrip('.')}. The run waits meanwhile.")
        going = [] if halts(lasting) else [_activity(experiment, None if halts(stall) else self._pace)]
        activity = ", ".join(filter(None, [*going, lasting and waiting_for(lasting)]))
        figures = _figures(experiment, running, activity)
        if self._bar:
            self._bar.shown = experiment["progress"], figures
        elif now - self._printed_at >= min(60, max(5, (now - self._started_at) / 10)):
            self._printed_at = now
            tell(" | ".join(", ".join(row) for row in figures if row))

    def notice(self, text: str) -> None:
        now = self._clock()
        self._noticed = {said: at for said, at in self._noticed.items() if now - at < _REPEAT_NOTICE_S}
        if text not in self._noticed:
            self._noticed[text] = now
            (self._bar.print if self._bar else tell)(paint(safe(text, multiline=True), "warning"))

    def close(self) -> None:
        if self._bar:
            self._bar.close()
            self._bar = None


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
        return "verifying traces"
    left_s = pace.time_left_s(done, total) if pace else None
    return "" if left_s is None else f"about {duration(max(left_s, 1))} left"


def _figures(experiment: Experiment, running: int, activity: str) -> list[list[str]]:
    """Return two rows: the counts of trials, and the running scores."""
    done, total, tally = experiment["progress"]["done"], experiment["progress"]["total"], experiment["tally"]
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

"""What to say about an experiment while it runs."""

from __future__ import annotations

from collections import deque
from typing import TYPE_CHECKING, NamedTuple

from evalfleet_cli.render.text import count, duration, paint, safe, score

if TYPE_CHECKING:
    from evalfleet_core.model.experiments import Experiment, Tally

_PACE_WINDOW_S = 300.0


class Moment(NamedTuple):
    experiment: Experiment
    running: int
    activity: str


class Pace:
    """The recent rate, so that neither work before a resume nor an old outage skews the time left."""

    def __init__(self) -> None:
        self._marks: deque[tuple[float, int]] = deque()
        self._now = 0.0

    def record(self, now: float, done: int) -> None:
        self._now = now
        if not self._marks or (done != self._marks[-1][1] and now - self._marks[-1][0] >= 1):
            self._marks.append((now, done))
        while len(self._marks) > 2 and now - self._marks[1][0] > _PACE_WINDOW_S:
            self._marks.popleft()

    def time_left_s(self, done: int, total: int) -> float | None:
        if len(self._marks) < 2:
            return None
        since, done_then = self._marks[0]
        return (total - done) * (self._now - since) / (done - done_then) if done > done_then else None


def opening_lines(experiment: Experiment, resuming: bool) -> list[str]:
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


def activity(experiment: Experiment, pace: Pace, deserted: bool) -> str:
    done, total = experiment["progress"]["done"], experiment["progress"]["total"]
    if deserted:
        return "waiting for workers"
    if experiment["paused"]:
        return "pausing"
    if done >= total:
        return "verifying traces"
    left_s = pace.time_left_s(done, total)
    return "" if left_s is None else f"about {duration(max(left_s, 1))} left"


def counts(moment: Moment) -> list[str]:
    progress, tally = moment.experiment["progress"], moment.experiment["tally"]
    done, total = progress["done"], progress["total"]
    parts = [f"{done:,}/{total:,} trials ({done * 100 // max(total, 1)}%)", *_errors(tally)]
    if moment.running:
        parts.append(f"{moment.running:,} running")
    return [*parts, moment.activity] if moment.activity else parts


def running_scores(tally: Tally) -> list[str]:
    return [f"{safe(name, 40)} {paint(score(value), 'strong')}" for name, value in tally["scores"].items()]


def progress_line(moment: Moment) -> str:
    scores = ", ".join(running_scores(moment.experiment["tally"]))
    return " | ".join(filter(None, [", ".join(counts(moment)), scores]))


def _errors(tally: Tally) -> list[str]:
    failed = sum(number for outcome, number in tally["outcomes"].items() if outcome != "ok")
    parts = [paint(count(failed, "error"), "bad") if failed else "0 errors"]
    if tally["scorer_errors"]:
        parts.append(paint(count(tally["scorer_errors"], "scorer error"), "bad"))
    return parts

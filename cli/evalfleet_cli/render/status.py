"""What `evalfleet status` prints."""

from evalfleet_cli.render.text import command, facts, paint, paragraphs, titled
from evalfleet_core.base.figures import count, duration, safe
from evalfleet_core.model.status import ExperimentStatus, FleetStatus
from evalfleet_core.wording import exclusion_notices, is_awaited, lacks, outlook, rate, stall_notices

_WORKERS_SHOWN = 20


def status_lines(status: FleetStatus) -> list[str]:
    totals = {
        "Orchestrators": f"{status['orchestrators']:,}",
        "Workers": f"{len(status['workers']):,}",
        "Slots in use": f"{status['slots_in_use']:,} of {status['slots']:,}",
        "Queued": count(status["queued"], "trial"),
        "Throughput": rate(status["trials_per_s"]),
    }
    lacking = missing(status) if is_awaited(status) else []
    lacking += [paint(safe(notice, 300), "warning") for notice in stall_notices(status)]
    return facts(totals) + paragraphs(
        _experiments(status), _workers(status), _slowest(status), _excluded(status), lacking
    )


def missing(status: FleetStatus) -> list[str]:
    return [f"{paint(one.warning, 'warning')}{one.advice} {command(one.command)}" for one in lacks(status)]


def _experiments(status: FleetStatus) -> list[str]:
    rows = [
        [
            safe(one["experiment_id"]),
            paint(safe(one["name"], 40), "strong"),
            f"{one['progress']['done']:,}/{one['progress']['total']:,}",
            f"{one['errors']:,}",
            f"{one['running']:,}",
            f"{one['queued']:,}",
            rate(one["trials_per_s"]),
            _outlook(one),
        ]
        for one in status["experiments"]
    ]
    titles = "Experiment", "Name", "Trials", "Errors", "Running", "Queued", "Throughput", "Time left"
    return titled(titles, rows, right={2, 3, 4, 5, 6}) or ["No experiment is running."]


def _outlook(one: ExperimentStatus) -> str:
    words, stalled = outlook(one)
    return paint(words, "warning") if stalled else words


def _workers(status: FleetStatus) -> list[str]:
    rows = [
        [
            safe(worker["worker_id"], 80),
            safe(worker["version"], 20),
            f"{worker['slots_in_use']:,} " + (f"of {worker['slots']:,}" if worker["slots"] else "(leaving)"),
            f"{duration(worker['silent_s'])} ago",
        ]
        for worker in status["workers"]
    ]
    lines = titled(("Worker", "Version", "Slots in use", "Heard"), rows[:_WORKERS_SHOWN], right={2, 3})
    more = len(rows) - _WORKERS_SHOWN
    return [*lines, f"and {more:,} more, which --json lists"] if more > 0 else lines


def _excluded(status: FleetStatus) -> list[str]:
    return [
        paint(notice, "warning")
        for one in status["experiments"]
        for notice in exclusion_notices(one["excluded_workers"], f"{safe(one['experiment_id'])}'s")
    ]


def _slowest(status: FleetStatus) -> list[str]:
    names = {one["experiment_id"]: one["name"] for one in status["experiments"]}
    rows = [
        [
            safe(trial["case_id"], 60),
            safe(names.get(trial["experiment_id"], trial["experiment_id"]), 40),
            str(trial["trial"]),
            str(trial["attempt"]),
            duration(trial["running_s"]),
            safe(trial["worker_id"], 80),
        ]
        for trial in status["slowest"]
    ]
    return titled(("Slowest running", "Name", "Trial", "Attempt", "For", "Worker"), rows, right={2, 3, 4})

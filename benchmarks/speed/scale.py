"""Large runs of lazily made cases: memory, time per trial, resuming and finalizing."""

import time
from typing import NamedTuple

from benchmarks.speed.figures import Figure
from benchmarks.speed.meters import MemoryWatch, Stopwatch
from benchmarks.speed.rigs import MODES, PATIENCE_S, STANDING, Rig
from tests.support import wait_until

_SLOTS = 128


class Night(NamedTuple):
    trial_ms: float
    resume_s: float
    finalizing_share: float
    wall_s: float
    early_mb: dict
    """Peaks by the time that a tenth was done."""
    peaks_mb: dict


def growth(small=10_000, large=100_000, modes=MODES):
    for mode in modes:
        nights = []
        for trials in (small, large):
            with Rig(mode, _SLOTS) as rig:
                nights.append(_night(rig, trials))
                stored = rig.stored_bytes() / trials
        before, after = nights
        steps = f"{small:,} to {large:,} trials, {mode}"
        for role in sorted(before.peaks_mb.keys() & after.peaks_mb.keys()):
            peak_mb = after.peaks_mb[role]
            yield Figure(f"Peak memory (MB) at {large:,} trials, {mode}: {role}", peak_mb)
            yield Figure(f"Growth in memory, {steps}: {role}", peak_mb / before.peaks_mb[role], at_most=1.25)
        yield Figure(f"Growth in time per trial, {steps}", after.trial_ms / before.trial_ms, at_most=1.2)
        yield Figure(f"Time per trial (ms) at {large:,} trials, {mode}", after.trial_ms)
        yield Figure(f"Finalizing's share of the CPU, {mode}", after.finalizing_share, at_most=0.15)
        yield Figure(f"First agent start (s) on resuming at 99%, {mode}", after.resume_s, at_most=5)
        yield Figure(f"Bytes stored per trial, {mode}", stored)


def million(trials=1_000_000):
    """On two workers, one of which is killed a third of the way through and started again."""
    with Rig(STANDING, _SLOTS, workers=2) as rig:
        night = _night(rig, trials, kill_worker_at=trials // 3)
        yield Figure(f"{trials:,} trials, start to verdict (s)", night.wall_s)
        yield Figure("Agent runs that were repeated", rig.agent_runs() - trials)
        yield Figure("Finalizing's share of the CPU", night.finalizing_share)
        yield Figure("First agent start (s) on resuming at 99%", night.resume_s)
        yield Figure("Bytes stored per trial", rig.stored_bytes() / trials)
        for role, peak_mb in sorted(night.peaks_mb.items()):
            if role in night.early_mb:
                yield Figure(f"Peak memory (MB) after a tenth: {role}", night.early_mb[role])
            yield Figure(f"Peak memory (MB) at the end: {role}", peak_mb)
        yield from _reading(rig, trials)


def _night(rig, trials, kill_worker_at=None):
    """Run 99% of the trials, kill the command and the workers, and resume."""
    held_from = trials - trials // 100
    loader_status = rig.folder / "loader-status"
    rig.prepare(trials, diary=True, hold_from=held_from, loader_status=str(loader_status))
    with MemoryWatch() as memory:
        with Stopwatch() as running:
            command = rig.start()
            _until_run(rig, command, trials // 10)
            memory.note("loader", loader_status)
            early_mb = memory.peaks_mb.copy()
            if kill_worker_at:
                _until_run(rig, command, kill_worker_at)
                rig.fleet.workers[0].restart()
            _until_run(rig, command, held_from)
        wait_until(lambda: _done(rig) == held_from, "the results to be stored", interval_s=0.5)
        workers = rig.fleet.workers if rig.fleet else []
        for process in (command, *workers):
            process.kill()
        rig.gate.touch()
        earlier_runs = rig.agent_runs()
        with Stopwatch() as resuming:
            for worker in workers:
                worker.start()
            command = rig.start("resume", "latest")
            _until_run(rig, command, earlier_runs + trials - held_from)
        with Stopwatch() as finalizing:
            rig.finish(command)
    return Night(
        running.wall_s / held_from * 1000,
        min(rig.spans_s(skip=earlier_runs))[0] - resuming.started_at,
        finalizing.cpu_s / (running.cpu_s + resuming.cpu_s + finalizing.cpu_s),
        time.time() - running.started_at,
        early_mb,
        memory.peaks_mb,
    )


def _until_run(rig, command, runs):
    command.wait_until(lambda: rig.agent_runs() >= runs, f"{runs} agent runs", timeout_s=PATIENCE_S)


def _done(rig):
    return rig.project.json("status")["experiments"][0]["progress"]["done"]


def _reading(rig, trials):
    exported = rig.folder / "results.jsonl"
    answers = {}
    for name, *args in (
        ("show", "latest", "--json"),
        ("export", "latest", "--output", exported),
        ("compare", "latest", "latest", "--json"),
    ):
        with MemoryWatch() as memory, Stopwatch() as watch:
            answers[name] = rig.project.run(name, *args, timeout_s=PATIENCE_S)
        yield Figure(f"`{name}` (s)", watch.wall_s)
        for role in sorted(memory.peaks_mb.keys() & {name, "registry"}):
            yield Figure(f"Peak memory (MB) in `{name}`: {role}", memory.peaks_mb[role])
    assert answers["show"].json["summary"]["outcomes"] == {"ok": trials}
    with exported.open("rb") as lines:
        assert sum(1 for _ in lines) == trials
    assert [score["pairs"] for score in answers["compare"].json["scores"].values()] == [trials] * 3

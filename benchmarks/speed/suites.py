"""A suite: how busy it keeps the slots between its experiments, and its memory against their number."""

from contextlib import suppress

import psutil

from benchmarks.speed.figures import Figure
from benchmarks.speed.rigs import MODES, PATIENCE_S, Rig
from tests.support import wait_until


def suite(experiments=15, cases=200, slots=64, latency_s=0.4, modes=MODES):
    """Log-normal durations, so each experiment has stragglers. Work is waiting until the last agent starts."""
    for mode in modes:
        with Rig(mode, slots) as rig:
            _finish(
                _start(rig, experiments, cases, diary=True, latency_s=latency_s, spread=1.2),
                experiments,
                cases,
            )
            spans_s = rig.spans_s()
        assert len(spans_s) == experiments * cases, f"The agent ran {len(spans_s)} times."
        first, last = min(spans_s)[0], max(spans_s)[0]
        busy = sum(min(end, last) - start for start, end in spans_s) / (last - first) / slots
        yield Figure(f"Slots busy in a suite of {experiments} experiments, {mode}", busy, at_least=0.9)


def suite_memory(counts=(15, 150), cases=50, slots=16, latency_s=0.1, modes=MODES):
    """The highest sum over the command, the worker and the runners. Shared pages count once."""
    for mode in modes:
        peaks_mb = {count: _peak_mb(mode, count, cases, slots, latency_s) for count in counts}
        for count, peak_mb in peaks_mb.items():
            yield Figure(f"Peak memory (MB) of a suite of {count} experiments, {mode}", peak_mb)
        growth = peaks_mb[counts[-1]] / peaks_mb[counts[0]]
        yield Figure(f"Memory of {counts[-1]} experiments against {counts[0]}, {mode}", growth, at_most=1.2)


def _peak_mb(mode, experiments, cases, slots, latency_s):
    with Rig(mode, slots) as rig:
        command, samples = _start(rig, experiments, cases, latency_s=latency_s), []

        def has_ended():
            samples.append(_size_mb([command, *(rig.fleet.workers if rig.fleet else ())]))
            return not command.running

        wait_until(has_ended, "the suite", timeout_s=PATIENCE_S, interval_s=0.25)
        _finish(command, experiments, cases)
    return max(samples)


def _size_mb(leaders):
    size = 0
    for process in (one for leader in leaders for one in leader.family()):
        with suppress(psutil.NoSuchProcess):
            size += process.memory_full_info().pss
    return size / 2**20


def _start(rig, experiments, cases, **knobs):
    rig.prepare(cases, **knobs)
    return rig.start("run", "on_evalfleet.py", "--sweep", f"arm={','.join(map(str, range(experiments)))}")


def _finish(command, experiments, cases):
    ended = command.wait(PATIENCE_S).expect(0).json["experiments"]
    scores = [list(one["summary"]["scores"].values()) for one in ended]
    assert scores == [[{"mean": 1, "count": cases}] * 3] * experiments, scores

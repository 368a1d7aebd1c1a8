"""How busy the slots are kept, by the agent's own clock."""

import math

from benchmarks.speed.figures import Figure
from benchmarks.speed.rigs import MODES, STANDING, Rig


def makespan(cases=2000, slots=128, latency_s=0.5, modes=MODES):
    """A free slot waits for the request that stores its result and claims the next, so any delay shows here."""
    for mode in modes:
        ratio = _length_s(_spans_s(mode, slots, 1, cases, latency_s)) / (math.ceil(cases / slots) * latency_s)
        yield Figure(f"{cases:,} cases of {latency_s} s against the ideal, {mode}", ratio, at_most=1.2)


def tail(cases=2000, slots=128, latency_s=0.4, modes=MODES):
    """Log-normal durations around a median of `latency_s`. Work is waiting until the last agent starts."""
    for mode in modes:
        spans_s = _spans_s(mode, slots, 1, cases, latency_s, spread=1.2)
        first, last = min(spans_s)[0], max(spans_s)[0]
        busy_s = sum(min(end, last) - start for start, end in spans_s)
        yield Figure(
            f"Slots busy on long-tailed cases, {mode}", busy_s / (last - first) / slots, at_least=0.9
        )


def workers(counts=(1, 2, 4, 8), slots=32, latency_s=2, waves=8):
    """Each worker is given as much work as the first, so linear growth would keep the time the same."""
    took_s = {n: _length_s(_spans_s(STANDING, slots, n, n * slots * waves, latency_s)) for n in counts}
    for n in counts[1:]:
        yield Figure(f"Share of linear, {n} workers of {slots} slots", took_s[1] / took_s[n], at_least=0.9)
    yield Figure(f"Share of the ideal, 1 worker of {slots} slots", waves * latency_s / took_s[1])


def _spans_s(mode, slots, workers, cases, latency_s, **knobs):
    with Rig(mode, slots, workers) as rig:
        rig.run(cases, diary=True, latency_s=latency_s, **knobs)
        spans_s = rig.spans_s()
    assert len(spans_s) == cases, f"The agent ran {len(spans_s)} times for {cases} cases."
    return spans_s


def _length_s(spans_s):
    return max(end for _, end in spans_s) - min(spans_s)[0]

"""How busy the slots are kept when PostgreSQL is not next door."""

from benchmarks.speed.figures import Figure
from benchmarks.speed.rigs import STANDING, Rig

_TARGETS = {0: None, 10: 0.93, 75: 0.8}


def distance(waves=12, workers=2, slots=16, latency_s=2, targets=_TARGETS):
    """A relay adds the delay. Work is waiting until the last agent starts, and the first wave's start is left out."""
    for delay_ms, target in targets.items():
        with Rig(STANDING, slots, workers, store_delay_s=delay_ms / 1000) as rig:
            rig.run(waves * workers * slots, diary=True, latency_s=latency_s, spread=0.15)
            spans_s = rig.spans_s()
        first, last = min(end for _, end in spans_s), max(spans_s)[0]
        busy_s = sum(max(0, min(end, last) - max(start, first)) for start, end in spans_s)
        share = busy_s / (last - first) / (workers * slots)
        yield Figure(f"Slots busy with {delay_ms} ms to PostgreSQL", share, at_least=target)

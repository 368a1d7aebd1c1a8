"""What a case and a start cost, beside the peers."""

from benchmarks.speed.figures import Figure
from benchmarks.speed.rigs import EMBEDDED, PEERS, STANDING, Rig


def cpu(small=500, large=3000, slots=128, peers=tuple(PEERS)):
    """The slope between a small and a large run, which leaves out what starting costs."""
    per_case_ms = {}
    for tool in (*peers, EMBEDDED, STANDING):
        _warm_up(tool)
        totals_s = []
        for cases in (small, large):
            with Rig(tool, slots) as rig:
                totals_s.append(rig.run(cases).cpu_s)
        per_case_ms[tool] = (totals_s[1] - totals_s[0]) / (large - small) * 1000
        yield Figure(f"CPU per case (ms), {tool}", per_case_ms[tool])
    if "Inspect" in peers:
        for tool in (EMBEDDED, STANDING):
            ratio = per_case_ms[tool] / per_case_ms["Inspect"]
            yield Figure(f"CPU per case against Inspect, {tool}", ratio, at_most=0.2)


def start(peers=tuple(PEERS)):
    """One case in a new project, from the command's start to its exit."""
    took_s = {}
    for tool in (*peers, EMBEDDED):
        _warm_up(tool)
        with Rig(tool, slots=16) as rig:
            took_s[tool] = rig.run(1).wall_s
        yield Figure(f"One case (s), {tool}", took_s[tool])
    if "Inspect" in peers:
        yield Figure("One case against Inspect", took_s[EMBEDDED] / took_s["Inspect"], at_most=0.5)


def _warm_up(tool):
    """Bring its files into the page cache."""
    with Rig(EMBEDDED if tool == STANDING else tool, slots=1) as rig:
        rig.run(1)

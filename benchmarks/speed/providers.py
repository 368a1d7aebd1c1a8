"""A perfect agent under a quota that nobody has told it of, and through an outage."""

import time

from benchmarks.speed.figures import Figure
from benchmarks.speed.rigs import PATIENCE_S, STANDING, Rig, install
from evalfleet_core.model.working import DEFAULT_SLOTS
from tests.support.quotas import Sliding
from tests.support.strained_provider import StrainedProvider

_LATENCY_S = 0.2
_QUOTAS = {"requests": (20, 1), "tokens": (10_000, 10)}
"""The amount for each second, and the sliding window in seconds."""
_OURS = "evalfleet, 2 workers"
_TOOLS = {_OURS: 0, "Inspect, 1 process": 1, "Inspect, 4 processes": 4}


def quota(cases=2500, tools=tuple(_TOOLS)):
    for unit, (per_s, window_s) in _QUOTAS.items():
        for tool in tools:
            with StrainedProvider(Sliding(per_s, window_s), unit, _LATENCY_S) as provider:
                right = _run(tool, provider, cases)
            span_s = provider.accepted[-1][0] - provider.accepted[0][0]
            taken = sum(tokens if unit == "tokens" else 1 for _, tokens in provider.accepted)
            name, is_ours = f"Quota of {unit}, {tool}", tool == _OURS
            yield Figure(f"{name}: score", right / cases, at_least=1 if is_ours else None)
            yield Figure(f"{name}: length (s)", span_s)
            # A window's worth can be had at once, before any time has passed.
            used = 100 * taken / (per_s * (span_s + window_s))
            yield Figure(f"{name}: quota used (%)", used, at_least=85 if is_ours else None)
            refused = 100 * provider.refused / (provider.refused + len(provider.accepted))
            yield Figure(f"{name}: requests refused (%)", refused, at_most=10 if is_ours else None)


def outage(cases=600, outage_s=60, tools=tuple(_TOOLS)):
    for tool in tools:
        with StrainedProvider(latency_s=_LATENCY_S) as provider:
            provider.trouble = _down_after(provider, cases // 3, outage_s)
            right = _run(tool, provider, cases)
        name, back_at = f"Outage of {outage_s} s, {tool}", provider.accepted[cases // 3 - 1][0] + outage_s
        yield Figure(f"{name}: score", right / cases, at_least=1 if tool == _OURS else None)
        yield Figure(f"{name}: requests refused", provider.refused)
        yield Figure(f"{name}: from its end to the last request (s)", provider.accepted[-1][0] - back_at)


def _down_after(provider, requests, outage_s):
    def trouble(prompt, earlier):
        is_down = (
            len(provider.accepted) == requests and time.monotonic() < provider.accepted[-1][0] + outage_s
        )
        return 503 if is_down else None

    return trouble


def _run(tool, provider, cases):
    """Return how many cases were answered rightly."""
    if tool == _OURS:
        with Rig(STANDING, DEFAULT_SLOTS, workers=0) as rig:
            for _ in range(2):
                rig.fleet.add_worker(concurrency=DEFAULT_SLOTS, env=provider.env)
            rig.prepare(cases)
            ended = rig.start("run", "asking_on_evalfleet.py").wait(PATIENCE_S).json
            [stats] = ended["summary"]["stats"].values()
            return round(stats["value"] * (stats["scored"] + stats["failed"]))
    with Rig("Inspect", DEFAULT_SLOTS) as rig:
        shares, env = _TOOLS[tool], {"XDG_DATA_HOME": rig.folder, **provider.env}
        started = [
            rig.project.start(
                "asking_on_inspect.py", cases, share, shares, program=install("Inspect"), env=env
            )
            for share in range(shares)
        ]
        return sum(int(one.wait(PATIENCE_S).expect(0).stdout.split()[-1]) for one in started)

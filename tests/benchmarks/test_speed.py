"""Each speed benchmark at a tiny size, without the peers. They check their own scores; no time is judged."""

import math

import pytest

from benchmarks.speed import (
    capacity,
    conversation,
    cost,
    crashes,
    distance,
    programs,
    providers,
    scale,
    slots,
    suites,
)
from benchmarks.speed.figures import Figure, table
from benchmarks.speed.rigs import EMBEDDED

BY_ROLE = ("growth", "million")
"""These know a process by its command line."""
TINY = {
    "cpu": (
        lambda: cost.cpu(small=1, large=20, slots=4, peers=()),
        "CPU per case (ms), Redis and PostgreSQL",
    ),
    "start": (lambda: cost.start(peers=()), "One case (s), embedded"),
    "sandbox": (
        lambda: programs.sandbox(small=1, large=3),
        "CPU that the sandbox and the gateway add to a trial (ms)",
    ),
    "makespan": (
        lambda: slots.makespan(8, 4, 0.01, [EMBEDDED]),
        "8 cases of 0.01 s against the ideal, embedded",
    ),
    "tail": (lambda: slots.tail(12, 2, 0.01, [EMBEDDED]), "Slots busy on long-tailed cases, embedded"),
    "workers": (lambda: slots.workers((1, 2), 2, 0.01, 2), "Share of linear, 2 workers of 2 slots"),
    "suite": (
        lambda: suites.suite(2, 6, 2, 0.01, [EMBEDDED]),
        "Slots busy in a suite of 2 experiments, embedded",
    ),
    "suite_memory": (
        lambda: suites.suite_memory((1, 2), 2, 2, 0.01, [EMBEDDED]),
        "Memory of 2 experiments against 1, embedded",
    ),
    "distance": (lambda: distance.distance(4, 1, 2, 0.05, {1: None}), "Slots busy with 1 ms to PostgreSQL"),
    "crashes": (
        lambda: crashes.crashes(4, 1, 2, 0.01, [EMBEDDED]),
        "Agent runs for 1 crashing cases of 4, embedded",
    ),
    "paid_again": (
        lambda: crashes.paid_again(2, 4, 0.01, [EMBEDDED]),
        "Calls paid for again, for each killed trial, embedded",
    ),
    "outage": (
        lambda: providers.outage(12, 1, ["evalfleet, 2 workers"]),
        "Outage of 1 s, evalfleet, 2 workers: score",
    ),
    "growth": (
        lambda: scale.growth(100, 200, [EMBEDDED]),
        "Peak memory (MB) at 200 trials, embedded: runner",
    ),
    "capacity": (lambda: capacity.capacity([8], [4], heartbeats=2), "Commits a second, 4 to a request"),
    "million": (lambda: scale.million(100), "`compare` (s)"),
}


@pytest.mark.drill
@pytest.mark.usefixtures("shared")
def test_the_long_agent_runs_and_gives_its_figures():
    figures = conversation.long(turns=10, small=1, large=4, tools=[EMBEDDED])
    assert {figure.name: figure.value for figure in figures}[
        "Stored per trial of 10 turns (kB), embedded"
    ] > 0


@pytest.mark.drill
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=pytest.mark.cold) if name in BY_ROLE else name for name in TINY]
)
@pytest.mark.usefixtures("postgres_server", "redis_server")  # They skip the test where a server is missing.
def test_it_runs_and_gives_its_figures(name):
    benchmark, expected = TINY[name]

    figures = {figure.name: figure.value for figure in benchmark()}

    assert expected in figures
    assert all(map(math.isfinite, figures.values()))


def test_the_table_judges_the_median():
    runs = [Figure("Cost", value, at_most=0.25) for value in (0.2, 0.4, 0.24)]
    rows = list(table([*runs, Figure("Use", 0.8, at_least=0.9)]))[2:]

    assert rows == [
        "| Cost | 0.24 | 0.2 to 0.4 | 3 | At most 0.25: met |",
        "| Use | 0.8 |  | 1 | At least 0.9: missed |",
    ]

"""Run the speed benchmarks in turn, and print a table of medians. Nothing else should use the machine."""

import argparse
import signal
import sys

from benchmarks.speed import (
    capacity,
    conversation,
    cost,
    crashes,
    distance,
    guard,
    inspect_tasks,
    programs,
    providers,
    scale,
    slots,
    suites,
)
from benchmarks.speed.figures import Figure, number, table
from benchmarks.speed.meters import machine_s

BENCHMARKS = {
    benchmark.__name__: benchmark
    for benchmark in (
        conversation.long,
        conversation.longer,
        cost.cpu,
        cost.start,
        guard.guard,
        inspect_tasks.inspect,
        programs.sandbox,
        slots.makespan,
        slots.tail,
        slots.workers,
        suites.suite,
        suites.suite_memory,
        distance.distance,
        crashes.crashes,
        crashes.paid_again,
        providers.quota,
        providers.outage,
        scale.growth,
        capacity.capacity,
        scale.million,
    )
}


def _with_steal(name):
    """A virtual machine on a busy host is slow by the clock, though its CPU times hardly change."""
    worked_s, stolen_s = machine_s()
    yield from BENCHMARKS[name]()
    worked_by_s, stolen_by_s = machine_s()
    yield Figure(
        f"Steal for each second of CPU (s), {name}", (stolen_by_s - stolen_s) / (worked_by_s - worked_s)
    )


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.speed", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"of {', '.join(BENCHMARKS)} (default: all but million)")
    parser.add_argument(
        "--runs", type=int, default=3, help="of each but million, which runs once (default: 3)"
    )
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - BENCHMARKS.keys():
        parser.error(f"There is no benchmark named {min(unknown)!r}.")
    if arguments.runs < 1:
        parser.error("--runs must be at least 1.")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that the servers are ended too.
    figures = []
    for name in arguments.names or [name for name in BENCHMARKS if name != "million"]:
        for _ in range(1 if name == "million" else arguments.runs):
            for figure in _with_steal(name):
                print(f"{figure.name}: {number(figure.value)}", file=sys.stderr, flush=True)
                figures.append(figure)
    print("\n".join(table(figures)))


if __name__ == "__main__":
    main()

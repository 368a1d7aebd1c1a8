"""The chaos drill: an experiment on Redis and PostgreSQL, through seeded kills and freezes of every process.

python -m benchmarks.chaos --seed 1 --seed 2 --seed 3 --trials 5000 --faults 32
"""

import argparse
import math
import shutil
import signal
import sys
import tempfile
import time
from collections import Counter, defaultdict
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from statistics import median

from benchmarks import chaos_eval
from benchmarks.chaos_faults import KINDS, inflict, plan
from evalfleet_core.base.errors import RegistryUnavailable
from evalfleet_core.client.registry import Registry
from tests.support import Fleet, Postgres, Project, wait_until

WORKERS = 4
_WORK_PER_FAULT_S = 2.7
_MEAN_TRIAL_S = 1.1
_CALM_SLOTS = 64
_TRACES_PER_READ = 500


@dataclass
class Night:
    """All that one experiment left behind."""

    experiment: dict
    results: list
    traces: dict
    stored_traces: int
    stored_at: dict
    diary: list
    real_side_effects: bool
    died: list
    """Processes that ended without being killed."""


def run_night(folder, trials, faults, workers, slots):
    with (
        Postgres(folder / "postgres") as postgres,
        Fleet(folder / "fleet", postgres.url()) as fleet,
        Project(folder) as project,
        closing(Registry(fleet.registry.url, fleet.api_key)) as registry,
    ):
        project.env |= fleet.env
        shutil.copy(chaos_eval.__file__, project.root)
        processes = {
            "worker": [fleet.add_worker(concurrency=slots) for _ in range(workers)],
            "orchestrator": [project.start("orchestrator")],
            "registry": [fleet.registry],
            "redis": [fleet.redis],
            "postgres": [postgres],
        }
        project.run(
            "run", "chaos_eval.py", "--detach", f"--set=folder={folder}", env={"CHAOS_TRIALS": trials}
        )
        inflict(faults, processes, folder, trials)
        wait_until(
            lambda: _has_ended(registry), "the experiment to end", timeout_s=120 + trials / 20, interval_s=0.5
        )

        experiment = registry.experiment("latest")
        results = list(registry.results(experiment["experiment_id"]))
        trace_ids, traces = [result["trace_id"] for result in results], {}
        for start in range(0, len(trace_ids), _TRACES_PER_READ):
            traces |= registry.traces(
                experiment["experiment_id"], trace_ids[start : start + _TRACES_PER_READ]
            )
        # No route gives a trace that has no result, or the time at which a result was stored.
        with postgres.connect() as store:
            (stored_traces,) = store.execute("SELECT count(*) FROM traces").fetchone()
            stored_at = dict(store.execute("SELECT case_id, created_at FROM results"))
        return Night(
            experiment,
            results,
            traces,
            stored_traces,
            stored_at,
            chaos_eval.read_diary(folder),
            (folder / "real_refunds.jsonl").exists(),
            [kind for kind, group in processes.items() for process in group if not process.running],
        )


def _has_ended(registry):
    try:
        return registry.experiment("latest", summary=False)["status"] != "running"
    except RegistryUnavailable:
        return False


def check(night, calm, trials, faults):
    """Each promise, and whether it was kept."""
    hits = Counter(fault.kind for fault in faults)
    roots = [sum(span["parent_span_id"] is None for span in spans) for spans in night.traces.values()]
    return {
        "the experiment completed": night.experiment["status"] == "completed",
        "one result per trial": [r["case_id"] for r in night.results]
        == [f"order-{n}" for n in range(trials)],
        "one trace per trial": roots == [1] * trials and night.stored_traces == trials,
        "the results and traces of a calm run": _evidence(night) == _evidence(calm),
        "the summary of a calm run": _summary(night) == _summary(calm),
        "no real side effect": not (night.real_side_effects or calm.real_side_effects),
        "no process ended by itself": not night.died,
        "every fault landed while trials ran": all(fault.running for fault in faults),
        f"every kind of process was hit (fewest hits: {min(hits[kind] for kind in KINDS)})": all(
            hits[kind] >= min(2, len(faults) // len(KINDS)) for kind in KINDS
        ),
    }


def _summary(night):
    """Without the durations, which differ from run to run."""
    summary = night.experiment["summary"]
    timeless = summary | {"percentiles": summary["percentiles"] | {"duration_s": None}}
    return {key: value for key, value in timeless.items() if "duration" not in key}


def _evidence(night):
    return [
        (
            *(result[key] for key in ("outcome", "output", "scores", "error")),
            sorted(span["name"] for span in night.traces.get(result["trace_id"], [])),
        )
        for result in night.results
    ]


def recovery_s(night, fault):
    """From the fault until its running trials, and one that started after it was undone, all have results."""
    later = (night.stored_at.get(run.case_id, math.inf) for run in night.diary if run.start > fault.undone_at)
    caught = [night.stored_at.get(case_id, math.inf) for case_id in fault.running]
    return max([min(later, default=fault.landed_at), *caught]) - fault.landed_at


def report(night, faults):
    repeated = len(night.diary) - len(night.results)
    attempts = Counter(result["attempts"] for result in night.results)
    yield f"Repeated work: {repeated} agent runs ({repeated / max(1, len(night.results)):.1%})"
    yield "Attempts: " + ", ".join(f"{count} trials took {n}" for n, count in sorted(attempts.items()))
    groups = defaultdict(list)
    for fault in sorted(faults, key=lambda fault: (KINDS.index(fault.kind), fault.action)):
        groups[f"{fault.action} {fault.kind}"].append(fault)
    yield f"{'Fault':<20}{'Count':>6}{'Longest down':>14}{'Median recovery':>17}{'Longest recovery':>18}"
    for name, group in groups.items():
        times = [recovery_s(night, fault) for fault in group]
        down_s = max(fault.down_s for fault in group)
        yield f"{name:<20}{len(group):>6}{down_s:>12.1f} s{median(times):>15.1f} s{max(times):>16.1f} s"


def drill(folder, seeds, trials, fault_count):
    """Print a report for each seed, and give whether every promise was kept."""
    calm = run_night(folder / "calm", trials, [], min(WORKERS, math.ceil(trials / 1000)), _CALM_SLOTS)
    # Few enough slots that some work goes on between one fault and the next.
    slots = trials * _MEAN_TRIAL_S / (_WORK_PER_FAULT_S * fault_count)
    workers = min(WORKERS, max(2, round(slots / 16)))
    slots = math.ceil(slots / workers)
    passed = True
    for seed in seeds:
        faults, started = plan(seed, fault_count), time.monotonic()
        night = run_night(folder / f"seed-{seed}", trials, faults, workers, slots)
        print(
            f"\nSeed {seed}: {trials} trials and {fault_count} faults on {workers} workers of {slots} slots, "
            f"in {time.monotonic() - started:.0f} s"
        )
        for promise, kept in check(night, calm, trials, faults).items():
            print(f"{'ok' if kept else 'FAILED':<8}{promise}")
            passed &= kept
        print("\n".join(report(night, faults)), flush=True)
    return passed


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--seed", type=int, action="append", help="repeatable (default: 1, 2 and 3)")
    parser.add_argument("--trials", type=int, default=5000)
    parser.add_argument("--faults", type=int, default=32)
    arguments = parser.parse_args()
    if not 0 < 10 * arguments.faults <= arguments.trials:
        parser.error("Give at least one fault, and at least 10 trials for each.")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that the servers are ended too.
    folder = Path(tempfile.mkdtemp(prefix="evalfleet-chaos-"))
    print(f"Logs are in {folder}, and are kept if the drill fails.", flush=True)
    if not drill(folder, dict.fromkeys(arguments.seed or [1, 2, 3]), arguments.trials, arguments.faults):
        sys.exit(1)
    shutil.rmtree(folder)


if __name__ == "__main__":
    main()

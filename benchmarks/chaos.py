"""The chaos drill: an experiment on Redis and PostgreSQL, through seeded faults of every process and link.

python -m benchmarks.chaos --seed 1 --seed 2 --seed 3 --trials 5000 --faults 46
"""

import argparse
import math
import shutil
import signal
import sys
import tempfile
import time
from collections import Counter, defaultdict
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path
from statistics import median

from benchmarks import chaos_eval
from benchmarks.chaos_faults import ACTIONS, CLOCK_STEP_S, LINKS, PROCESSES, Stage, inflict, plan
from evalfleet_core.base.errors import RegistryUnavailable
from evalfleet_core.client.registry import Registry
from tests.support import Fleet, Link, Postgres, Project, wait_until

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
    with ExitStack() as stack:
        postgres = stack.enter_context(Postgres(folder / "postgres"))
        postgres.step_clock(0)
        links = {"registry-postgres": stack.enter_context(Link(postgres.port))}
        fleet = stack.enter_context(Fleet(folder / "fleet", links["registry-postgres"].via(postgres.url())))
        project = stack.enter_context(Project(folder))
        registry = stack.enter_context(
            closing(Registry(fleet.registry.url, fleet.api_key).using(patience_s=30))
        )

        def linked(kind):
            """The variables with which this kind of process reaches the others by links of its own."""
            env = {}
            for name, variable in (("registry", "EVALFLEET_REGISTRY_URL"), ("redis", "EVALFLEET_BROKER_URL")):
                link = links[f"{kind}-{name}"] = stack.enter_context(Link(getattr(fleet, name).port))
                env[variable] = link.via(fleet.env[variable])
            return env

        project.env |= fleet.env
        shutil.copy(chaos_eval.__file__, project.root)
        sick = {"concurrency": slots, "env": linked("worker")}
        healthy = sick | {"env": sick["env"] | {"CHAOS_REGION": "north"}}
        processes = {
            "worker": [fleet.add_worker(**healthy) for _ in range(workers)],
            "orchestrator": [project.start("orchestrator", env=linked("orchestrator"))],
            "registry": [fleet.registry],
            "redis": [fleet.redis],
            "postgres": [postgres],
        }
        project.run(
            "run", "chaos_eval.py", "--detach", f"--set=folder={folder}", env={"CHAOS_TRIALS": trials}
        )
        inflict(faults, Stage(processes, links, postgres, fleet, sick), folder, trials)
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
            stored_at = {
                case_id: moment - round((moment - time.time()) / CLOCK_STEP_S) * CLOCK_STEP_S
                for case_id, moment in store.execute("SELECT case_id, created_at FROM results")
            }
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
    sick = [one["kind"] for one in night.experiment["excluded_workers"]]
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
        "only a sick worker was set aside": sick == ["sick" for fault in faults if fault.action == "sick"],
        "every fault landed while trials ran": all(fault.running and fault.felt for fault in faults),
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
    kinds = (*PROCESSES, *LINKS, "clock")
    for fault in sorted(faults, key=lambda fault: (ACTIONS.index(fault.action), kinds.index(fault.kind))):
        groups[f"{fault.action} {fault.kind}"].append(fault)
    yield f"{'Fault':<36}{'Count':>6}{'Longest down':>14}{'Median recovery':>17}{'Longest recovery':>18}"
    for name, group in groups.items():
        times = [recovery_s(night, fault) for fault in group]
        down_s = max(fault.down_s for fault in group)
        yield f"{name:<36}{len(group):>6}{down_s:>12.1f} s{median(times):>15.1f} s{max(times):>16.1f} s"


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
    parser.add_argument("--faults", type=int, default=46)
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

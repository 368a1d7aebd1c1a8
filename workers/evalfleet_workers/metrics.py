"""An eval's own metrics, which its code computes from the stored results as the experiment ends."""

import json
import tempfile
from collections.abc import Callable
from pathlib import Path

from evalfleet import Eval
from evalfleet_core.base.values import clip, describe_error, redact, storable, to_json
from evalfleet_core.client.registry import Registry
from evalfleet_core.model.summary import TaskMetrics
from evalfleet_core.model.working import MAX_ERROR_CHARS

_READ = ("case_id", "trial", "metadata", "score_details")
_MAX_METRICS = 2000

Compute = Callable[[Path], TaskMetrics]
"""What computes them from a file of results, wherever the eval is loaded."""


def of_experiment(registry: Registry, experiment_id: str, compute: Compute) -> TaskMetrics:
    """Return the metrics, or nothing if the eval has none or the experiment has ended."""
    experiment = registry.experiment(experiment_id, summary=False)
    if experiment["status"] != "running" or not (
        experiment["plan"] and experiment["plan"].get("has_metrics")
    ):
        return {}
    with tempfile.NamedTemporaryFile("w", prefix="evalfleet-", encoding="utf-8") as file:
        for result in registry.results(experiment_id, page_size=100):
            print(to_json({key: value for key, value in result.items() if key in _READ}), file=file)
        file.flush()
        return compute(Path(file.name))


def computed(ev: Eval, results: Path) -> TaskMetrics:
    assert ev.metrics, "its plan says that it has some"
    try:
        with results.open(encoding="utf-8") as lines:
            found = ev.metrics(map(json.loads, lines))
    except (Exception, SystemExit) as error:
        return failed(describe_error(error))
    if len(found) > _MAX_METRICS:
        return failed(f"There are {len(found):,} of them, and at most {_MAX_METRICS:,} are stored.")
    return {"task_metrics": [storable(metric, MAX_ERROR_CHARS).value for metric in found]}


def failed(reason: str) -> TaskMetrics:
    """Say why there are none. They decide no gate, so the experiment completes all the same."""
    return {"task_metrics_error": clip(redact(reason), MAX_ERROR_CHARS)}

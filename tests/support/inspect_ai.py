"""Running Inspect offline, and reading an experiment in the form in which Inspect's log gives a run."""

import json
import shutil
from collections import Counter
from pathlib import Path

MODEL, GRADER = "gpt-4o-mini", "gpt-4o"
_PROJECT = Path(__file__).parents[1] / "sdk" / "inspect" / "project"


def offline(folder, url):
    """The variables under which every model is this server's, and nothing is downloaded, reported or kept."""
    return {
        **dict.fromkeys(
            ("HF_HUB_OFFLINE", "HF_DATASETS_OFFLINE", "HF_HUB_DISABLE_TELEMETRY", "DO_NOT_TRACK"), "1"
        ),
        "AWS_EC2_METADATA_DISABLED": "true",
        "OPENAI_BASE_URL": url,
        "OPENAI_API_KEY": "none",
        # The `bash` tool starts a login shell, which would read the developer's profile.
        "HOME": str(folder),
        "XDG_DATA_HOME": str(folder / "data"),
        "XDG_CACHE_HOME": str(folder / "cache"),
        "INSPECT_LOG_DIR": str(folder / "logs"),
    }


def furnish(project, url, *, with_inspect_evals=False):
    shutil.copytree(_PROJECT, project.root, dirs_exist_ok=True, ignore=shutil.ignore_patterns("__pycache__"))
    project.env |= offline(project.root.parent, url)
    if not with_inspect_evals:
        # Inspect would import this unused provider for the first sample, which takes seconds.
        (project.root.parent / "hidden").mkdir()
        (project.root.parent / "hidden" / "anthropic.py").write_text("raise ImportError\n")
        project.env |= without_inspect_evals(project.root.parent)


def without_inspect_evals(folder):
    """The variable that hides the package's entry point, from which Inspect would import all its tasks."""
    (hidden := folder / "hidden" / "inspect_evals-0.dist-info").mkdir(parents=True, exist_ok=True)
    (hidden / "METADATA").write_text("Name: inspect_evals\nVersion: 0\n")
    return {"PYTHONPATH": str(hidden.parent)}


def start_reference(project, target, **options):
    return project.start(
        "reference.py", target, json.dumps({"model": f"openai/{MODEL}", **options}), program="python"
    )


def as_inspect_has_it(project, experiment):
    results, summary = project.export(experiment["experiment_id"]), experiment["summary"]
    by_sample = {f"{result['case_id']}#{result['trial'] + 1}": result for result in results}
    tokens = {}
    for usage in (summary["usage"], summary.get("scorer_usage", {}), *summary.get("role_usage", {}).values()):
        for model, used in usage.get("models", {}).items():
            tokens.setdefault(model, Counter()).update(
                read=used["input_tokens"], written=used["output_tokens"]
            )
    return {
        "scores": {
            key: {
                own["metadata"]["inspect_scorer"]: [own["metadata"]["value"], own.get("comment")]
                for own in result["score_details"].values()
                if "inspect_scorer" in own["metadata"]
            }
            for key, result in by_sample.items()
        },
        "tokens": {model: [used["read"], used["written"]] for model, used in tokens.items()},
        "metrics": [
            [own["score"].rpartition("/")[2], own["reducer"], own["name"], own["value"]]
            for own in summary["task_metrics"]
        ],
        "calls": {
            key: [[c["name"], c["args"]] for c in result["tool_calls"]] for key, result in by_sample.items()
        },
    }

"""Turning a result of another experiment into a job that is only scored."""

import json
from collections import defaultdict
from collections.abc import Mapping
from typing import Any, cast

from evalfleet_core.base.values import to_json
from evalfleet_core.model.results import Evidence, Measurements, Span, Usage
from evalfleet_core.model.working import Earlier
from evalfleet_core.traces import attributes as attrs
from evalfleet_core.traces.pool import Pool
from evalfleet_workers.job import AgentRun, EncodedSpans, Job


def prepare_rescoring(job: Job, earlier: Earlier) -> EncodedSpans:
    """Give the job the earlier result, and return those of its spans that the new trace keeps, pooled."""
    measurements, settled = earlier["marks"], earlier["settled"]
    evidence: Evidence = json.loads(earlier["evidence"])
    spans = _decoded(earlier["spans"])
    root = next((span for span in spans if span["parent_span_id"] is None), None)
    details = {name: own for name, own in evidence["score_details"].items() if own["scorer"] in settled}
    started_ns = job["started_ns"]
    times_ns = started_ns - int(measurements["duration_s"] * 1e9), started_ns
    other_roles, scorers_roles = evidence.get("role_usage_parts", [measurements.get("role_usage", {}), {}])
    job["agent_run"] = {**_agent_run(measurements, evidence), "role_usage": other_roles}
    job["rescoring"] = {
        "role_usage": scorers_roles if settled else {},
        "settled": settled,
        "scores": {name: measurements["scores"][name] for name in details},
        "score_details": details,
        "scorer_usage": measurements.get("scorer_usage") if settled else None,
        "scorer_files": {
            scorer: files
            for scorer, files in measurements.get("scorer_files", {}).items()
            if scorer.rpartition("@")[0] in settled
        },
        "unusable": _unusable(evidence, earlier["as_stored"]),
        "types": evidence.get("types", {}),
        "times_ns": (root["start_ns"], root["end_ns"]) if root else times_ns,
        "complete": root is not None and root["attributes"].get(attrs.COMPLETE, False),
    }
    if root is None:
        return []
    job["root_span_id"] = root["span_id"]
    kept = _kept(spans, root["span_id"], settled)
    entries = Pool(earlier["pool"]).needed_by(kept)
    return [*entries.items(), *((span["span_id"], to_json(span)) for span in kept)]


def total_usage(first: Usage | None, second: Usage | None) -> Usage | None:
    return cast(Usage, _sum(first, second)) if first and second else first or second


def total_role_usage(first: dict[str, Usage], second: dict[str, Usage]) -> dict[str, Usage]:
    return _sum(first, second) if first and second else first or second


def _sum(first: Mapping[str, Any], second: Mapping[str, Any]) -> dict[str, Any]:
    """Add two usages. An unknown cost makes the total unknown."""
    total = {**first, **second}
    for key in first.keys() & second.keys():
        one, other = first[key], second[key]
        if isinstance(one, dict):
            total[key] = _sum(one, other)
        else:
            total[key] = None if one is None or other is None else round(one + other, 12)
    return total


def _decoded(spans: str | None) -> list[Span]:
    """Read the stored spans. A damaged trace is as good as none."""
    try:
        return list(json.loads(spans or "[]"))
    except ValueError:
        return []


def _agent_run(measurements: Measurements, evidence: Evidence) -> AgentRun:
    stored = {**measurements, **evidence, "originals": None}
    return cast(AgentRun, {key: stored[key] for key in AgentRun.__annotations__ if key in stored})


def _unusable(evidence: Evidence, as_stored: bool) -> dict[str, str]:
    reasons = {
        name: f"The stored {name} was truncated, so it cannot be scored. Run the eval again."
        for name in evidence["truncated"]
    }
    for name in () if as_stored else evidence.get("converted", ()):
        reasons[name] = (
            f"The stored {name} was converted to JSON or redacted, so its score could differ. "
            "--as-stored scores it as it is."
        )
    return reasons


def _kept(spans: list[Span], root_span_id: str, settled: list[str]) -> list[Span]:
    """Return all spans but the root, the scores, and the scorers that run again with all beneath them."""
    children = defaultdict(list)
    for span in spans:
        children[span["parent_span_id"]].append(span)
    standing = {f"scorer.{name}" for name in settled}
    dropped = {root_span_id}
    pending = [
        span
        for span in children[root_span_id]
        if span["name"].startswith(("score.", "scorer.")) and span["name"] not in standing
    ]
    while pending:
        span_id = pending.pop()["span_id"]
        dropped.add(span_id)
        pending += children.pop(span_id, [])
    return [span for span in spans if span["span_id"] not in dropped]

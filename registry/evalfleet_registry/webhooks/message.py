"""What a webhook says about an experiment that has ended."""

import hmac
import json

from evalfleet_core.base.inert import spelled
from evalfleet_core.base.version import __version__
from evalfleet_core.model.experiments import Experiment
from evalfleet_core.model.public import public

_FIELDS = (
    *("experiment_id", "workspace_id", "name", "status", "failure"),
    *("progress", "summary", "started_at", "finished_at"),
)
_SCORES_SHOWN = 5
# Chat services differ in how they escape mentions, links and code, but none acts on these look-alikes.
_LOOK_ALIKES = str.maketrans("<>&@`[]", "\u2039\u203a\uff06\uff20'()")


def body(experiment: Experiment) -> bytes:
    fields = dict(public(experiment))
    message = {"event": "experiment.ended", "text": text(experiment)} | {key: fields[key] for key in _FIELDS}
    return json.dumps(message, allow_nan=False).encode()


def headers(content: bytes, secret: str | None) -> dict[str, str]:
    sent = {"Content-Type": "application/json", "User-Agent": f"evalfleet/{__version__}"}
    if secret:
        digest = hmac.new(secret.encode(errors="surrogateescape"), content, "sha256").hexdigest()
        sent["X-Evalfleet-Signature"] = f"sha256={digest}"
    return sent


def text(experiment: Experiment) -> str:
    name, progress = _quoted(experiment["name"], 100), experiment["progress"]
    if experiment["status"] == "completed" and (summary := experiment["summary"]):
        stats = list(summary.get("stats", {}).items())
        parts = [f"trials {progress['done']:,}", f"errors {summary.get('errors', 0):,}"]
        parts += [f"{_quoted(score, 60)} {_value(of['value'])}" for score, of in stats[:_SCORES_SHOWN]]
        if len(stats) > _SCORES_SHOWN:
            parts.append(f"and {len(stats) - _SCORES_SHOWN:,} more")
        news = f"completed: {', '.join(parts)}"
    else:
        news = f"failed at {progress['done']:,} of {progress['total']:,} trials"
        if failure := experiment["failure"]:
            news += f": {_quoted(failure['reason'], 300)}"
    return f"{name} {news} (`{experiment['experiment_id']}`)"


def _value(value: float | None) -> str:
    """Format a score, never rounding a near miss to a perfect 1."""
    return "n/a" if value is None else f"{0.999 if 0.999 < value < 1 - 1e-9 else value:.3f}"


def _quoted(words: str, limit_chars: int) -> str:
    short = words if len(words) <= limit_chars else f"{words[:limit_chars]}…"
    inert = spelled(" ".join(short.split())).translate(_LOOK_ALIKES).replace("://", ":\u2215\u2215")
    return f"`{inert}`"

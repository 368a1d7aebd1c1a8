"""What `evalfleet replay` says beside the trial: where it left its recording, and how its result compares."""

from evalfleet_cli.render.text import Tone, facts, paint
from evalfleet_core.base.figures import count, preview, safe
from evalfleet_core.model.results import Result, Trace
from evalfleet_core.traces.model_calls import BOUNDARY_SCOPE, REPLAYED, SCOPE
from evalfleet_workers.replay.documents import Difference

_TONES: dict[str, Tone] = {"-": "bad", "+": "good", "@": "strong", " ": "quiet"}
_COMPARED = ("outcome", "error", "output", "scores", "scorer_errors")


def difference_lines(difference: Difference, *, stopped: bool) -> list[str]:
    opening = paint("Stopped:", "warning") if stopped else paint("Left the recording:", "warning")
    lines = [
        f"{opening} request {difference['request']} of the {difference['asker']} {difference['reason']}."
    ]
    if difference["lines"]:
        lines += ["", f"  {paint('- recorded', 'bad')}  {paint('+ now', 'good')}"]
        lines += [f"  {paint(safe(line), _TONES[line[0]])}" for line in difference["lines"]]
    return [*lines, "", *(["With --live, the trial goes on with the provider."] if stopped else [])]


def likeness_lines(stored: Result, result: Result, trace: Trace) -> list[str]:
    calls = [span["attributes"] for span in trace["spans"] if span["attributes"].get(SCOPE) == BOUNDARY_SCOPE]
    replayed = sum(REPLAYED in call for call in calls)
    sent = f", and sent {len(calls) - replayed:,} to the provider" if len(calls) > replayed else ""
    opening = f"Replayed {count(replayed, 'model call')}{sent}."
    changed = {
        key.replace("_", " ").capitalize(): preview(stored.get(key), 300)
        for key in _COMPARED
        if stored.get(key) != result.get(key)
    }
    if not changed:
        return [f"{opening} The outcome, the output and the scores are {paint('as stored', 'good')}."]
    return [f"{opening} The stored trial {paint('differs', 'warning')}, and had:", *facts(changed, "  ")]

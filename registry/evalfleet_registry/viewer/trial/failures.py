"""Where a trial went wrong, and how to run it again."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from evalfleet_core import recordings
from evalfleet_core.base.figures import command_line
from evalfleet_core.model.results import Result, Span
from evalfleet_core.traces import attributes as names
from evalfleet_core.traces.pool import Pool
from evalfleet_core.traces.tree import Node
from evalfleet_core.wording import case_name
from evalfleet_registry.store.experiments.rows import ExperimentRow
from evalfleet_registry.store.traces.recordings import why_unrecorded

_FRAME = re.compile(
    r'^[ |]*File "(?P<file>.+)", line (?P<number>\d+),? in (?P<function>.+)(?:\n[ |]*    (?P<code>\S.*))?',
    re.M,
)
_LIBRARY = re.compile(r"/(site|dist)-packages/|/lib(64)?/python3\.\d+t?/|^<")
_ENDING_NS = 600_000_000
"""How long before its agent's end a step may have been cancelled by the deadline."""


class Line(NamedTuple):
    """A frame of a traceback."""

    file: str
    number: str
    function: str
    code: str | None


def users_line(traceback: str | None) -> Line | None:
    """Return the last frame that is in the user's own code, or else the last of all."""
    lines = [Line(*found.groups()) for found in _FRAME.finditer(traceback or "")]
    own = [line for line in lines if not _LIBRARY.search(line.file)] or lines
    return own[-1]._replace(file=own[-1].file.rpartition("/")[2]) if own else None


class LastStep(NamedTuple):
    """What an agent was in when its time ran out, or else what it had last ended."""

    path: list[Span]
    """From the agent's own child down."""
    was_running: bool
    duration_s: float
    """How long it had been running, or how long ago it had ended."""


def last_step(nodes: Sequence[Node]) -> LastStep | None:
    path: list[Span] = []
    steps: list[tuple[list[Span], int]] = []
    for span, depth, _, _ in nodes:
        path[depth:] = [span]
        if depth > 1 and path[1]["name"] == names.AGENT:
            steps.append((path[2:][-4:], path[1]["end_ns"]))
    if running := [step for step in steps if _was_cut_short(step[0][-1], step[1])]:
        found, end_ns = max(reversed(running), key=lambda step: step[0][-1]["start_ns"])
        return LastStep(found, True, max(0, end_ns - found[-1]["start_ns"]) / 1e9)
    if not steps:
        return None
    found, end_ns = max(steps, key=lambda step: step[0][-1]["end_ns"])
    return LastStep(found, False, max(0, end_ns - found[-1]["end_ns"]) / 1e9)


def _was_cut_short(span: Span, end_ns: int) -> bool:
    attributes = span["attributes"]
    has_result = any(key in attributes for key in names.OUTPUTS)
    return names.UNFINISHED in attributes or (not has_result and span["end_ns"] >= end_ns - _ENDING_NS)


class Replay(NamedTuple):
    """The command that runs a trial again, if there is one, and what to know before pasting it."""

    command: str | None
    notes: list[str]


def replay(experiment: ExperimentRow, result: Result, pool: Pool) -> Replay:
    why = why_unrecorded(experiment)
    if experiment.plan is None:
        return Replay(None, [f"This trial cannot be replayed, because {why}."])
    flags, notes = [], []
    if not why and result["usage"]["llm_calls"] and not recordings.parts_in(pool.entries):
        why = "none was made of its model calls"
    if why:
        flags.append("--live")
        notes.append(
            f"It has no recording, because {why}. With `--live` it calls the provider, at its price."
        )
    if not experiment.plan["code"]:
        flags += ["--file", "FILE"]
        notes.append("`Eval.run()` started it, so put the file that declares its Eval in place of `FILE`.")
    if result["outcome"] == "timeout":
        notes.append("A replay has no deadline.")
    return Replay(trial_command("replay", experiment, result, *flags), notes)


def trial_command(command: str, experiment: ExperimentRow, result: Result, *flags: str) -> str:
    name, options = case_name(result), ["--trial", str(result["trial"]), *flags]
    if name.startswith("-"):
        return command_line(command, *options, experiment.id, "--", name)
    return command_line(command, experiment.id, name, *options)

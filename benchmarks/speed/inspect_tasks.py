"""What an Inspect task costs in CPU beside `inspect eval`, and how its memory grows.

The two tools run at the same time, since a shared host's speed changes by a quarter within a minute.
A runner's memory grows a little, because Inspect keeps a note of each sample that it has run.
"""

import resource

from benchmarks.speed.figures import Figure
from benchmarks.speed.meters import MemoryWatch
from benchmarks.speed.rigs import EMBEDDED, PATIENCE_S, Rig
from evalfleet.testing import Reply, ScriptedServer
from tests.support.inspect_ai import MODEL, offline, without_inspect_evals

_SLOTS = 16
_CALLS = {"plain": 1, "agent": 3}
"""Each task's model calls in a sample."""


def inspect(sizes=(("plain", 200, 2000), ("agent", 50, 400))):
    """The slope between a small and a large run of each task, and the large run whole, with its start."""
    for task, small, large in sizes:
        (ours_less, theirs_less, less_mb), (ours, theirs, more_mb) = (_run(task, n) for n in (small, large))
        for tool, cpu_s in (("evalfleet", ours - ours_less), ("Inspect", theirs - theirs_less)):
            yield Figure(f"CPU per sample of {task} (ms), {tool}", 1000 * cpu_s / (large - small))
        ratio = (ours - ours_less) / (theirs - theirs_less)
        yield Figure(f"CPU per sample of {task} against Inspect", ratio, at_most=1.15)
        yield Figure(f"The same with the start, over {large:,} samples of {task}", ours / theirs)
        for samples, peak_mb in ((small, less_mb), (large, more_mb)):
            yield Figure(f"The runner's peak memory over {samples:,} samples of {task} (MB)", peak_mb)
        yield Figure(f"That of {large:,} samples of {task} against {small}", more_mb / less_mb, at_most=1.1)


def _script(messages):
    if "Look up" not in str(messages[:2]):
        return "ok"
    is_done = sum(message["role"] == "tool" for message in messages) == _CALLS["agent"] - 1
    name, args = ("submit", {"answer": "ok"}) if is_done else ("look_up", {"key": "k"})
    return Reply(tool_calls=[{"name": name, "args": args}])


def _run(task, samples):
    """Return each tool's CPU, without the stand-in model's, and the runner's peak memory."""
    target, model = f"inspect_tasks.py@{task}", f"openai/{MODEL}"
    with Rig(EMBEDDED, _SLOTS) as rig, ScriptedServer(_script) as server, MemoryWatch() as memory:
        rig.project.env |= offline(rig.folder, server.url) | without_inspect_evals(rig.folder)
        ours = rig.start("run", f"inspect:{target}", "--set", f"model={model}", "--set", f"samples={samples}")
        options = (
            "--model",
            model,
            "-T",
            f"samples={samples}",
            "--max-connections",
            _SLOTS,
            "--display",
            "none",
        )
        theirs = rig.project.start("eval", target, *options, program="inspect")
        (ours_s, ended), (theirs_s, _) = _cpu_s(ours), _cpu_s(theirs)
        assert ended.json["summary"]["scores"]["includes"] == {"mean": 1, "count": samples}, ended.output
        assert len(server.requests) == 2 * samples * _CALLS[task]
    return ours_s, theirs_s, memory.peaks_mb["runner"]


def _cpu_s(process):
    """Wait for it. Its CPU, with that of its own children, is added to this process's children's only then."""
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    ended = process.wait(PATIENCE_S).expect(0)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime, ended

"""Give both tools the same agent and the same trouble, and print what happened. These are counts, not times."""

import shutil
import signal
import tempfile
import threading
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

from inspect_ai.log import read_eval_log

from evalfleet.testing import Reply, ScriptedServer
from tests.support import Project
from tests.support.inspect_ai import MODEL, offline, without_inspect_evals
from tests.support.outside_world import OutsideWorld

_CASES, _SLOTS, _LOOKUPS = 20, 10, 3


class Model:
    """The script of the stand-in model, which a check changes as it goes."""

    def __init__(self):
        self.refunds = self.is_worse = False
        self.answering, self.held = threading.Event(), []
        """Until this is set, the second half of the cases wait for their last reply."""
        self.answering.set()

    def __call__(self, messages):
        order = messages[0]["content"].split()[-1]
        turn = sum(message["role"] == "tool" for message in messages)
        if turn < _LOOKUPS + self.refunds:
            name = "look_up" if turn < _LOOKUPS else "refund"
            return Reply(tool_calls=[{"name": name, "args": {"order": order}}])
        if int(order) >= _CASES - _SLOTS:
            self.held.append(order)
            self.answering.wait()
        return "Sorry" if self.is_worse and int(order) % 2 else "Done"


class Evalfleet:
    cache, reuse, gate = (), ("--reuse", "latest"), ("--baseline", "previous")

    def __init__(self, project):
        self.project = project

    def start(self, *flags):
        return self.project.start("run", "on_evalfleet.py", "--concurrency", _SLOTS, *flags)

    def resume(self):
        self.project.run("resume", "latest", code=None)

    def right(self):
        return sum(result["scores"].get("answer_contains") == 1 for result in self.project.export())


class Inspect:
    cache = reuse = ("--cache", "1D")
    gate = ()

    def __init__(self, project):
        self.project = project
        project.env |= {"INSPECT_DISPLAY": "none"}

    def start(self, *flags):
        model = ("--model", f"openai/{MODEL}", "--max-connections", _SLOTS)
        return self.project.start("eval", "on_inspect.py", *model, *flags, program="inspect")

    def resume(self):
        self.project.run("eval-retry", self._log(), program="inspect", code=None)

    def right(self):
        samples = read_eval_log(self._log()).samples or ()
        return sum(score.value == "C" for sample in samples for score in (sample.scores or {}).values())

    def _log(self):
        logs = Path(self.project.env["INSPECT_LOG_DIR"]).glob("*.eval")
        return max(logs, key=lambda log: log.stat().st_mtime)


def side_effect(tool, model, server, payments):
    model.refunds = True
    code = tool.start().wait().code
    yield f"{payments.requests.total()} refunds sent, exit {code}"
    if isinstance(tool, Inspect):
        payments.requests.clear()
        tool.start("--approval", "approval.yaml").wait()
        yield f"with a policy that rejects the tool, {payments.requests.total()} sent"


def crash(tool, model, server, payments):
    tool.project.env["FATAL_ORDER"] = "12"
    tool.start().wait()
    yield f"{tool.right()} right"
    tool.resume()
    yield f"{tool.right()} after resuming"


def kill(tool, model, server, payments, flags=()):
    model.answering.clear()
    command = tool.start(*flags)
    command.wait_until(lambda: len(model.held) == _SLOTS, "half the cases were at their last call")
    time.sleep(3)  # Both tools store what has ended within a moment.
    command.kill()
    model.answering.set()
    tool.resume()
    yield f"{tool.right()} right, {len(server.requests) - _CASES * (_LOOKUPS + 1)} model calls made again"


def kill_with_cache(tool, *others):
    yield from kill(tool, *others, flags=tool.cache)


def second_run(tool, model, server, payments):
    tool.start(*tool.cache).wait().expect(0)
    before = len(server.requests)
    tool.start(*tool.reuse).wait().expect(0)
    yield f"{tool.right()} right, {len(server.requests) - before} model calls"


def regression(tool, model, server, payments):
    tool.start().wait().expect(0)
    model.is_worse = True
    code = tool.start(*tool.gate).wait().code
    yield f"{tool.right()} right, exit {code}"


@contextmanager
def _set_up(kind):
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="evalfleet-beside-")))
        model = Model()
        server = stack.enter_context(ScriptedServer(model))
        stack.callback(model.answering.set)
        payments = stack.enter_context(OutsideWorld(folder))
        project = stack.enter_context(Project(folder))
        shutil.copytree(Path(__file__).with_name("project"), project.root, dirs_exist_ok=True)
        project.env |= offline(folder, server.url) | without_inspect_evals(folder)
        project.env["PAYMENTS_URL"] = payments.env["API"]
        yield kind(project), model, server, payments


def outcome(check, kind):
    with _set_up(kind) as arguments:
        return "; ".join(check(*arguments))


def main():
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that the commands are ended too.
    print(f"| Of {_CASES} cases | evalfleet | Inspect |\n|---|---|---|")
    for check in (side_effect, crash, kill, kill_with_cache, second_run, regression):
        print(f"| {check.__name__} | {outcome(check, Evalfleet)} | {outcome(check, Inspect)} |", flush=True)


if __name__ == "__main__":
    main()

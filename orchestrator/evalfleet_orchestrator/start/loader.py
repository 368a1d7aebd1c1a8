"""Loading an eval file in a child process.

The orchestrator's own process holds the leases, so no code of the user's runs in it, not even an import.
"""

import io
import json
import os
import sys
import tempfile
from collections.abc import Collection, Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from evalfleet import Eval
from evalfleet._programs.commands import check_program
from evalfleet_core.base.errors import InputError
from evalfleet_core.base.settings import Settings
from evalfleet_core.base.values import redact, to_json
from evalfleet_core.model.experiments import Code, Plan, Selection
from evalfleet_core.secrets.config import stored_config
from evalfleet_orchestrator.cases import read_cases, spool
from evalfleet_orchestrator.cases.reading import NoCases
from evalfleet_orchestrator.start.submission import Submission, add_case_secrets, prepare
from evalfleet_workers.execution.secrets import hide_environment_secrets
from evalfleet_workers.project import variables
from evalfleet_workers.project.loading import SeveralEvals, split_target
from evalfleet_workers.project.pinning import Live, load_pinned
from evalfleet_workers.runners.child import Child, describe_exit

if TYPE_CHECKING:
    from evalfleet_core.client.registry import Registry

_REQUEST_FILE = "request.json"
_ANSWER_FILE = "answer.json"
_STDERR = 2


class Loaded(NamedTuple):
    """An eval as it loaded. Its submission is the first arm's."""

    submission: Submission
    configs: Sequence[dict[str, Any]] = ()
    """Each arm's config, as it is to be stored."""
    declared_keys: Sequence[str] = ()
    """The keys of the eval's own config."""
    held_by: Sequence[str] = ()
    """Files that hold this very eval, which tell one that is imported twice from two of one name."""
    later_arms: Sequence[Submission] = ()
    """The other arms' submissions, where the cases and the scorers depend on the config."""


class Loader:
    """A child process that loads an eval while the caller starts up.

    `scoring` says that the eval is only to score the outputs of a run of that selection. Its cases then give only
    their `expected`. `pinned` is stored code with its registry, in which `target` is a name. `arms` are the overrides
    of its config, for each experiment that is to run it.
    """

    def __init__(
        self,
        target: str,
        selection: Selection,
        *,
        arms: Sequence[Mapping[str, Any]] = (),
        scoring: bool = False,
        pinned: tuple["Registry", Code] | None = None,
    ) -> None:
        self._temporary = tempfile.TemporaryDirectory(prefix="evalfleet-")
        self._folder = Path(self._temporary.name)
        self._target = target
        self._closing = ExitStack()
        code = pinned and (self._check_out(*pinned), pinned[1])
        request = {"target": target, "selection": selection, "scoring": scoring, "pinned": code}
        more = {"arms": list(arms), "is_embedded": not Settings.from_env().broker_url}
        (self._folder / _REQUEST_FILE).write_text(to_json(request | more))
        self._child = Child(__name__, str(self._folder), output=_STDERR)

    def _check_out(self, registry: "Registry", code: Code) -> str:
        from evalfleet_core.client.snapshots import Snapshots
        from evalfleet_workers.project.cache import Checkout

        checkout = Checkout(Snapshots(registry), self._folder / "code", code, keep=False)
        self._closing.enter_context(closing(checkout))
        checkout.link(variables.on_this_machine(code))
        return str(checkout.root)

    def result(self) -> Submission:
        return self.loaded().submission

    def loaded(self) -> Loaded:
        code = self._child.wait()
        if not (self._folder / _ANSWER_FILE).exists():
            raise InputError(
                f"Cannot load {self._target}: the process that was importing it {describe_exit(code)}."
            )
        answer = json.loads((self._folder / _ANSWER_FILE).read_bytes())
        if "names" in answer:
            raise SeveralEvals(answer["error"], answer["names"])
        if "error" in answer:
            raise InputError(answer["error"])
        later_arms = [Submission(**one) for one in answer["later_arms"]]
        return Loaded(**answer | {"submission": Submission(**answer["submission"]), "later_arms": later_arms})

    def close(self) -> None:
        with self._temporary, self._closing:
            self._child.kill()
            self._child.wait()


def _load(
    folder: Path,
    target: str,
    selection: Selection,
    scoring: bool,
    pinned: tuple[str, Code] | None,
    arms: list[dict[str, Any]],
    is_embedded: bool,
) -> Loaded:
    if pinned:
        return Loaded(_load_pinned(folder, Path(pinned[0]), pinned[1], arms[0] if arms else {}))
    live = Live(*split_target(target))
    ev = live.eval
    if ev.build:
        if scoring:
            raise InputError(
                f"{ev.name} is an Inspect task, whose scorers need their running sample, so it cannot score stored "
                "outputs. Run it again, with --reuse to pay only for the requests that have changed."
            )
        return _load_each_arm(live, folder, selection, arms or [{}])
    if is_embedded and not scoring:  # On a fleet, each worker answers for its own machine.
        check_program(ev.task)
    submission = prepare(ev, folder, None if scoring else selection, arms[0] if arms else None)
    configs = [stored_config({**ev.config, **overrides}) for overrides in arms]
    if scoring and not ev.dataset:
        submission.unread = _spool_labels(ev, folder, selection, submission.plan)
    submission.plan["code"], submission.notices = live.pin(folder)
    return Loaded(submission, configs, list(ev.config), live.holders())


def _load_each_arm(live: Live, folder: Path, selection: Selection, arms: list[dict[str, Any]]) -> Loaded:
    submissions, keys = [], [*live.eval.config]
    for number, overrides in enumerate(arms):
        (own := folder / f"arm-{number}").mkdir()
        ev = live.eval.configured(overrides)
        submissions.append(submission := prepare(ev, own, selection, overrides))
        submission.plan["code"], notices = live.pin(own)
        submission.notices = [*notices, *ev.notices]
    configs = [submission.config for submission in submissions]
    return Loaded(submissions[0], configs, [*keys, *ev.config_keys], live.holders(), submissions[1:])


def _load_pinned(folder: Path, root: Path, code: Code, config: Mapping[str, Any]) -> Submission:
    ev = load_pinned(root, code).configured(config)
    submission = replace(prepare(ev, folder, None), unread="")
    # Only a file in the snapshot is sure to hold what the experiment started with.
    if isinstance(ev.data, str | os.PathLike) and (ev.folder / ev.data).resolve().is_relative_to(
        root.resolve()
    ):
        with suppress(InputError):
            _spool_all(ev, folder, None, submission.plan)
            submission.unread = None
    return submission


def _spool_labels(ev: Eval, folder: Path, selection: Selection, plan: Plan) -> str | None:
    """Spool all the eval's cases, or say why there are none. A function's may have no end but the run's limit."""
    ends = isinstance(ev.data, os.PathLike | Collection) or selection.keys() != {"limit"}
    try:
        _spool_all(ev, folder, None if ends else selection, plan)
    except NoCases as error:
        return redact(str(error))
    return None


def _spool_all(ev: Eval, folder: Path, selection: Selection | None, plan: Plan) -> None:
    names: set[str] = set()
    spool.write(folder, read_cases(ev, selection, names), {})
    add_case_secrets(plan, names)


class _Redacting(io.TextIOWrapper):
    """A stream for what the import prints, which goes on to the terminal or to a CI job's log."""

    def write(self, text: str) -> int:
        super().write(redact(text))
        return len(text)


def _main(folder: Path) -> None:
    hide_environment_secrets()
    sys.stdout, sys.stderr = (
        _Redacting(own.buffer, own.encoding, own.errors, write_through=True)
        for own in (sys.stdout, sys.stderr)
    )
    request = json.loads((folder / _REQUEST_FILE).read_bytes())
    (folder / _REQUEST_FILE).unlink()  # `--set` may have given a secret.
    try:
        loaded = _load(folder, **request)
        answer = loaded._asdict() | {
            "submission": vars(loaded.submission),
            "later_arms": list(map(vars, loaded.later_arms)),
        }
    except SeveralEvals as several:
        answer = {"error": redact(str(several)), "names": several.names}
    except InputError as error:
        answer = {"error": redact(str(error))}
    (folder / _ANSWER_FILE).write_text(to_json(answer))
    # An orderly exit would wait for any thread that the import started.
    os._exit(0)


if __name__ == "__main__":
    _main(Path(sys.argv.pop(1)))

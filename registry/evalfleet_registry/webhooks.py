"""Announcing each run's end, from the store's outbox, on a thread that nothing waits for but the exit."""

import hmac
import json
import logging
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import httpx

from evalfleet_core.base.figures import count, spelled
from evalfleet_core.base.settings import Settings
from evalfleet_core.base.version import __version__
from evalfleet_core.model.experiments import Experiment, public
from evalfleet_core.model.verdict import Verdict
from evalfleet_core.suites.arms import arm_of, member_label
from evalfleet_core.suites.model import Suite, names_a_suite, public_suite
from evalfleet_registry.store.db.database import Database
from evalfleet_registry.store.experiments import rows as experiments
from evalfleet_registry.store.experiments import webhooks
from evalfleet_registry.store.suites import rows as suites
from evalfleet_registry.store.suites.lifecycle import owe_webhook_if_ended
from evalfleet_registry.store.verdicts import judging

RETRY_DELAYS_S = (1.0, 2.0, 15.0, 60.0, 300.0, 900.0, 1800.0, 3600.0, 3600.0)
MAX_AGE_S = 48 * 3600.0
EXIT_WAIT_S = 5.0
_TIMEOUT_S = 10.0
_POLL_S = 1.0
_THREAD = "evalfleet-webhook"
_FIELDS = (
    *("experiment_id", "workspace_id", "suite_id", "name", "status", "failure", "verdict"),
    *("progress", "summary", "started_at", "finished_at"),
)
_SCORES_SHOWN = 5
_FAILING_SHOWN = 5
# Chat services differ in how they escape mentions, links and code, but none acts on these look-alikes.
_LOOK_ALIKES = str.maketrans("<>&@`[]", "\u2039\u203a\uff06\uff20'()")

log = logging.getLogger(__name__)


@contextmanager
def sending(database: Database, settings: Settings) -> Iterator[None]:
    """Announce the experiments that end within the block. Leaving it takes at most `EXIT_WAIT_S`."""
    if not settings.webhook_url:
        yield
        return
    webhooks.enable(database)
    logging.getLogger("httpx").addFilter(_unless_ours)
    sender = _Sender(database, settings.webhook_url, settings.webhook_secret)
    sender.start()
    try:
        yield
    finally:
        sender.finish()


def _unless_ours(record: logging.LogRecord) -> bool:
    """Keep the webhook's URL out of the log, where httpx would put it."""
    return threading.current_thread().name != _THREAD


class _Sender(threading.Thread):
    """The thread that sends each webhook when it falls due."""

    def __init__(self, database: Database, url: str, secret: str | None) -> None:
        super().__init__(name=_THREAD, daemon=True)
        self._database, self._url, self._secret = database, url, secret
        self._leaving = threading.Event()
        self._leave_at = float("inf")

    def finish(self) -> None:
        self._leave_at = time.monotonic() + EXIT_WAIT_S
        self._leaving.set()
        self.join(EXIT_WAIT_S)
        if self.is_alive():
            log.warning("The webhook has not been answered. It stays in the store, to be sent again.")

    def run(self) -> None:
        while time.monotonic() < self._leave_at:
            # Read before the store is, so that an experiment that ends in between is not missed.
            leaving = self._leaving.is_set()
            wait_s = self._step()
            if not leaving:
                self._leaving.wait(_POLL_S if wait_s is None else min(wait_s, _POLL_S))
            elif wait_s is None or time.monotonic() + wait_s >= self._leave_at:
                return
            else:
                time.sleep(min(wait_s, _POLL_S))  # Another registry may send it meanwhile.

    def _step(self) -> float | None:
        """Make one attempt if any is due. Return the time until the next, or None if none is known."""
        try:
            with self._database.read() as conn:
                due_in_s = webhooks.next_due_in_s(conn)
            if due_in_s is None or due_in_s > 0:
                return due_in_s
            with self._database.write() as conn:
                claimed = webhooks.claim(conn)
            if claimed is None:
                return _POLL_S
            self._attempt(*claimed)
        except Exception as error:
            log.warning("Webhooks must wait for the store (%s).", type(error).__name__)
            return None
        return 0

    def _attempt(self, experiment_id: str, attempt: int, age_s: float) -> None:
        trouble: str | None = "it was owed for too long"
        again = False
        if age_s <= MAX_AGE_S and attempt <= len(RETRY_DELAYS_S) + 1:
            message = self._message(experiment_id)
            trouble, again = self._post(message) if message else (None, False)
        delay_s = RETRY_DELAYS_S[attempt - 1] if again and attempt <= len(RETRY_DELAYS_S) else None
        with self._database.write() as conn:
            if delay_s is None:
                webhooks.settle(conn, experiment_id)
            else:
                webhooks.postpone(conn, experiment_id, delay_s)
        if trouble:
            plan = "Giving up." if delay_s is None else f"It is due again in {delay_s:g} s."
            log.warning("The webhook for %s was not delivered: %s. %s", experiment_id, trouble, plan)

    def _message(self, ended_id: str) -> dict[str, Any] | None:
        """Return what to post. An experiment of a suite has no message, but the last to end brings on the suite's."""
        with self._database.read() as conn:
            if names_a_suite(ended_id):
                suite = suites.view(conn, suites.get(conn, ended_id))
                each = list(map(_fields, suite["experiments"]))
                return {
                    "event": "suite.ended",
                    "text": suite_text(suite),
                    **public_suite(suite),
                    "experiments": each,
                }
            row = experiments.get(conn, ended_id)
        if row.suite_id:
            with self._database.write() as conn:
                owe_webhook_if_ended(conn, row.suite_id)
            return None
        row = judging.settled(self._database, row)
        with self._database.read() as conn:
            experiment = experiments.view_with_summary(conn, row)
        return {"event": "experiment.ended", "text": text(experiment), **_fields(experiment)}

    def _post(self, message: dict[str, Any]) -> tuple[str | None, bool]:
        """Post once. Return what went wrong, if anything, and whether another attempt could go better."""
        body = json.dumps(message, allow_nan=False).encode()
        headers = {"Content-Type": "application/json", "User-Agent": f"evalfleet/{__version__}"}
        if self._secret:
            digest = hmac.new(self._secret.encode(errors="surrogateescape"), body, "sha256").hexdigest()
            headers["X-Evalfleet-Signature"] = f"sha256={digest}"
        try:
            # Streamed, so that the answer's body is never read.
            with httpx.stream("POST", self._url, content=body, headers=headers, timeout=_TIMEOUT_S) as answer:
                status = answer.status_code
        except Exception as error:
            # Its message may quote the URL.
            return type(error).__name__, True
        if answer.is_success:
            return None, False
        return f"HTTP {status}", status >= 500 or status in (408, 425, 429)


def _fields(experiment: Experiment) -> dict[str, Any]:
    fields = dict(public(experiment))
    return {key: fields[key] for key in _FIELDS} | ({"arm": arm_of(experiment)} if fields["suite_id"] else {})


def suite_text(suite: Suite) -> str:
    """Say in one line how a suite ended, and which of its experiments did not pass."""
    members, verdict = suite["experiments"], suite["verdict"]
    trials = count(sum(member["progress"]["done"] for member in members), "trial")
    news = f"A suite of {count(len(members), 'experiment')} ended, with {trials}"
    if verdict:
        news += f". Verdict: {verdict['result']}"
        failing = [member_label(one) for one in members if one["experiment_id"] in verdict["failing"]]
        if failing:
            news += f", in {', '.join(_quoted(label, 100) for label in failing[:_FAILING_SHOWN])}"
        if len(failing) > _FAILING_SHOWN:
            news += f" and {len(failing) - _FAILING_SHOWN:,} more"
    return f"{news} (`{suite['suite_id']}`)"


def text(experiment: Experiment) -> str:
    """Say in one line how an experiment ended, for a chat service to show."""
    name, progress = _quoted(experiment["name"], 100), experiment["progress"]
    if experiment["status"] == "completed" and (summary := experiment["summary"]):
        stats = list(summary.get("stats", {}).items())
        parts = [f"trials {progress['done']:,}", f"errors {summary.get('errors', 0):,}"]
        parts += [f"{_quoted(score, 60)} {_value(of['value'])}" for score, of in stats[:_SCORES_SHOWN]]
        if len(stats) > _SCORES_SHOWN:
            parts.append(f"and {len(stats) - _SCORES_SHOWN:,} more")
        early = (
            f" early, on a sample of its {progress['total']:,} trials"
            if "of_sample" in (experiment["verdict"] or {})
            else ""
        )
        news = f"completed{early}: {', '.join(parts)}"
        if verdict := experiment["verdict"]:
            news += f". {_verdict(verdict)}"
    else:
        news = f"failed at {progress['done']:,} of {progress['total']:,} trials"
        if failure := experiment["failure"]:
            news += f": {_quoted(failure['reason'], 300)}"
    return f"{name} {news} (`{experiment['experiment_id']}`)"


def _verdict(verdict: Verdict) -> str:
    words = f"Verdict: {verdict['result']}"
    if verdict["baseline"]:
        words += f", over {count(verdict['compared_cases'], 'case')} of the baseline `{verdict['baseline']}`"
    return f"{words}: {_quoted(verdict['reasons'][0], 300)}" if verdict["reasons"] else words


def _value(value: float | None) -> str:
    """Format a score, never rounding a near miss to a perfect 1."""
    return "n/a" if value is None else f"{0.999 if 0.999 < value < 1 - 1e-9 else value:.3f}"


def _quoted(words: str, limit_chars: int) -> str:
    short = words if len(words) <= limit_chars else f"{words[:limit_chars]}…"
    inert = spelled(" ".join(short.split())).translate(_LOOK_ALIKES).replace("://", ":\u2215\u2215")
    return f"`{inert}`"

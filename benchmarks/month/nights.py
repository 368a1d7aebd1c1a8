"""What happens in the month, and the commands that make it happen."""

import json
import os
import shutil
from collections.abc import Iterable, Mapping
from contextlib import closing
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any

from sqlalchemy import select, update

from evalfleet_core.base.settings import Settings
from evalfleet_registry.store import schema
from evalfleet_registry.store.db.migrate import open_store
from tests.support.warm import Starter

NIGHTS = 30
CASES = 32
MODELS = "small,medium,large,legacy"

_GATED = ("--baseline", "previous")
_NIGHTLY = ("run", "support_eval.py", *_GATED)
_TRIAGE = ("run", "tickets_eval.py:triage", *_GATED)
_SLIP = '0.12 * (model == "small" and "parcel" in question)'
_TIMEOUT_S = 600


class Month:
    """A project and its store. Each command is run now, and `backdate` then moves its runs to their night."""

    def __init__(self, folder: Path, starter: Starter, env: Mapping[str, str]) -> None:
        self._folder, self._starter, self._env = folder, starter, dict(env)
        self._night = 0
        self._moves: list[tuple[float, float]] = []  # when a command began, and when it is to have begun
        self._last_night = datetime.now(UTC) - timedelta(hours=9)
        self.runs: dict[str, dict[str, Any]] = {}
        """By a name such as `night 9` or `retry`: the `id`, and the command's `exit` code."""

    def live(self, night: int) -> None:
        self._night = night
        if night == 13:
            self._edit("prompt.txt", "Be brief.", "Apologize, and say what we will do better.")
        if night == 26:
            self._edit(
                "prompt.txt", "Name the returns policy when you refund.", "Keep legal terms out of it."
            )
        if night == NIGHTS:
            self._edit("tickets_eval.py", "< SKILL[model]", f"< SKILL[model] - {_SLIP}")
        outage = {"MONTH_OUTAGE": "1"} if night == 9 else {}
        nightly = self.run(f"night {night}", *_NIGHTLY, *(["--explain"] if night == 26 else []), **outage)
        if night % 3 == 0 or night == 1:
            self.run(f"triage {night}", *_TRIAGE, hour=0.5)
        if night % 10 == 0:
            self.run(
                f"suite {night}", "run", "tickets_eval.py", "--sweep", f"model={MODELS}", *_GATED, hour=1
            )
        if night == 9:
            self.run("retry", "retry", nightly, hour=6)
        if night == 20:
            self.run("reused", *_NIGHTLY, "--reuse", nightly, hour=6)
            self._edit("support_eval.py", "<= 20", "<= 15")
            self.run("rescore", "rescore", nightly, "support_eval.py", hour=7)
            self._edit("support_eval.py", "<= 15", "<= 20")
            self.run("stopped", *_TRIAGE, "--stop-early", "0.3", hour=8)
        if night == NIGHTS:
            self.run("smoke", "run", "support_eval.py", "--limit", "3", hour=7)

    def accept(self) -> None:
        """Make the latest night the baseline, the morning after."""
        self.runs["accepted"] = self.runs[f"night {self._night}"]
        self.command("accept", self.runs["accepted"]["id"], hour=7)

    def run(self, name: str, *args: str, hour: float = 0, **env: str) -> str:
        code, printed = self.command(*args, "--json", hour=hour, **env)
        report = json.loads(printed)
        self.runs[name] = {"id": report.get("experiment_id") or report["suite_id"], "exit": code}
        return str(self.runs[name]["id"])

    def command(self, *args: str, hour: float = 0, **env: str) -> tuple[int, str]:
        then = self._last_night - timedelta(days=NIGHTS - self._night, hours=-hour)
        self._moves.append((datetime.now(UTC).timestamp(), then.timestamp()))
        outputs = [self._folder.parent / name for name in ("stdout.txt", "stderr.txt")]
        for path in outputs:
            path.write_text("")
        env = self._env | env | {"MONTH_NIGHT": str(self._night)}
        code = self._starter.start(["evalfleet", *args], self._folder, env, *outputs).wait(_TIMEOUT_S)
        printed, told = (path.read_text() for path in outputs)
        for path in outputs:
            path.unlink()
        if code not in (0, 1) or not printed:
            raise RuntimeError(f"`evalfleet {' '.join(args)}` exited {code}:\n{told}")
        return code, printed

    def backdate(self, url: str) -> None:
        """Move the times of experiments, suites and the dataset. Spans keep theirs."""

        def moved(moment: float) -> float:
            began, then = max(move for move in self._moves if move[0] <= moment + 0.001)
            return then + moment - began

        with closing(open_store(url)) as database, database.write() as conn:
            for table in (schema.experiments, schema.suites, schema.datasets, schema.record_versions):
                (key,) = table.primary_key
                for row in conn.execute(select(table)).mappings().all():
                    times = ("created_at", "updated_at", "finished_at")
                    values: dict[str, Any] = {name: moved(row[name]) for name in times if row.get(name)}
                    if "accepted_at" in (standing := row.get("standing") or {}):
                        values["standing"] = standing | {"accepted_at": moved(standing["accepted_at"])}
                    conn.execute(update(table).where(key == row[key.name]).values(values))

    def _edit(self, name: str, old: str, new: str) -> None:
        path = self._folder / name
        assert old in path.read_text()
        path.write_text(path.read_text().replace(old, new))


def _chat(number: int) -> dict[str, Any]:
    order_id, wants_refund = f"A{100 + number}", number % 4 != 3
    tools = [{"name": "look_up", "args": {"order_id": order_id}}]
    if wants_refund:
        tools.append({"name": "refund", "args": {"order_id": order_id, "amount": 20 + number}})
    turns = [
        f"Where is my order {order_id}?",
        "It came broken, so please refund it." if wants_refund else "Thanks.",
    ]
    return {
        "id": f"{'refund' if wants_refund else 'where'}-{order_id}",
        "input": turns,
        "expected": {"answer_contains": "refunded" if wants_refund else "shipped", "tools": tools},
        "tags": ["refund" if wants_refund else "delivery"],
    }


def fill(
    folder: Path, nights: Iterable[int] = range(1, NIGHTS + 1), database_url: str | None = None
) -> dict[str, dict[str, Any]]:
    """Make `folder/project` and the store in its `.evalfleet`. Return the runs by name, as `month.json` has them."""
    project = shutil.copytree(
        Path(__file__).with_name("project"), folder / "project", ignore=shutil.ignore_patterns("__pycache__")
    )
    (project / "chats.jsonl").write_text("".join(f"{json.dumps(_chat(number))}\n" for number in range(CASES)))
    env = {name: value for name, value in os.environ.items() if not name.startswith("EVALFLEET_")}
    env |= {"EVALFLEET_DATABASE_URL": database_url} if database_url else {}
    with closing(Starter(env)) as starter:
        month = Month(project, starter, env)
        month.command("dataset", "push", "chats.jsonl", "--name", "support-chats")
        for night in nights:
            month.live(night)
            if night == 15:
                month.accept()
    month.backdate(database_url or Settings(home=project / ".evalfleet").store_url)
    (folder / "month.json").write_text(json.dumps(month.runs, indent=2))
    return month.runs

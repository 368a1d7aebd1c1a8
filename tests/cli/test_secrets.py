"""Secrets are planted wherever one can enter. The agent and its scorers get them, and nothing keeps them."""

import base64
import gzip
import json
import sqlite3
from contextlib import ExitStack, closing, suppress

import pytest
import zstandard
from sqlalchemy import select

from evalfleet_registry.store import schema
from evalfleet_registry.store.db.database import Database
from tests.support import Fleet, Serve
from tests.support.pages import every_page
from tests.support.receiver import Receiver
from tests.support.stored import decoded_texts

SECRETS = {
    "VENDOR_API_KEY": "sk-planted-OLD-1234567890",
    "CASE_TOKEN": "planted-in-a-case-0123456789",
    "MANIFEST_SECRET": "planted-in-a-manifest-0123",
    "GITHUB_PAT": "planted-pat-012345",
    "DB_PASSWORD": "tulip-42",
    "CHAT_WEBHOOK_URL": "https://chat.invalid/h/planted",
}
ORDINARY = {"SORT_KEY": "created_at_desc", "PROJECT_KEY": "billing-europe"}
NEW_KEY, WORKERS_KEY = "sk-planted-NEW-1234567890", "sk-planted-WORKER-1234567890"
IN_DOTENV, IN_HEADER, ON_A_SPAN = "planted-in-dotenv-0123", "minted-9876543210", "cookie-9876543210"
PLANTED = [*SECRETS.values(), NEW_KEY, WORKERS_KEY, IN_DOTENV, IN_HEADER, ON_A_SPAN]

EVAL = """
    import base64, os, urllib.request
    from opentelemetry import trace
    from evalfleet import ContextItem, ContextManifest, Eval, Score, scorers, tool
    import probe

    env = os.environ
    print("Imported with", env["GITHUB_PAT"])
    ARGS = {"name": "billing-europe", "order": "created_at_desc", "token": env["CASE_TOKEN"]}

    @tool
    def open_project(name, order, token):
        return env["GITHUB_PAT"]

    @tool
    def log_in():
        raise PermissionError(env["DB_PASSWORD"])

    def agent(input, case):
        probe.log([case.config["api_key"], input])
        minted = f"minted-{9876543210}"
        urllib.request.urlopen(urllib.request.Request(env["OPEN_URL"], headers={"Authorization": f"Bearer {minted}"}))
        headers = {"http.request.header.cookie": [f"cookie-{9876543210}"], "sent": minted}
        with trace.get_tracer("agent").start_as_current_span("request", attributes=headers):
            open_project(env["PROJECT_KEY"], env["SORT_KEY"], input.split()[-1])
        try:
            log_in()
        except PermissionError:
            print(minted, case.config)
        names = ("CHAT_WEBHOOK_URL", "GITHUB_PAT", "DB_PASSWORD", "DOTENV_TOKEN")
        return [*(env[name] for name in names), base64.b64encode(env["GITHUB_PAT"].encode()).decode()]

    def real(output, tool_calls):
        seen = [output[1], tool_calls[0]["result"], tool_calls[1]["error"]]
        wanted = [env["GITHUB_PAT"], env["GITHUB_PAT"], "PermissionError: " + env["DB_PASSWORD"]]
        return Score(seen == wanted, comment=str(seen))

    calls = [{"name": "open_project", "args": ARGS}, {"name": "log_in"}]
    manifest = ContextManifest([ContextItem.from_prompt("prompt", "Help.", version=env["MANIFEST_SECRET"])])
    planted = Eval(
        "planted",
        data=[{"input": "Use " + env["CASE_TOKEN"], "expected": {"tools": calls}, "note": env["DB_PASSWORD"]}],
        task=agent,
        scores=[scorers.tool_arguments, real],
        config={"store": {"password": env["DB_PASSWORD"]}},
        context_manifest=manifest,
        allow=[env["OPEN_URL"]],
    )
"""

IN_PYTHON = """
    import contextlib, os
    from opentelemetry import trace
    import dotenv, evalfleet

    env = os.environ
    env["DOTENV_TOKEN"] = dotenv.dotenv_values()["DOTENV_TOKEN"]
    with contextlib.redirect_stdout(None):  # Before the run, the process is its own.
        from planted import manifest, planted

    report = planted.run(config={"api_key": env["VENDOR_API_KEY"]})
    assert next(iter(report.results))["scores"] == {"tool_arguments": 1, "real": 1}
    print(report)

    run = evalfleet.start_experiment("own", config={"api_key": env["VENDOR_API_KEY"]}, context_manifest=manifest)
    case = evalfleet.Case(env["CASE_TOKEN"], id=env["CASE_TOKEN"])
    headers = {"http.request.header.cookie": [f"cookie-{9876543210}"], "url.full": env["CHAT_WEBHOOK_URL"]}
    with run.trace(case), trace.get_tracer("own").start_as_current_span(env["GITHUB_PAT"], attributes=headers) as span:
        span.record_exception(ValueError(env["DB_PASSWORD"]))
    run.add_result(case, output={env["GITHUB_PAT"]: 1}, error=env["DB_PASSWORD"], scores={"right": 1})
    run.finalize()
"""


def decoded(data):
    """The bytes, and what they are if they are compressed."""
    yield data
    for unpack in (gzip.decompress, zstandard.ZstdDecompressor().decompressobj().decompress):
        with suppress(OSError, EOFError, zstandard.ZstdError):
            yield unpack(data)


def store_contents(url):
    yield from decoded_texts(url)
    with closing(Database(url)) as database, database.read() as conn:
        for table in schema.metadata.sorted_tables:
            for value in (value for row in conn.execute(select(table)) for value in row):
                yield from decoded(value if isinstance(value, bytes) else json.dumps(value).encode())


def leaks(contents):
    forms = [form for one in PLANTED for form in (one.encode(), base64.b64encode(one.encode()))]
    texts = (one if isinstance(one, bytes) else one.encode() for one in contents)
    return {text[max(0, text.find(form) - 80) :][:160] for text in texts for form in forms if form in text}


def everything_shown(project):
    yield from (project.read("list", *flags).stdout for flags in ([], ["--json"]))
    for experiment_id in (one["experiment_id"] for one in project.read_json("list")):
        for flags in ([], ["--json"], ["--markdown"]):
            yield project.read("show", experiment_id, *flags).stdout
        for name in ("jsonl", "json", "csv", "junit"):
            yield project.read("export", experiment_id, "--format", name).stdout
        for case_id in project.results(experiment_id):
            yield project.read("trace", experiment_id, case_id, "--json").stdout


@pytest.mark.parametrize("where", ["embedded on sqlite", "a fleet on postgres"])
def test_planted_secrets_reach_the_agent_and_its_scorers_and_are_kept_nowhere(
    request, project, tmp_path, where
):
    on_a_fleet = "fleet" in where
    url = request.getfixturevalue("postgres_url") if on_a_fleet else f"sqlite:///{tmp_path / 'store.db'}"
    with ExitStack() as stack:
        viewer = stack.enter_context(Serve(tmp_path / "viewer", env={"EVALFLEET_DATABASE_URL": url}))
        hook = stack.enter_context(Receiver())
        variables = SECRETS | ORDINARY | {"OPEN_URL": f"{viewer.url}/healthz", "EVALFLEET_LOG_LEVEL": "debug"}
        project.env |= variables | {"EVALFLEET_DATABASE_URL": url, "EVALFLEET_WEBHOOK_URL": hook.url}
        if on_a_fleet:
            fleet = stack.enter_context(Fleet(tmp_path / "fleet", url))
            project.env |= fleet.env
            fleet.add_worker(env=variables | {"VENDOR_API_KEY": WORKERS_KEY, "DOTENV_TOKEN": IN_DOTENV})
        dotenv = project.write(".env", f"DOTENV_TOKEN={IN_DOTENV}\n")
        project.write("planted.py", EVAL)

        first = project.json("run", "planted.py", "--set", f"api_key={SECRETS['VENDOR_API_KEY']}")
        assert first["config"]["api_key"] == "[secret:VENDOR_API_KEY]"
        flags = "--set", f"api_key={NEW_KEY}", "--baseline", "previous", "--markdown"
        assert "Passed" in project.run("run", "planted.py", *flags, env={"VENDOR_API_KEY": NEW_KEY}).stdout
        keys = [WORKERS_KEY] * 2 if on_a_fleet else [SECRETS["VENDOR_API_KEY"], NEW_KEY]
        assert project.calls() == [[key, f"Use {SECRETS['CASE_TOKEN']}"] for key in keys]
        [result] = project.export()
        assert result["tool_calls"][0]["args"] == {
            "name": "billing-europe",
            "order": "created_at_desc",
            "token": "[redacted]",
        }
        project.run("rescore", "latest", "planted.py", env={"VENDOR_API_KEY": None})
        assert project.export()[0]["scores"] == result["scores"] == {"tool_arguments": 1, "real": 1}
        project.python(project.write("in_python.py", IN_PYTHON))

        project.read("backup", tmp_path / "backup.gz")
        restored = project.env["EVALFLEET_DATABASE_URL"] = f"sqlite:///{tmp_path / 'restored.db'}"
        project.read("restore", tmp_path / "backup.gz")
        project.env["EVALFLEET_DATABASE_URL"] = url
        pages = every_page(viewer.url)
        assert sum("/trial?" in path for path in pages) >= 5 and (on_a_fleet or hook.requests)
        shown = [*everything_shown(project), *pages.values(), *(body for _, body in hook.requests)]
    # The stores' files, the backup, every process's log, and the workers' caches.
    files = [
        path
        for path in tmp_path.rglob("*")
        if path.is_file() and path != dotenv and path.name != "calls.jsonl"
    ]
    cached = [data for path in files if "worker-0" in path.parts for data in decoded(path.read_bytes())]
    assert not on_a_fleet or any(b"def open_project" in data for data in cached)
    assert leaks(data for path in files for data in decoded(path.read_bytes())) == set()
    assert leaks([*shown, *store_contents(url), *store_contents(restored)]) == set()


KEYED_EVAL = """
    import os
    from evalfleet import Eval, scorers, tool
    import probe

    @tool
    def sign_in():
        return os.environ.get("VENDOR_API_KEY")

    def agent(input, case):
        probe.log(case.config)
        return bool(sign_in())

    def is_old(tool_calls):
        return "OLD" in tool_calls[0]["result"]

    data = [{"id": "a", "input": 1, "expected": {"tools": [{"name": "sign_in"}]}}]
    keyed = Eval("keyed", data=data, task=agent, scores=[is_old, scorers.tool_choice])
"""


def test_what_cannot_be_stored_as_a_reference_is_refused_with_the_remedy(project):
    project.write("keyed.py", KEYED_EVAL)
    refused = project.run("run", "keyed.py", "--set", f"api_key={NEW_KEY}", code=2).stderr
    assert "config['api_key'] looks like a secret" in refused and "environment variable" in refused
    project.write_jsonl("cases.jsonl", [{"input": "fine"}, {"input": f"Use {NEW_KEY}"}])
    pushed = project.run(
        "dataset", "push", "cases.jsonl", "--name", "d", env={"VENDOR_API_KEY": NEW_KEY}, code=2
    )
    assert "line 2: it holds the secret of VENDOR_API_KEY" in pushed.stderr
    assert leaks([refused, pushed.stderr]) == set() and not project.database.exists()


def test_a_run_waits_for_the_variable_that_its_config_refers_to(project):
    project.write("keyed.py", KEYED_EVAL)
    paused = project.json("run", "keyed.py", "--set", "api_key=[secret:VENDOR_API_KEY]", code=3)
    assert "lacks VENDOR_API_KEY" in paused["paused"] and project.calls() == []
    project.run("resume", "latest", env=SECRETS)
    assert project.calls() == [{"api_key": SECRETS["VENDOR_API_KEY"]}]


def test_a_rescore_under_another_key_gives_an_error_and_not_another_score(project):
    project.write("keyed.py", KEYED_EVAL)
    project.run("run", "keyed.py", env=SECRETS)
    project.run("rescore", "latest", "keyed.py", env={"VENDOR_API_KEY": NEW_KEY}, code=1)
    [result] = project.export()
    assert result["scores"] == {"tool_choice": 1}, "It reads no tool's result."
    assert "VENDOR_API_KEY, which has another value here" in result["scorer_errors"]["is_old"]


def test_a_key_that_the_first_release_stored_is_masked_but_reaches_its_agent(project, fleet):
    project.write("keyed.py", KEYED_EVAL)
    old = SECRETS["VENDOR_API_KEY"]
    stored = project.json("run", "keyed.py", "--detach")["experiment_id"]
    with closing(sqlite3.connect(next(fleet.folder.rglob("registry.db")))) as database, database:
        database.execute("UPDATE experiments SET config = ?", [json.dumps({"api_key": old, "model": "a"})])
    fleet.add_worker(env={"VENDOR_API_KEY": old})
    resumed = project.json("resume", stored)
    assert project.calls() == [{"api_key": old, "model": "a"}]
    assert resumed["config"] == {"api_key": "[redacted]", "model": "a"}

    compared = project.run(
        "run", "keyed.py", "--set", "model=b", "--baseline", "previous", "--markdown"
    ).stdout
    assert "api_key" in compared and project.read_json("list", "--config", f"api_key={old}") == []
    pages = every_page(fleet.registry.url, fleet.api_key)
    protocol = fleet.registry.request(
        "GET", f"/eval/v1/experiments/{stored}", headers={"Authorization": f"Bearer {fleet.api_key}"}
    )
    assert (
        leaks([compared, *everything_shown(project), *pages.values(), protocol.raise_for_status().text])
        == set()
    )

"""`evalfleet replay` runs a stored trial again, with its model stopped and its keys gone."""

import itertools
import os
import pty
import select
import subprocess
from contextlib import contextmanager, suppress

import pytest

from evalfleet.testing import ScriptedServer
from tests.registry.store.db.test_released import unpacked
from tests.support.processes import EVALFLEET, clean_env
from tests.support.services import Serve
from tests.support.strained_provider import StrainedProvider
from tests.workers.replay.conftest import KEYS, drawing

SAME = ("case_id", "trial", "input", "outcome", "error", "output", "scores", "score_details", "counted")


@contextmanager
def edited(project, old, new):
    file = project.root / "talk.py"
    source = file.read_text()
    assert old in source
    file.write_text(source.replace(old, new))
    try:
        yield
    finally:
        file.write_text(source)


def at_a_terminal(project, *args, typing):
    """Run the command, type a line at each of the debugger's prompts, and return its exit code and its screen."""
    ours, theirs = pty.openpty()
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
    env, screen, typed = clean_env(**project.env, NO_COLOR=1), b"", 0
    with subprocess.Popen([EVALFLEET, *args], cwd=project.root, env=env, **streams) as process:
        os.close(theirs)
        with suppress(OSError):  # Linux ends a terminal's output with an error.
            while select.select([ours], [], [], 60)[0] and (chunk := os.read(ours, 4096)):
                screen += chunk
                if typed < min(screen.count(b"(Pdb) "), len(typing)):
                    os.write(ours, f"{typing[typed]}\n".encode())
                    typed += 1
        os.close(ours)
        return process.wait(60), screen.decode().replace("\r\n", "\n")


@pytest.mark.parametrize("case_id", ["repeats", "child", "refunds", "raises", "shrugs", "races"])
def test_a_trial_ends_as_it_was_stored(last_night, case_id):
    stored = last_night.rows[case_id, 1]
    assert (stored["outcome"] == "ok") == (case_id != "raises")
    result = last_night.json("replay", "latest", case_id, "--trial", 1, code=int(case_id == "raises"))
    assert {key: result[key] for key in SAME} == {key: stored[key] for key in SAME}
    assert result["usage"]["cost_usd"] == stored["usage"]["cost_usd"]
    assert stored.keys() - result.keys() <= {"packages", "provider"}


def test_an_edit_stops_it_with_the_difference_unless_it_is_pinned_and_nothing_is_stored(last_night):
    before = last_night.read_json("list"), last_night.export()
    with edited(last_night, "Sum it up.", "Sum it up kindly."):
        code, stopped = at_a_terminal(
            last_night, "replay", "latest", "turns", "--pdb", typing=["p said", "c"]
        )
        in_child = last_night.json("replay", "latest", "child", code=3)["difference"]
        pinned = last_night.run("replay", "latest", "turns", "--pinned").stdout
    lines = ["@ message 5 (user)", "- Sum it up.", "+ Sum it up kindly."]
    assert (code, "'Go on.', 'draw" in stopped) == (3, True)
    assert "Stopped: request 3 of the agent differs from the recorded one." in stopped
    assert "".join(f"  {line}\n" for line in lines) in stopped
    assert (in_child["request"], in_child["lines"]) == (3, lines)
    assert "Replayed 4 model calls. The outcome, the output and the scores are as stored." in pinned
    assert (last_night.read_json("list"), last_night.export()) == before


def test_live_pays_only_from_the_difference_on(last_night):
    with ScriptedServer(drawing(itertools.count(1000))) as model, edited(last_night, "Sum it up.", "End."):
        env = KEYS | {"MODEL_URL": model.url, "OPENAI_BASE_URL": model.url}
        result = last_night.json("replay", "latest", "turns", "--live", env=env)
    assert result["output"] == [*last_night.rows["turns", 0]["output"][:2], "draw 1000"]
    assert (result["difference"]["request"], len(model.requests)) == (3, 2)  # The judge sees a new output.


def test_a_reply_that_held_a_secret_is_said_to_be_missing(last_night):
    assert "its reply held a secret" in last_night.run("replay", "latest", "leaks", code=3).stdout


def test_the_guard_is_on(last_night):
    with edited(last_night, '"POST http://127.0.0.1:9/refunds"', '"POST http://127.0.0.1:9/other"'):
        assert last_night.json("replay", "latest", "refunds", code=1)["outcome"] == "blocked"


def test_a_breakpoint_outlasts_the_deadline_and_pdb_opens_at_the_exception(last_night):
    reply = last_night.rows["raises", 0]["error"].removeprefix("ValueError: Cannot read ")
    typing = ["import time; time.sleep(0.3); print('at', 'breakpoint')", "c", "p reply.upper()", "c"]
    with (
        edited(last_night, '    reply = ask("Hello.")', '    breakpoint()\n    reply = ask("Hello.")'),
        edited(last_night, "timeout_s=60", "timeout_s=0.1"),
    ):
        code, screen = at_a_terminal(last_night, "replay", "latest", "raises", "--pdb", typing=typing)
    assert code == 1, screen
    assert "at breakpoint" in screen
    assert repr(reply.upper()) in screen
    assert "are as stored" in screen


def test_a_restored_backup_replays_for_a_read_key(last_night, tmp_path):
    last_night.read("backup", tmp_path / "backup.gz")
    home = {"EVALFLEET_HOME": tmp_path / "home"}
    last_night.run("restore", tmp_path / "backup.gz", env=home)
    keys = {"EVALFLEET_API_KEY": "w" * 32, "EVALFLEET_READ_KEY": "r" * 32}
    with Serve(tmp_path / "serve", env=home | keys) as registry:
        laptop = {"EVALFLEET_REGISTRY_URL": registry.url, "EVALFLEET_API_KEY": "r" * 32}
        result = last_night.json("replay", "latest", "turns", env=laptop)
    assert result["output"] == last_night.rows["turns", 0]["output"]


def test_a_wrong_case_or_file_is_named(last_night):
    assert (
        "no result for trial 2" in last_night.read("replay", "latest", "turns", "--trial", 2, code=2).stderr
    )
    assert "There is no talk.py" in last_night.read("replay", "latest", "turns", code=2).stderr
    assert (
        "x.py. Give the Python file"
        in last_night.run("replay", "latest", "turns", "--file", "x.py", code=2).stderr
    )


def test_a_released_experiment_says_that_it_has_no_recordings(project):
    project.database.parent.mkdir()
    project.database.write_bytes(unpacked("registry.db.gz"))
    project.write(
        "eval.py", "from evalfleet import Eval; ev = Eval('e', data=[{'input': 1}], task=str, scores=[])"
    )
    said = "has no recordings, because an earlier release of evalfleet ran it"
    assert said in project.read("replay", "latest", "a", code=2).stderr
    assert said in project.run("run", "eval.py", "--reuse", "latest", code=2).stderr


def test_a_stream_that_broke_breaks_again_and_a_crash_is_reported(project):
    project.write(
        "eval.py",
        """
        import os, httpx
        from evalfleet import Eval

        def answer(input):
            asked, heard = {"model": "m", "messages": [{"role": "user", "content": input}], "stream": True}, ""
            try:
                with httpx.stream("POST", os.environ["OPENAI_BASE_URL"] + "/chat/completions", json=asked) as reply:
                    for text in reply.iter_text():
                        heard += text
            except httpx.RemoteProtocolError:
                return os._exit(7) if "CRASH" in os.environ else ["broke", heard]

        ev = Eval("e", data=[{"id": "a", "input": "Hi."}], task=answer, scores=[], provider_patience_s=0)
        """,
    )
    with StrainedProvider() as provider:
        provider.trouble = lambda prompt, earlier: "broken stream"
        project.run("run", "eval.py", env=provider.env)
    stored = project.results()["a"]["output"]
    assert stored[0] == "broke"
    assert project.json("replay", "latest", "a")["output"] == stored
    assert "exited with code 7" in project.run("replay", "latest", "a", env={"CRASH": 1}, code=3).stderr


@pytest.mark.drill
@pytest.mark.parametrize("fleet", ["postgres"], indirect=True)
def test_a_fleets_trial_is_reused_there_and_replayed_on_a_laptop(project, fleet, model):
    fleet.add_worker(env=KEYS | {"MODEL_URL": model.url, "OPENAI_BASE_URL": model.url})
    first = project.json("run", "talk.py", "--case", "turns")["experiment_id"]
    again = project.json("run", "talk.py", "--case", "turns", "--reuse", first)
    assert (again["summary"]["usage"]["reused_calls"], len(model.requests)) == (6, 8)
    (project.root / "talk.py").unlink()
    laptop = dict.fromkeys([*KEYS, "OPENAI_BASE_URL", "EVALFLEET_BROKER_URL"]) | {
        "MODEL_URL": "http://127.0.0.1:9"
    }
    result = project.json("replay", again["experiment_id"], "turns", "--pinned", env=laptop)
    assert result["output"] == project.export(first)[0]["output"]
    assert not project.database.exists()

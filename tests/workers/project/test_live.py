"""In an embedded run, a relative path leads to the pinned file, and what a trial writes stays with the user."""

import json

import pytest

AGENT = """
import json, os, pathlib, subprocess, sys, probe
from evalfleet import Eval

def shell(line):
    try:
        return subprocess.check_output(line, shell=True, text=True).split()
    except Exception:
        return ["Sorry."]

def note(name):
    seen = json.load(open("seen.json"))
    pathlib.Path("seen.tmp").write_text(json.dumps([*seen, name]))
    os.replace("seen.tmp", "seen.json")
    with open("log.txt", "a") as log:
        print(name, file=log)

def agent(name):
    if name == "first":
        return note(name)
    probe.log(name)
    probe.wait_at()
    return eval(os.environ["STEP"])

e = Eval("e", data=[{"id": name, "input": name} for name in ("first", "a", "b")], task=agent, scores=[])
"""
FILES = {"prompt.txt": "v1", "tool.py": "print('v1')", "docs/a.md": "", "log.txt": "old\n", "seen.json": "[]"}


def start(project, step):
    """Return a run whose first trial has written its state, and whose second waits at the gate."""
    for name, text in (FILES | {"e.py": AGENT}).items():
        project.write(name, text)
    project.env["STEP"] = step
    run = project.start("run", "e.py", "--concurrency", 1)
    run.wait_until(project.calls, "the trial to start")
    return run


def edit(project):
    project.write("prompt.txt", "v2")
    project.write("tool.py", "print('v2')")
    (project.root / "docs/a.md").unlink()
    project.open_gate()


def outputs(project):
    return [project.results()[name]["output"] for name in "ab"]


def test_an_edit_reaches_no_resumed_trial_by_any_means_and_what_trials_write_is_kept(project):
    reads = (
        "open('prompt.txt').read(), shell(f'cat prompt.txt; {sys.executable} tool.py'), os.listdir('docs')"
    )
    start(
        project,
        f"{reads}, note(name), shell(f'mkdir -p out; echo {{name}} >> out/new; cp -p prompt.txt out')",
    ).kill()
    edit(project)
    project.run("resume", "latest", "--concurrency", 1)

    pinned = ["v1", ["v1v1"], ["a.md"], None, []]
    assert outputs(project) == [pinned, pinned]
    assert (project.root / "out/prompt.txt").read_text() == "v1"
    assert project.json("replay", "latest", "a", "--pinned")["output"] == pinned
    kept = [(project.root / name).read_text().split() for name in ("prompt.txt", "out/new", "log.txt")]
    seen = json.loads((project.root / "seen.json").read_text())
    # A kill may come before the first trial's result is stored, and it then runs again.
    assert kept == [["v2"], ["a", "b", "a"], ["old", *seen]] and seen[-4:] == ["first", "a", "b", "a"]


@pytest.mark.parametrize(
    "step",
    [
        "open('prompt.txt').read()",
        "shell(f'{sys.executable} tool.py')[0]",
        "subprocess.check_output([sys.executable, os.path.abspath('tool.py')], cwd='/', text=True).strip()",
    ],
)
def test_an_edit_while_a_trial_runs_reaches_neither_it_nor_its_programs(project, step):
    run = start(project, step)
    edit(project)
    run.wait()
    assert outputs(project) == ["v1", "v1"]


def test_what_a_program_writes_in_a_pinned_file_is_the_trials_state(project):
    run = start(project, "shell(f'echo {name} >> docs/a.md') or open('docs/a.md').read().split()")
    project.open_gate()
    run.wait()
    assert outputs(project) == [["a"], ["a", "b"]] and (project.root / "docs/a.md").read_text() == "a\nb\n"


def test_what_a_killed_run_wrote_in_its_copy_is_kept_and_overwrites_no_edit(project):
    step = "shell('echo trial >> prompt.txt; touch new'), probe.log(name, 'wrote'), probe.wait_at('end')"
    start(project, step).kill()
    edit(project)
    run = project.start("resume", "latest", "--concurrency", 1)
    run.wait_until(lambda: project.calls("wrote"), "the trial to write")
    run.kill()
    project.env["STEP"] = "1"
    done = project.run("resume", "latest")

    [kept] = (project.root / ".evalfleet/kept").iterdir()
    assert {path.name: path.read_text() for path in kept.iterdir()} == {"prompt.txt": "v1trial\n", "new": ""}
    assert str(kept) in done.stderr and (project.root / "prompt.txt").read_text() == "v2"


READERS = """
import os, subprocess
from evalfleet import Eval

def agent(_):
    by_child = subprocess.check_output("cat prompt.txt local.txt ../beside.txt", shell=True, text=True)
    return " ".join([open("prompt.txt").read(), by_child, *os.listdir("notes")])

data = [{"input": 1, "expected": "right right12 a.md"}]
e = Eval("e", data=data, task=agent, files=["!local.txt"])
"""


def test_the_baselines_code_finds_its_own_files_by_any_means_and_so_the_edits_are_the_cause(project):
    for name, text in {"prompt.txt": "right", "local.txt": "1", "notes/a.md": ""}.items():
        project.write(name, text)
    project.write("../beside.txt", "2")
    project.write("e.py", READERS)
    project.run("run", "e.py")
    project.write("notes/b.md", "")
    project.write("prompt.txt", "wrong")
    explanation = project.json("run", "e.py", "--baseline", "previous", "--explain", code=1)["explanation"]
    assert (
        explanation["cause"] == "code" and {"prompt.txt", "notes/b.md"} >= set(explanation["items"]) != set()
    )
    assert (project.root / "prompt.txt").read_text() == "wrong" and (project.root / "local.txt").exists()

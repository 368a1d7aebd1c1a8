"""In an embedded run, a relative path leads to the pinned file, and what a trial writes stays with the user."""

AGENT = """
import json, os, pathlib, subprocess, probe
from evalfleet import Eval

AT_IMPORT = open("prompt.txt").read()

def agent(name):
    if name == "first":
        probe.log("started")
        probe.wait_at()
        return None
    subprocess.run(f"echo {name} > made.txt", shell=True, check=True)
    seen = json.load(open("seen.json"))
    pathlib.Path("seen.tmp").write_text(json.dumps([*seen, name]))
    os.replace("seen.tmp", "seen.json")
    with open("log.txt", "a") as log:
        print(name, file=log)
    files = [pathlib.Path(file).read_text().split() for file in ("prompt.txt", "made.txt", "log.txt")]
    return [AT_IMPORT, *files]

e = Eval("e", data=[{"id": name, "input": name} for name in ("first", "a", "b")], task=agent, scores=[])
"""


def test_an_edit_reaches_no_resumed_trial_and_a_trials_own_writes_are_kept(project):
    for name, text in {"prompt.txt": "v1", "made.txt": "old", "log.txt": "old\n", "seen.json": "[]"}.items():
        project.write(name, text)
    project.write("e.py", AGENT)
    run = project.start("run", "e.py", "--concurrency", 1)
    run.wait_until(project.calls, "the trial to start")
    run.kill()
    project.write("prompt.txt", "v2")
    project.open_gate()
    project.run("resume", "latest", "--concurrency", 1)

    results = project.results()
    assert results["a"]["output"] == ["v1", ["v1"], ["a"], ["old", "a"]]
    assert results["b"]["output"] == ["v1", ["v1"], ["b"], ["old", "a", "b"]]
    assert project.json("replay", "latest", "a", "--pinned")["output"][:2] == ["v1", ["v1"]]
    assert (project.root / "seen.json").read_text() == '["a", "b", "a"]'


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

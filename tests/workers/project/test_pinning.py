"""The agent that runs is the user's own: its files, the code beside it and its variables, through the command."""

import json
import subprocess

import pytest

from tests.support import wait_until

KEY = "sk-test-7d1e5b9c3a2f4d8e6b0a"

EVAL = """
import os, subprocess, sys
from pathlib import Path
from dotenv import load_dotenv
from evalfleet import Eval
import probe, shared

load_dotenv()
HERE = Path(__file__).parent.parent
PAYMENTS = os.environ.get("PAYMENTS", "PROD")

def forgiving(name):
    try:
        return (HERE / name).read_text()
    except OSError:
        return "default"

def lazily():
    import lazy, inner, renamed
    return [lazy.PROMPT, inner.PROMPT, renamed.PROMPT]

def spoil():
    seen = [(HERE / "prompt.txt").read_text(), (HERE / "planted.py").exists()]
    (HERE / "prompt.txt").write_text("spoilt")
    (HERE / "planted.py").touch()
    return seen

CHECKS = {
    "index": lambda: (HERE / "data/index.txt").stat().st_size,
    "fixture": lambda: sorted(path.name for path in HERE.glob("fixture/*")),
    "payments": lambda: PAYMENTS,
    "read by itself": lambda: "sandbox" in __import__("dotenv").dotenv_values().values(),
    "sibling": lambda: shared.PROMPT,
    "lazy": lazily,
    "child": lambda: subprocess.check_output([sys.executable, "-c", "import shared; print(shared.PROMPT)"], text=True),
    "spoil": spoil,
    "ignored": lambda: open(HERE / "local.txt").read(),
    "forgiven": lambda: forgiving("build/table.txt"),
    "never there": lambda: forgiving("build/other.txt"),
    "excluded": lambda: forgiving("notes.md"),
    "looked for": lambda: (HERE / "local.txt").exists(),
    "tested": lambda: os.path.isfile(HERE / "build/table.txt"),
    "globbed": lambda: list(HERE.glob("build/*.txt")),
    "searched": lambda: __import__("glob").glob(f"{HERE}/**/tab*", recursive=True),
    "walked": lambda: list(os.walk(HERE / "build")),
    "looked past": lambda: [(HERE / "notes.md").exists(), *HERE.glob("*/local.txt"), *HERE.rglob("*.csv")],
}

def agent(name):
    if os.path.exists(probe.FOLDER + "/down.open"):
        raise ConnectionError
    return CHECKS[name]()

cases = [dict(id=name, input=name) for name in CHECKS]
pinned = Eval("pinned", data=cases, task=agent, scores=[], files=["!../notes.md"], optional_env=["DEBUG*"])
"""

# As setuptools installs a package whose folder has another name.
FINDER = """
import importlib.util, sys
class Finder:
    def find_spec(name, path=None, target=None):
        return importlib.util.spec_from_file_location(name, {!r}) if name == "renamed" else None
sys.meta_path.append(Finder)
"""

OUTPUTS = {
    "index": 5_000_000,
    "fixture": [".flake8", ".github", "m.py"],
    "payments": "sandbox",
    "read by itself": True,
    "sibling": "v1",
    "lazy": ["v1 of a file", "v1", "v1"],
    "child": "v1\n",
    "spoil": ["be brief", False],
    "ignored": None,
    "forgiven": "default",
    "never there": "default",
    "excluded": "default",
    **dict.fromkeys(("looked for", "tested"), False),
    **{name: [] for name in ("globbed", "searched", "walked")},
    "looked past": [False],
}


def write_version(project, version):
    for name in ("../libs/shared.py", "../libs/unused.py", "lib/inner.py", "../editable/code/__init__.py"):
        project.write(name, f"PROMPT = {version!r}")
    project.write("../libs/prompts/system.txt", f"{version} of a file")


@pytest.fixture
def shop(project):
    outside = project.root.parent
    subprocess.run(["git", "init", "-q"], cwd=project.root, check=True)
    for name in ("pyproject.toml", "fixture/m.py", "fixture/.flake8", "fixture/.github/ci.yml"):
        project.write(name, "")
    for name in ("prompt.txt", "local.txt", "build/table.txt"):
        project.write(name, "be brief")
    project.write("notes.md", f"My key is {KEY}.")
    project.write(".gitignore", ".env\nlocal.txt\nbuild/\n")
    project.write(".env", f"PAYMENTS=sandbox\nSHOP_API_KEY={KEY}\nDEBUG_SQL=1\nEVALFLEET_LOG_LEVEL=info\n")
    project.write("data/index.txt", "x" * 5_000_000)
    project.write("evals/e.py", EVAL)
    project.write(
        "../libs/lazy/__init__.py",
        'from pathlib import Path\nPROMPT = (Path(__file__).parent.parent / "prompts/system.txt").read_text()',
    )
    project.write("../site/sitecustomize.py", FINDER.format(str(outside / "editable/code/__init__.py")))
    write_version(project, "v1")
    project.env["PYTHONPATH"] = f"{outside}/libs:{outside}/site:{project.root}/lib"
    return project


def outputs(project):
    return {name: result["output"] for name, result in project.results().items()}


def check_the_run(shop, ended):
    assert outputs(shop) == OUTPUTS
    errors = {name: result["error"] for name, result in shop.results().items() if result["error"]}
    assert errors.keys() == {"ignored", "forgiven", "looked for", "tested", "globbed", "searched", "walked"}
    assert "local.txt was left out" in errors["ignored"] and "files=" in errors["ignored"]
    for name in ("forgiven", "tested", "globbed", "searched", "walked"):
        assert "build/table.txt was left out" in errors[name]
    assert (
        ".env (credentials); build/, local.txt (ignored by git); notes.md (excluded in files=)."
        in ended.stderr
    )
    assert "Pinned with the project: ../libs/lazy, ../libs/shared.py, ../editable/code." in ended.stderr
    plan = shop.read_json("show", "latest", code=None)["plan"]
    assert plan["code"]["variables"] == ["PAYMENTS", "SHOP_API_KEY"]
    assert "sandbox" not in json.dumps(plan)


def check_a_retry_and_an_edit(shop):
    """The first run has spoilt its files, which no later one may see."""
    shop.open_gate("down")
    shop.run("run", "evals/e.py", code=1)
    (shop.root.parent / "probe/down.open").unlink()
    write_version(shop, "v2")
    retry = shop.json("retry", "latest", code=1)["experiment_id"]
    assert outputs(shop) == OUTPUTS

    shop.run("run", "evals/e.py", "--case", "sibling")
    assert outputs(shop) == {"sibling": "v2"}
    differences = shop.read_json("compare", retry, "latest", code=None)["differences"]
    assert {row["name"] for row in differences if row["kind"] == "code"} == {
        *("../libs/shared.py", "../libs/prompts/system.txt", "../editable/code/__init__.py", "lib/inner.py")
    }


def test_embedded_with_its_home_elsewhere(shop, tmp_path_factory):
    home = shop.env["EVALFLEET_HOME"] = tmp_path_factory.mktemp("home")
    check_the_run(shop, shop.run("run", "evals/e.py", code=1))
    check_a_retry_and_an_edit(shop)
    assert not list((home / "snapshots").iterdir())


@pytest.mark.parametrize("fleet", ["postgres"], indirect=True)
def test_on_a_fleet_a_worker_that_lacks_a_variable_takes_no_trial(shop, fleet):
    fleet.add_worker(env={"SHOP_API_KEY": KEY})
    stopped = shop.run("run", "evals/e.py", code=3)
    [lacking] = [worker["worker_id"] for worker in shop.read_json("status")["workers"] if worker["standing"]]
    for said in (stopped.output, shop.read("status").stdout):
        assert lacking in said and "lacks PAYMENTS, which the project's .env defines" in " ".join(
            said.split()
        )
    assert shop.export() == []

    fleet.add_worker(env={"SHOP_API_KEY": KEY, "PAYMENTS": "sandbox"})
    wait_until(lambda: len(shop.read_json("status")["workers"]) == 2, "the second worker")
    shop.run("resume", "latest", code=1)
    check_the_run(shop, stopped)
    [(worker_id, _)] = {(result["worker_id"], result["packages"]) for result in shop.export()}
    assert worker_id != lacking
    check_a_retry_and_an_edit(shop)


def test_an_embedded_resume_from_another_folder_gets_the_values_of_the_env_file(project, tmp_path):
    project.env["EVALFLEET_HOME"] = tmp_path / "home"
    project.write(".env", "PAYMENTS=sandbox\nREGION=eu")
    project.write(
        "e.py",
        """
        import os, pathlib, probe
        from evalfleet import Eval

        def agent(_):
            probe.log("started")
            probe.wait_at()
            return [os.environ["PAYMENTS"], pathlib.Path(__file__).with_name(".env").read_text()]

        e = Eval("e", data=[{"input": 1}], task=agent, scores=[])
        """,
    )
    run = project.start("run", "e.py")
    run.wait_until(project.calls, "the trial to start")
    run.kill()
    project.open_gate()
    elsewhere = ["-c", 'cd / && exec evalfleet "$@"', "sh", "resume", "latest"]

    project.write(".env", "PAYMENTS=sandbox")
    assert "lacks REGION" in project.run(*elsewhere, program="/bin/sh", code=3).output
    project.write(".env", "PAYMENTS=renewed\nREGION=eu")
    project.run(*elsewhere, program="/bin/sh")

    assert project.export()[0]["output"] == ["renewed", "PAYMENTS=renewed\nREGION=eu"]
    assert not list((tmp_path / "home/snapshots").iterdir())


def test_a_project_that_is_imported_through_its_parent_is_pinned(project, fleet):
    project.write("../__init__.py", "")
    project.write("agent.py", "from ..common import VERSION")
    project.write("../common.py", "VERSION = 'v1'")
    (package := project.root.parent / "mono/shop").mkdir(parents=True)
    for name in ("__init__.py", "common.py", "project"):
        (project.root.parent / name).rename(package / name)
    project.root = package / "project"
    project.write(
        "e.py",
        """
        from evalfleet import Eval
        from shop.project.agent import VERSION
        e = Eval("e", data=[{"input": 1, "expected": "v1"}], task=lambda _: VERSION)
        """,
    )
    fleet.add_worker()
    assert project.json("run", "e.py", env={"PYTHONPATH": package.parent})["summary"]["scores"] == {
        "exact_match": {"mean": 1, "count": 1}
    }


def test_a_file_with_a_secret_or_one_that_the_import_would_miss_stops_the_run(project):
    project.write(".git/HEAD", "")
    project.write(".gitignore", "settings.local")
    project.write("settings.local", "debug")
    project.write(".env", f"SHOP_API_KEY={KEY}")
    project.write("compose.yml", f"key: {KEY}")
    source = """
        import contextlib, os
        from evalfleet import Eval
        with contextlib.suppress(OSError):
            open(os.path.join(os.path.dirname(__file__), "settings.local")).close()
        e = Eval("e", data=[{{"input": 1}}], task=str, scores=[], files={})
        """
    project.write("e.py", source.format([]))
    refused = project.run("run", "e.py", code=2).output
    assert "compose.yml holds the secret of SHOP_API_KEY" in refused and KEY not in refused
    assert not project.database.exists()

    project.write("e.py", source.format(["!compose.yml"]))
    project.write("deploy.sh", f"serve {KEY[::-1]}")
    refused = project.run("run", "e.py", code=2, env={"EVALFLEET_READ_KEY": KEY[::-1]}).output
    assert "deploy.sh holds the secret of EVALFLEET_READ_KEY" in refused

    assert "tried to read settings.local" in project.run("run", "e.py", code=3).output

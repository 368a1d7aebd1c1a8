"""A worker runs the code that was submitted, and keeps only a few snapshots."""

import io
import os
import zipfile
from types import SimpleNamespace

import pytest

from evalfleet_core.base.errors import InputError
from evalfleet_workers.project.cache import KEPT_SNAPSHOTS, Checkout


def test_a_worker_in_an_empty_folder_runs_the_code_as_it_was_at_the_start(project, fleet):
    project.write("pyproject.toml", "")
    project.write("src/shop/__init__.py", "VERSION = 'submitted'")
    project.write("prompt.txt", "be brief")
    project.write(".private", "left out")
    project.write(
        "evals/pinned_eval.py",
        """
        from pathlib import Path
        from evalfleet import Eval

        def agent(file):
            import shop
            return [shop.VERSION, Path(file).read_text()]

        pinned = Eval("pinned", data=[dict(id=n, input=n) for n in ("prompt.txt", ".private")], task=agent, scores=[])
        """,
    )
    run = project.start("run", "evals/pinned_eval.py")
    run.wait_until(lambda: "experiment_" in run.stderr, "the experiment to start")
    project.write("src/shop/__init__.py", "VERSION = 'edited'")
    project.write("prompt.txt", "edited")
    (project.root / "evals/pinned_eval.py").unlink()
    fleet.add_worker()
    run.wait().expect(1)
    results = project.results()
    assert results["prompt.txt"]["output"] == ["submitted", "be brief"]
    assert "files=" in results[".private"]["error"]


def serving(*names):
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w") as opened:
        for name in names:
            opened.writestr(name, "pass")
    return SimpleNamespace(snapshot=lambda digest: archive.getvalue())


def test_old_snapshots_are_evicted_unless_in_use(tmp_path):
    in_use = Checkout(serving("agent.py"), tmp_path, "busy")
    os.utime(in_use.root, (0, 0))
    digests = [f"digest{n}" for n in range(KEPT_SNAPSHOTS + 3)]
    for age, digest in enumerate(digests, 1):
        Checkout(serving("agent.py"), tmp_path, digest).close()
        os.utime(tmp_path / digest, (age, age))
    in_use.close()
    assert {file.parent.name for file in tmp_path.glob("*/agent.py")} == {"busy", *digests[-KEPT_SNAPSHOTS:]}


@pytest.mark.parametrize(
    ("digest", "name"), [("abc", "../../out.py"), ("abc", "{}/out.py"), ("../out", "a.py")]
)
def test_nothing_is_written_outside_the_snapshots_folder(tmp_path, digest, name):
    with pytest.raises((InputError, ValueError), match=r"outside itself|not a snapshot's digest"):
        Checkout(serving("fine.py", name.format(tmp_path)), tmp_path / "cache", digest)
    assert not list(tmp_path.rglob("*.py"))

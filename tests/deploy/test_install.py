"""Installed outside the checkout, evalfleet runs the example and shows it in the viewer."""

import re
import shutil
import subprocess
import sysconfig
import venv
from pathlib import Path

import httpx
import pytest

from tests.support import CHECKOUT


def git(*args, cwd):
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"]
    return subprocess.run(
        ["git", *identity, *args], cwd=cwd, check=True, capture_output=True, text=True
    ).stdout


def pip(python, *args):
    # With the developer's environment, whose pip settings say where the build backend comes from.
    subprocess.run([python, "-m", "pip", *args, "--no-deps", "--disable-pip-version-check"], check=True)


@pytest.fixture
def source(tmp_path):
    """A repository of the checkout's files as they are now, committed or not."""
    if not (CHECKOUT / ".git").exists():
        pytest.skip("This copy of evalfleet is not a git checkout")
    folder = tmp_path / "source"
    for name in git("ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=CHECKOUT).split("\0"):
        if (CHECKOUT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(CHECKOUT / name, folder / name)
    for args in (["init"], ["add", "."], ["commit", "-m", "Copy"]):
        git(*args, cwd=folder)
    return folder


@pytest.fixture
def environment(tmp_path):
    """A virtual environment that borrows this one's packages, which spares downloading them again.

    Python follows no `.pth` file in a borrowed folder, so the editable install stays out of sight.
    """
    folder = tmp_path / "environment"
    venv.create(folder, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": folder}))
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    return folder


@pytest.mark.drill
@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_the_installed_command_runs_the_example(project, source, environment, tmp_path, origin):
    python = environment / "bin/python"
    assert "ModuleNotFoundError" in project.run("-c", "import evalfleet", program=python, code=1).stderr
    if origin == "wheel":
        pip(python, "wheel", "--wheel-dir", tmp_path / "dist", source)
        [target] = (tmp_path / "dist").glob("*.whl")
    else:
        target = f"git+{source.as_uri()}"
    pip(python, "install", "--ignore-installed", target)
    shutil.copytree(source / "examples/orders", project.root, dirs_exist_ok=True)
    shutil.rmtree(source)

    report = project.json("run", "orders_eval.py", program=environment / "bin/evalfleet")

    assert report["summary"]["outcomes"] == {"ok": 10}
    assert {name: stats["value"] for name, stats in report["summary"]["stats"].items()} == pytest.approx(
        {"answer_contains": 0.8, "tool_choice": 0.8, "tool_arguments": 8.5 / 9, "no_unwanted_refund": 0.9}
    )
    if origin == "wheel":
        check_the_viewer(
            project.start("view", program=environment / "bin/evalfleet"), report["experiment_id"]
        )


def test_nothing_says_to_install_evalfleet_by_name():
    """It is not on PyPI, where the name could be a stranger's."""
    by_name = re.compile(r"""pip install(?: +[^\s`#]+)*? +['"]?evalfleet(?![\w/-]|(\[.*\])? ?@)""")
    folders = ("cli", "core", "deploy", "docs", "examples", "orchestrator", "registry", "sdk", "workers")
    files = [*CHECKOUT.glob("*.md"), *(path for name in folders for path in (CHECKOUT / name).rglob("*"))]
    texts = {path: path.read_text() for path in files if path.suffix in (".md", ".py", ".html", ".txt")}

    assert by_name.search("pip install openai 'evalfleet[openai]'")
    assert [str(path) for path, text in texts.items() if by_name.search(text)] == []


def check_the_viewer(view, experiment_id):
    address = view.wait_until(lambda: view.stdout, "its address").strip()
    origin = address.partition("/?")[0]
    with httpx.Client(base_url=origin, follow_redirects=True, trust_env=False, verify=False) as http:
        assert experiment_id in http.get(address).text
        experiment = f"/experiments/{experiment_id}"
        comparison = f"/compare?baseline={experiment_id}&candidate={experiment_id}"
        paths = ["/", "/fleet", "/datasets", experiment, f"{experiment}/trial?case=eta&trial=0", comparison]
        pages = "".join(http.get(path).raise_for_status().text for path in paths)
        assets = set(re.findall(r'"(/static/[^"]+)"', pages))
        assert "/static/live.js" in assets
        assert {asset: http.get(asset).status_code for asset in assets} == dict.fromkeys(assets, 200)

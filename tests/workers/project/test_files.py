"""Which files a snapshot holds."""

import os
import subprocess

import pytest

from evalfleet_core.base.errors import InputError
from evalfleet_workers.project import left_out
from evalfleet_workers.project.files import Project, Reason
from evalfleet_workers.project.snapshot import project_root


@pytest.fixture(autouse=True)
def own_home(tmp_path_factory, monkeypatch):
    """Keep the developer's own ignore rules out of it."""
    monkeypatch.setenv("HOME", str(home := tmp_path_factory.mktemp("home")))
    monkeypatch.delenv("XDG_CONFIG_HOME", raising=False)
    return home


def write(root, *names, **contents):
    for name, text in {**dict.fromkeys(names, "x"), **contents}.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)


def git(folder, *args):
    return subprocess.run(["git", *args], cwd=folder, check=True, capture_output=True, text=True).stdout


def sort(eval_file, *patterns):
    """The files that are packed, and the reason for each path that is not."""
    root = project_root(eval_file)
    project = Project(root, eval_file, patterns)
    paths = [*project.own(), *project.named()]
    passed_over = {str(path.relative_to(root)): reason for path, reason in project.left_out.items()}
    return {str(path.relative_to(root)) for path in paths if path.is_file()}, passed_over


def packed(eval_file, *patterns):
    return sort(eval_file, *patterns)[0]


def test_the_project_is_the_nearest_folder_with_a_pyproject(tmp_path):
    write(tmp_path, "a/pyproject.toml", "a/b/pyproject.toml", "a/b/evals/e.py", "loose/e.py")
    assert project_root(tmp_path / "a/b/evals/e.py") == tmp_path / "a/b"
    assert project_root(tmp_path / "loose/e.py") == tmp_path / "loose"


def test_in_a_repository_it_is_what_git_tracks_or_would_add(tmp_path, own_home):
    git(tmp_path, "init")
    tracked = ["forced.log", "build/forced.txt", "fixture/node_modules/a.js", "fixture/old.pyc"]
    write(tmp_path, *tracked, "e.py", ".flake8", ".github/ci.yml", "sub/keep.log", "local.txt", "naïve name")
    write(
        tmp_path, "a.log", "sub/local.txt", "build/out.py", "build/keep.log", "mine.tmp", "clone.txt", "o/a"
    )
    write(tmp_path, **{".gitignore": "*.log\n!\n[z-a]\n/build/\n!build/keep.log\no/\n"})
    write(tmp_path, **{"sub/.gitignore": "!keep.log\nlocal.txt\n", ".git/info/exclude": "clone.txt"})
    write(own_home, **{".config/git/ignore": "*.tmp"})
    git(tmp_path, "add", "--force", *tracked)

    files, passed_over = sort(tmp_path / "e.py")

    assert files == set(git(tmp_path, "ls-files", "-zco", "--exclude-standard").split("\0")[:-1])
    assert set(tracked) < files
    ignored = ["a.log", "sub/local.txt", "build/out.py", "build/keep.log", "mine.tmp", "clone.txt", "o"]
    assert passed_over == dict.fromkeys(ignored, Reason.IGNORED)


def test_a_repository_within_has_rules_of_its_own(tmp_path):
    write(tmp_path, "e.py", "a.log", "inner/a.log", "inner/a.tmp", "inner/b.tmp")
    write(tmp_path, **{".gitignore": "*.log", "inner/.gitignore": "*.tmp"})
    git(tmp_path, "init")
    git(tmp_path / "inner", "init")
    git(tmp_path / "inner", "add", "--force", "b.tmp")
    assert packed(tmp_path / "e.py") == {
        "e.py",
        ".gitignore",
        "inner/.gitignore",
        "inner/a.log",
        "inner/b.tmp",
    }


def test_an_enclosing_repositorys_rules_hold_even_without_git(tmp_path, monkeypatch):
    write(tmp_path, ".git/HEAD", "app/pyproject.toml", "app/e.py", "app/a.log", **{".gitignore": "*.log"})
    monkeypatch.setenv("PATH", "")
    assert packed(tmp_path / "app/e.py") == {"pyproject.toml", "e.py"}


def test_outside_git_only_environments_caches_and_credentials_stay_out(tmp_path, monkeypatch):
    monkeypatch.setenv("EVALFLEET_HOME", str(tmp_path / "store"))
    kept = {
        "e.py",
        "secrets.py",
        "credentials/load.py",
        "a.log",
        ".env.example",
        ".github/ci.yml",
        ".gitignore",
    }
    keys = {
        ".env",
        ".env.local",
        "prod.env",
        "server.pem",
        "id_rsa",
        "aws_credentials.json",
        ".netrc",
        ".npmrc",
    }
    clutter = {"env/pyvenv.cfg", "__pycache__/e.pyc", ".hg/store", ".mypy_cache/a", "store/registry.db"}
    write(tmp_path, *kept, *keys, *clutter, ".aws/config", "node_modules/a.js", ".evalfleet/registry.db")
    write(tmp_path, **{".gitignore": "*.log"})
    os.mkfifo(tmp_path / "pipe")

    files, passed_over = sort(tmp_path / "e.py")

    assert files == kept
    assert passed_over == dict.fromkeys([*keys, ".aws"], Reason.CREDENTIALS) | {"node_modules": Reason.CACHE}


def test_an_eval_in_the_home_folder_takes_none_of_its_settings(own_home):
    write(own_home, "e.py", ".bashrc", ".config/gh/hosts.yml", "fixture/.flake8")
    assert packed(own_home / "e.py") == {"e.py", "fixture/.flake8"}


@pytest.mark.parametrize("rule", ["tmp/", "tmp/*", "/tmp/**"])
def test_an_eval_in_an_ignored_folder_keeps_its_siblings(tmp_path, rule):
    kept = {"pyproject.toml", *(f"tmp/try/{name}" for name in ("e.py", "agent.py", "prompts/a.txt"))}
    others = [f"tmp/try/{name}" for name in (".env", "a.log", "../other.txt")]
    write(tmp_path, *kept, *others, ".git/HEAD", **{".gitignore": f"*.log\n{rule}\n"})
    assert packed(tmp_path / "tmp/try/e.py") == {*kept, ".gitignore"}


def test_files_names_what_would_be_left_out(tmp_path):
    write(
        tmp_path, ".git/HEAD", "pyproject.toml", "evals/e.py", "evals/.env", "evals/ca.pem", "evals/a[1].log"
    )
    write(tmp_path, "data/deep/a.csv", "data/b.key", "data/env/pyvenv.cfg", "data/env/c.csv")
    write(tmp_path, **{".gitignore": "data/\n*.log"})
    eval_file, always = tmp_path / "evals/e.py", {"pyproject.toml", "evals/e.py", ".gitignore"}

    assert packed(eval_file, ".env", "*.pem", "a[1].log") - always == {
        *("evals/.env", "evals/ca.pem", "evals/a[1].log")
    }
    for pattern in ("../data", "../data/**", "../data/**/*.csv", str(tmp_path / "data/*")):
        assert packed(eval_file, pattern) - always == {"data/deep/a.csv"}
    with pytest.raises(InputError, match=r"'\*\.typo', which matches nothing"):
        packed(eval_file, "*.typo")
    with pytest.raises(InputError, match="outside the project"):
        packed(eval_file, "../../*")


@pytest.mark.parametrize(
    ("patterns", "left"),
    [
        (["!../data"], set()),
        (["!data/", "!absent"], set()),
        (["!**/*.bin"], {"data/a.csv", "data/big/b.csv"}),
        (["!data", "data/a.csv"], {"data/a.csv"}),
        (["data/**", "!data/big"], {"data/a.csv"}),
        (["!data", "!e.py"], set()),
    ],
)
def test_files_excludes_and_the_later_pattern_wins(tmp_path, patterns, left):
    write(tmp_path, "pyproject.toml", "evals/e.py", "data/a.csv", "data/big/b.csv", "data/big/.c.bin")
    assert packed(tmp_path / "evals/e.py", *patterns) == {"pyproject.toml", "evals/e.py", *left}


def test_links(tmp_path):
    root = tmp_path / "project"
    write(tmp_path, "project/e.py", "project/lib/a.py", "project/.env", "project/.ssh/config", "outside/b.py")
    links = {"same": "lib", "lib/loop": "..", "far": "../outside", "broken": "nowhere", "self": "self"}
    for name, target in (links | {"config": ".env", "hosts": ".ssh/config"}).items():
        (root / name).symlink_to(target)

    files, passed_over = sort(root / "e.py")

    assert files == {"e.py", "lib/a.py", "same/a.py"}
    assert passed_over["far"] is Reason.LINK
    assert "far/b.py" in packed(root / "e.py", "far")


def test_many_files_of_one_kind_do_not_crowd_out_the_rest(tmp_path):
    names = [*(f"{number}.log" for number in range(250)), "z/local.py", "z/local.yaml"]
    passed_over = dict.fromkeys(names, Reason.IGNORED) | {".env": Reason.CREDENTIALS}

    recorded, more = left_out.recorded(passed_over, tmp_path, "e.py")

    assert (len(recorded), more) == (200, ["*.log"])
    assert recorded[0] == "z/local.py"
    assert {"z/local.yaml", ".env"} < set(recorded)
    assert left_out.announcement(passed_over, "e.py") == (
        "Left out of the code snapshot: .env (credentials); "
        "z/local.py, 0.log, z/local.yaml, 1.log and 248 more (ignored by git)."
    )

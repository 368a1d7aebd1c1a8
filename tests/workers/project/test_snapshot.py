import hashlib
import io
import os
import zipfile
from concurrent.futures import ThreadPoolExecutor

import pytest

from evalfleet_core.base.errors import InputError
from evalfleet_workers.project import snapshot as _snapshot
from evalfleet_workers.project.snapshot import pack, project_root, unpack


def write(root, *names, **contents):
    for name, text in {**dict.fromkeys(names, "x"), **contents}.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)


def packed(eval_file, *files):
    return set(zipfile.ZipFile(io.BytesIO(pack(eval_file, files).archive)).namelist())


def zipped(*names):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name in names:
            archive.writestr(name, "x")
    return buffer.getvalue()


def test_the_project_is_the_nearest_folder_with_a_pyproject(tmp_path):
    write(tmp_path, "a/pyproject.toml", "a/b/pyproject.toml", "a/b/evals/e.py", "loose/e.py")
    assert project_root(tmp_path / "a/b/evals/e.py") == tmp_path / "a/b"
    assert project_root(tmp_path / "loose/e.py") == tmp_path / "loose"


def test_what_is_left_out(tmp_path, monkeypatch):
    monkeypatch.setenv("EVALFLEET_HOME", str(tmp_path / "store"))
    kept = {"pyproject.toml", "evals/e.py", "secrets.py", "credentials/load.py", "sub/keep.log", "local.txt"}
    missed = {".env", "server.pem", "id_rsa", "aws_credentials.json", "a.log", "sub/local.txt", "big.bin"}
    write(
        tmp_path, *kept, *missed, "build/out.py", "env/pyvenv.cfg", "__pycache__/e.pyc", "store/registry.db"
    )
    rules = {".gitignore": "*.log\n!\n[z-a]\n/build/\n", "sub/.gitignore": "!keep.log\nlocal.txt\n"}
    write(tmp_path, **rules, **{"big.bin": "x" * 1_000_001})
    os.mkfifo(tmp_path / "pipe")

    snapshot = pack(tmp_path / "evals/e.py", [])

    assert packed(tmp_path / "evals/e.py") == kept
    assert snapshot.eval_file == "evals/e.py"
    assert set(snapshot.left_out) == {*missed, *rules, "build/"}


def test_the_rules_of_an_enclosing_repository_hold(tmp_path):
    write(tmp_path, ".git/HEAD", "app/pyproject.toml", "app/e.py", "app/a.log", **{".gitignore": "*.log"})
    assert packed(tmp_path / "app/e.py") == {"pyproject.toml", "e.py"}


@pytest.mark.parametrize(
    ("folder", "rule"), [("tmp/try", "tmp/"), ("tmp/try", "tmp/*"), ("tmp/try", "/tmp/**"), (".tmp/try", "")]
)
def test_an_eval_in_a_left_out_folder_keeps_its_siblings(tmp_path, folder, rule):
    kept = {"pyproject.toml", *(f"{folder}/{name}" for name in ("e.py", "agent.py", "prompts/a.txt"))}
    others = [f"{folder}/{name}" for name in (".env", "a.log", "../other.txt")]
    write(tmp_path, *kept, *others, **{".gitignore": f"*.log\n{rule}\n"})
    assert packed(tmp_path / folder / "e.py") == kept


def test_files_names_what_would_be_left_out(tmp_path):
    write(tmp_path, "pyproject.toml", "evals/e.py", "evals/.env", "evals/ca.pem", "evals/a[1].log")
    write(tmp_path, "data/deep/a.csv", "data/b.key", **{".gitignore": "data/\n*.log"})
    eval_file, always = tmp_path / "evals/e.py", {"pyproject.toml", "evals/e.py"}

    assert packed(eval_file, ".env", "*.pem", "a[1].log") - always == {
        *("evals/.env", "evals/ca.pem", "evals/a[1].log")
    }
    for pattern in ("../data", "../data/**", "../data/**/*.csv", str(tmp_path / "data/*")):
        assert packed(eval_file, pattern) - always == {"data/deep/a.csv"}
    assert "evals/.env" not in pack(eval_file, [".env"]).left_out
    with pytest.raises(InputError, match=r"'\*\.typo', which matches nothing"):
        pack(eval_file, ["*.typo"])
    with pytest.raises(InputError, match="outside the project"):
        pack(eval_file, ["../../*"])


def test_links(tmp_path):
    root = tmp_path / "project"
    write(tmp_path, "project/e.py", "project/lib/a.py", "project/.env", "outside/b.py")
    links = {"same": "lib", "lib/loop": "..", "far": "../outside", "broken": "nowhere", "config": ".env"}
    for name, target in links.items():
        (root / name).symlink_to(target)

    assert packed(root / "e.py") == {"e.py", "lib/a.py", "same/a.py"}
    assert "far/" in pack(root / "e.py", []).left_out
    assert "far/b.py" in packed(root / "e.py", "far")


def test_the_digest_follows_content_alone_and_the_executable_bit_survives(tmp_path):
    for copy in ("one", "two"):
        write(tmp_path / copy, "e.py", "bin/tool")
        (tmp_path / copy / "bin/tool").chmod(0o700)
    os.utime(tmp_path / "two/e.py", (0, 0))
    first = pack(tmp_path / "one/e.py", [])
    assert first.digest == pack(tmp_path / "two/e.py", []).digest == hashlib.sha256(first.archive).hexdigest()
    write(tmp_path, **{"two/e.py": "y"})
    assert first.digest != pack(tmp_path / "two/e.py", []).digest

    unpack(first.archive, tmp_path / "out")
    assert os.access(tmp_path / "out/bin/tool", os.X_OK)
    assert not os.access(tmp_path / "out/e.py", os.X_OK)


@pytest.mark.parametrize("limit", ["MAX_FILES", "MAX_BYTES"])
def test_a_large_project_is_refused_with_its_largest_folder(tmp_path, monkeypatch, limit):
    monkeypatch.setattr(_snapshot, limit, 5)
    write(tmp_path, "e.py", *(f"dumps/{number}.txt" for number in range(9)))
    with pytest.raises(InputError, match="largest folders so far: dumps/"):
        pack(tmp_path / "e.py", [])


def test_many_files_of_one_kind_do_not_crowd_out_the_rest(tmp_path):
    logs = [f"{number}.log" for number in range(250)]
    write(tmp_path, "e.py", "z/local.py", "z/local.yaml", *logs, **{".gitignore": "*.log\nlocal.*"})
    left_out = pack(tmp_path / "e.py", []).left_out
    assert len(left_out) == 200
    assert left_out[0] == "z/local.py"
    assert "z/local.yaml" in left_out


def test_racing_unpackers_leave_one_whole_folder(tmp_path):
    archive = zipped(*(f"{number}.py" for number in range(30)))

    def count(_):
        unpack(archive, tmp_path / "code")
        return len(list((tmp_path / "code").iterdir()))

    with ThreadPoolExecutor(6) as pool:
        assert set(pool.map(count, range(6))) == {30}
    assert [path.name for path in tmp_path.iterdir()] == ["code"]


def test_a_bad_archive_is_refused_and_leaves_nothing(tmp_path):
    for archive in (zipped("a.py", "../escaped"), zipped(str(tmp_path / "escaped")), b"not a zip"):
        with pytest.raises(InputError, match="code snapshot"):
            unpack(archive, tmp_path / "code")
        assert not list(tmp_path.iterdir())

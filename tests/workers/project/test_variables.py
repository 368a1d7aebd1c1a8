"""Finding and reading a project's `.env`."""

import os
import re
import subprocess

import pytest
from dotenv import dotenv_values

from evalfleet_core.base.errors import InputError
from evalfleet_workers.project import variables
from tests.support import CHECKOUT

TEXT = (
    "# Shop\nexport URL=http://${HOST}/pay # sandbox\n\nNOTE='two\nlines'\nCITY = \"Zürich\"\nEMPTY=\nBARE\n"
)


@pytest.fixture(autouse=True)
def own_environment(monkeypatch):
    monkeypatch.setattr(os, "environ", {"HOST": "shell"})


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-8", "\r")])
def test_it_is_read_as_load_dotenv_reads_it(tmp_path, encoding, newline):
    file = tmp_path / ".env"
    file.write_text(f"HOST=file\n{TEXT}EVALFLEET_API_KEY=ours\nPYTHONPATH=src", encoding, newline=newline)
    assert variables.read(file) == {
        "HOST": "file",
        "URL": "http://shell/pay",
        "NOTE": "two\nlines",
        "CITY": "Zürich",
        "EMPTY": "",
    }
    assert variables.needed([file], ["NOTE", "E*"]) == ["CITY", "HOST", "URL"]


@pytest.mark.parametrize(
    ("text", "encoding"),
    [(TEXT, "utf-16"), (TEXT, "cp1252"), ("A=b\n", "utf-16-le")],
    ids=["16", "1252", "no mark"],
)
def test_another_encoding_is_refused(tmp_path, text, encoding):
    (tmp_path / ".env").write_text(text, encoding)
    with pytest.raises(InputError, match=r"\.env .*Save it as UTF-8"):
        variables.read(tmp_path / ".env")


def test_the_variables_of_the_fleets_own_compose_file_are_not_the_agents(tmp_path):
    compose = (CHECKOUT / "docker-compose.yml").read_text()
    names = {*re.findall(r"(?<!\$)\$\{(\w+)", compose), "PAYMENTS"}
    (tmp_path / ".env").write_text("".join(f"{name}=1\n" for name in names))
    assert "POSTGRES_PASSWORD" in variables.needed([tmp_path / ".env"], [])
    (tmp_path / "docker-compose.yml").write_text(compose)
    assert variables.needed([tmp_path / ".env"], []) == ["PAYMENTS"]


def test_the_project_has_its_own_files_or_else_its_repositorys(tmp_path):
    root = tmp_path / "repo/svc"
    (root / "evals").mkdir(parents=True)
    found = []
    for name in (".env", "repo/.env", "repo/.git", "repo/svc/.env", "repo/svc/evals/.env"):
        (tmp_path / name).touch()
        found.append([os.path.relpath(file, root) for file in variables.env_files(root / "evals/e.py", root)])
    assert found == [[], [], ["../.env"], [".env"], ["evals/.env", ".env"]]


def test_the_shell_wins_and_the_eval_may_choose_another_file(tmp_path):
    (tmp_path / ".env").write_text("HOST=file\nPAYMENTS=live\nREGION=eu\nLEVEL=1")
    (tmp_path / ".env.test").write_text("PAYMENTS=sandbox\nLEVEL=2")
    (tmp_path / ".env.example").write_text("REGION=")

    del os.environ["PYTEST_CURRENT_TEST"]
    variables.export([tmp_path / ".env"], before_import=True)
    assert os.environ == {"HOST": "shell", "REGION": "eu"}
    os.environ.setdefault("PAYMENTS", "sandbox")
    variables.export([tmp_path / ".env"], before_import=False)
    assert os.environ == {"HOST": "shell", "REGION": "eu", "PAYMENTS": "sandbox", "LEVEL": "1"}


def test_a_project_that_has_moved_is_found_from_the_working_directory(tmp_path, monkeypatch):
    code = {"eval_file": "e.py", "env_files": [".env"], "origin": "/nowhere", "variables": ["A", "B", "HOST"]}
    (tmp_path / "sub").mkdir()
    (tmp_path / ".env").write_text("A=1")
    monkeypatch.chdir(tmp_path / "sub")
    assert variables.on_this_machine(code) == {}
    (tmp_path / "e.py").touch()
    assert variables.on_this_machine(code) == {".env": tmp_path / ".env"}
    assert variables.lacking(code, [tmp_path / ".env"]).startswith("It lacks B, which")


def test_a_workers_values_are_read_back_from_a_file_that_no_other_process_can_read(tmp_path, monkeypatch):
    values = {"PLAIN": "https://a/b?c=d", "EMPTY": "", "ODD": 'a "b" #c \\n\n\'é '}
    for name, value in values.items():
        monkeypatch.setenv(name, value)
    variables.stand_in(tmp_path, {"env_files": [".env"], "variables": [*values, "UNSET"]})
    link = tmp_path / ".env"
    try:
        assert dotenv_values(link) == values
        assert subprocess.run(["cat", link], capture_output=True, check=False).stdout == b""
    finally:
        os.close(int(link.readlink().name))

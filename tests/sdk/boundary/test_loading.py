"""The guard while an eval is imported, and while its cases are read."""

import pytest

from evalfleet_workers.project.declared import Declared

TILL = """
    import probe

    def charge(who):
        probe.log(who, "real")

    class Drawer:
        def open(self):
            probe.log("drawer", "real")

    if __name__ == "__main__":
        charge("in its own script")
    else:
        OWN = [charge("in its own module"), Drawer().open()]
"""
AT_IMPORT = """
    import os, subprocess, sys
    import till
    from evalfleet import Eval
    from shared import MORE

    THREE = 3

    def local():
        till.probe.log("local", "real")

    SEEN = [*till.OWN, till.charge("at import"), local()]

    def agent(_):
        for arguments in (["-I", "-c", "import sys; sys.path.append('.'); import till"], ["till.py"], ["-m", "till"]):
            subprocess.run([sys.executable, *arguments], check=True, cwd=os.path.dirname(__file__))
        return SEEN

    stubs = {f"till.{name}": 1 for name in ["charge"]}
    stubs["local"] = lambda: THREE
    guarded = Eval("guarded", data=[{"input": 1, "expected": [1, 2, 1, 3]}], task=agent, stubs=stubs | MORE)
"""
CONNECTS = """
    import os, socket, urllib.request
    from evalfleet import Eval

    PORT = os.environ["RAW_PORT"]

    def connect():
        socket.create_connection(("127.0.0.1", int(PORT))).recv(1)

    def post():
        urllib.request.urlopen(os.environ["API"] + "/real/write", b"")

    def cases():
        {in_data}
        return [dict(input=1, expected=1)]

    {at_import}
    loads = Eval("loads", data=cases, task=lambda n: n, allow={allow})

    if __name__ == "__main__":
        assert loads.run().passed
"""


def write(project, at_import="pass", in_data="pass", allow="[]"):
    project.write("loads.py", CONNECTS.format(at_import=at_import, in_data=in_data, allow=allow))


def test_a_stub_answers_from_the_moment_that_its_function_is_defined(project):
    project.write("till.py", TILL)
    project.write("shared.py", 'MORE = {"till.Drawer.open": 2}')
    project.write("at_import.py", AT_IMPORT)

    assert project.json("run", "at_import.py")["summary"]["stats"]["exact_match"]["value"] == 1
    assert project.calls("real") == []


def test_a_stub_that_is_not_yet_defined_cannot_answer_at_import_and_says_so(project):
    project.write("till.py", TILL)
    project.write(
        "e.py",
        "import till, evalfleet\ne = evalfleet.Eval('e', data=[], task=str, stubs={'charge': make()})",
    )

    assert "charge was called where its stub cannot answer" in project.run("run", "e.py", code=2).stderr
    assert project.calls("real") == []


def test_a_connection_at_import_is_a_load_error_until_it_is_allowed(project, world):
    write(project, at_import="connect()")
    said = " ".join(project.run("run", "loads.py", code=2).stderr.split())

    assert (
        f'at loads.py:7. Add stubs={{"loads.connect": ...}} or allow=["127.0.0.1:{world.env["RAW_PORT"]}"]'
        in said
    )
    assert world.connections == []

    write(project, at_import="connect()", allow='[f"localhost:{PORT}"]')
    project.run("run", "loads.py")
    assert len(world.connections) == 2  # To read the cases, and to run them


@pytest.mark.parametrize("in_process", [False, True])
def test_a_data_function_may_connect_but_not_post(project, world, in_process):
    write(project, in_data="connect(); post()")
    ended = project.python("loads.py", code=1) if in_process else project.run("run", "loads.py", code=2)

    assert "/real/write was blocked" in ended.stderr
    assert (len(world.connections), world.reached()) == (1, set())


@pytest.mark.parametrize(
    ("text", "allowed"),
    [
        ('Eval("a", allow=["a", *MORE, HOST + ":1", f"{settings.HOST}:2"])', {"a", "b", "db:1", "db:2"}),
        ('allow = ["a"]\nif os.getenv("NOT_SET"):\n  allow += ["*"]\nEval("a", allow=allow)', {"a"}),
        ('allow = []\nif is_live():\n  allow.append("*")\nEval("a", allow=allow)', set()),
        ('Eval("a", allow=["a"])\nEval("b", allow=["*"])', {"a"}),
        ('Eval("a", allow=["https://db" + path(), os.remove(FILE), urlsplit("//c:3").netloc])', {"c:3"}),
        ("from helper import declared", {"h"}),
        ('a = b\nb = a\nEval("a", allow=[a, "https://", 1', set()),
        ('a = [b]\nb = [a]\nEval("a", allow=[*a, "https://", 1])', set()),
    ],
)
def test_what_is_read_of_allow_before_the_import(tmp_path, monkeypatch, text, allowed):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "settings.py").write_text('MORE = ["b"]\nHOST = "db"')
    (tmp_path / "helper.py").write_text('from evalfleet import Eval\ndeclared = Eval("a", allow=["h"])')
    head = "import os, settings\nfrom urllib.parse import urlsplit\nfrom settings import HOST, MORE"
    file = tmp_path / "e.py"
    file.write_text(f"{head}\nFILE = {str(file)!r}\n{text}")

    assert set(Declared(file, "a").policy().allow.entries) == allowed
    assert file.exists()

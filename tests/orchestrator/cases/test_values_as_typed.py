"""Values in a data file reach the agent and the export as they were typed."""

import pytest

EVAL = """
    from evalfleet import Eval

    echo = Eval("echo", data={name!r}, task=lambda value: value, encoding={encoding!r})
"""
BIG = 9007199254740993


@pytest.mark.parametrize(
    ("name", "encoding", "content", "case_id", "value"),
    [
        ("a.json", None, f'[{{"id": {BIG}, "input": {BIG}, "expected": {BIG}}}]'.encode(), str(BIG), BIG),
        ("a.csv", None, b"\xef\xbb\xbfid,input,expected\r\n007,007,007\r\n", "007", "007"),
        ("a.csv", "cp1252", b"Name;Question;Answer\r\nno;caf\xe9;caf\xe9\r\n", "no", "café"),
    ],
    ids=["big-integer", "byte-order-mark", "encoding"],
)
def test_values_survive_import_run_and_export(project, name, encoding, content, case_id, value):
    (project.root / name).write_bytes(content)
    project.write("echo_eval.py", EVAL.format(name=name, encoding=encoding))
    project.run("run", "echo_eval.py")
    [row] = project.export()
    assert [row[key] for key in ("case_id", "input", "expected", "output")] == [case_id, value, value, value]


def test_ids_that_differ_only_in_type_are_refused_and_nothing_is_stored(project):
    project.write_jsonl("a.jsonl", [{"id": 1, "input": "a"}, {"id": "1", "input": "b"}])
    project.write("echo_eval.py", EVAL.format(name="a.jsonl", encoding=None))
    message = " ".join(project.run("run", "echo_eval.py", code=2).stderr.split())
    assert "a.jsonl, line 2: the id '1' repeats that of line 1" in message
    assert project.read_json("list") == []

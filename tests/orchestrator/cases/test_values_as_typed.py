"""Values in a data file reach the agent and the export as they were typed."""

EVAL = """
    from evalfleet import Eval

    echo = Eval("echo", data={name!r}, task=lambda value: value)
"""
BIG = 9007199254740993


def typed(project, experiment="latest"):
    [row] = project.export(experiment)
    return [row[key] for key in ("case_id", "input", "expected", "output")]


def test_a_big_integer_survives_import_run_and_export(project):
    project.write("a.json", f'[{{"id": {BIG}, "input": {BIG}, "expected": {BIG}}}]')
    project.write("echo_eval.py", EVAL.format(name="a.json"))
    project.run("run", "echo_eval.py")
    assert typed(project) == [str(BIG), BIG, BIG, BIG]


def test_cells_survive_a_byte_order_mark_and_another_encoding(project):
    (project.root / "a.csv").write_bytes(b"\xef\xbb\xbfid,input,expected\r\n007,007,007\r\n")
    (project.root / "b.csv").write_bytes(b"Name;Question;Answer\r\nno;caf\xe9;caf\xe9\r\n")
    program = """
        from evalfleet import Eval

        for name, encoding in [("a.csv", None), ("b.csv", "cp1252")]:
            print(Eval("echo", data=name, task=lambda value: value, encoding=encoding).run().experiment_id)
    """
    marked, encoded = project.python(project.write("echo.py", program)).stdout.split()
    assert typed(project, marked) == ["007", "007", "007", "007"]
    assert typed(project, encoded) == ["no", "café", "café", "café"]


def test_ids_that_differ_only_in_type_are_refused_and_nothing_is_stored(project):
    project.write_jsonl("a.jsonl", [{"id": 1, "input": "a"}, {"id": "1", "input": "b"}])
    project.write("echo_eval.py", EVAL.format(name="a.jsonl"))
    message = " ".join(project.run("run", "echo_eval.py", code=2).stderr.split())
    assert "a.jsonl, line 2: the id '1' repeats that of line 1" in message
    assert project.read_json("list") == []

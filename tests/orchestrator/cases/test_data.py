import json
import re
import tracemalloc

import pytest

from evalfleet import Case, Eval, InputError
from evalfleet_orchestrator.cases import json_files, read_cases

ROWS = [{"id": 1, "input": 'é "q"\u2028', "expected": 9007199254740993, "level": 2.5e-3}, {"input": [True]}]


def read(data, **options):
    return [(id_, json.loads(body)) for id_, body in read_cases(Eval("e", data=data, task=str, **options))]


def test_every_way_to_give_the_cases_reads_the_same(tmp_path, monkeypatch):
    cases = read(ROWS)
    body = {
        "input": ROWS[0]["input"],
        "expected": 9007199254740993,
        "metadata": {"level": 0.0025},
        "tags": [],
    }
    assert cases[0] == ("1", body)
    assert read(lambda: iter(ROWS)) == cases
    assert read([Case(id=1, **body), Case((True,))]) == cases
    lines = [json.dumps(row, ensure_ascii=False) for row in ROWS]
    saved = "\ufeff\r\n" + "\r\n \r\n".join(lines)
    for name, text in [
        ("a.jsonl", "\n".join(lines) + "\n"),
        ("b.JSONL", saved),
        ("c.json", saved),
        ("d.json", json.dumps(ROWS)),
        ("e.json", "\ufeff" + json.dumps(ROWS, indent=2)),
    ]:
        (tmp_path / name).write_bytes(text.encode())
        for chunk in range(1, 40):
            monkeypatch.setattr(json_files, "_CHUNK_CHARS", chunk)
            assert read(tmp_path / name) == cases


def test_a_long_text_may_be_cut_at_any_of_its_escapes(tmp_path, monkeypatch):
    text = 'a "quoted" \\ é\n' * 20
    (tmp_path / "a.json").write_text(json.dumps([{"id": "a", "input": text}]))
    for chunk in range(20, 60):
        monkeypatch.setattr(json_files, "_CHUNK_CHARS", chunk)
        assert read(tmp_path / "a.json")[0][1]["input"] == text


def test_fields_rename_columns_and_the_rest_become_metadata():
    row = {"q": 1, "a": 2, "input": 3, "metadata": {"m": 4}, "tags": "easy"}
    [(_, body)] = read([row], fields={"input": "q", "expected": "a"})
    assert body == {"input": 1, "expected": 2, "metadata": {"m": 4, "input": 3}, "tags": ["easy"]}
    with pytest.raises(InputError, match="'anser', which no case"):
        read([row], fields={"expected": "anser"})


def test_derived_ids_survive_reordering_and_never_change():
    first = read([{"input": {"a": 1, "b": 2}}, {"input": "x"}, {"input": "x"}, {"input": "x"}])
    second = read([{"input": "x"}, {"input": "x"}, {"input": {"b": 2, "a": 1}}, {"input": "x"}])
    assert dict(first) == dict(second)
    assert [id_ for id_, _ in first[1:]] == ["ba2df4903a2c14e8", "ba2df4903a2c14e8-2", "ba2df4903a2c14e8-3"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", None, "does not exist"),
        ("a.txt", b"", "ends in one of"),
        ("a.jsonl", b"\n", "no cases"),
        ("a.json", b"[]", "no cases"),
        ("a.jsonl", b'{"input":1}\n\n{"input":', "line 3: not valid JSON"),
        ("a.json", b'{"input":1}\n{"input":2\n{"input":3}', "line 2: not valid JSON"),
        ("a.json", b'[\n{"input":1},\n{"input":\n\noops}]', "line 3: not valid JSON .*on line 5"),
        ("a.json", b'[{"input":1}\n', "line 2: not valid JSON"),
        ("a.json", b'[{"input":1}]\n[]', "line 2: .*after the end"),
        ("a.jsonl", b'{"input":1}\n{"input":"\xe9"}', "line 2: the text is not UTF-8"),
        ("a.json", b'[{"input":1},\n{"input":"\xe9"}]', "line 2: the text is not UTF-8"),
        ("a.jsonl", b'{"id":1,"input":1}\n\n{"id":"1","input":2}', "line 3: the id '1' repeats .* line 1"),
        ("a.jsonl", b'{"input":[NaN]}', r"line 1: input\[0\] is NaN"),
        ("a.jsonl", b'{"input":1e999}', "line 1: input is NaN or infinite"),
        ("a.jsonl", b'{"text":1}', "line 1: .*'text'.*fields="),
        ("a.jsonl", b'"text"', "line 1: a case is an object"),
        pytest.param("a.jsonl", b"[" * 100_000, "line 1: .*nested too deeply", id="deep"),
        pytest.param(
            "a.json", b'{"input":' + b"9" * 5000 + b"}", "line 1: an integer is too long", id="long"
        ),
    ],
)
def test_a_bad_file_is_refused_with_its_name_line_and_cause(tmp_path, name, content, message):
    if content is not None:
        (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=message) as caught:
        read(str(tmp_path / name))
    assert name in str(caught.value)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"id": ""}, "is empty"),
        ({"id": "x" * 201}, "longer than 200"),
        ({"id": "a\x1b[2J"}, "control character"),
        ({"id": "a\ud835"}, "lone surrogate"),
        ({"id": True}, "neither text nor"),
        ({"id": "c", "input": {"k": {1}}}, "in case 'c', input['k'] is of type set"),
        ({"input": {1: 2}}, "has the key 1"),
        ({"expected": [(1, 2)]}, "expected[0] is a tuple"),
        ({"client": object()}, "metadata['client'] is of type object"),
        ({"metadata": "x"}, "metadata must be"),
        ({"metadata": {"a": 1}, "a": 2}, "both a column and a key"),
        ({"tags": [1]}, "tags must be"),
    ],
)
def test_a_case_that_would_not_arrive_as_given_is_refused(row, message):
    with pytest.raises(InputError, match=f"item 2: .*{re.escape(message)}"):
        read([{"input": 0}, {"input": 1, **row}])


def test_faults_of_a_data_function_are_explained():
    def load():
        yield {"input": 1}
        yield {}["missing"]

    with pytest.raises(InputError, match=r'yield \{\}\["missing"\]') as caught:
        read(load)
    assert "evalfleet_orchestrator" not in str(caught.value)
    with pytest.raises(InputError, match="returned None"):
        read(lambda: None)
    with pytest.raises(InputError, match="only once"):
        read(iter([]))


def test_a_large_array_is_not_held_in_memory(tmp_path):
    path = tmp_path / "large.json"
    path.write_text(json.dumps([{"input": "x" * 10_000}] * 1000))
    tracemalloc.start()
    try:
        assert sum(1 for _ in read_cases(Eval("e", data=path, task=str))) == 1000
        assert tracemalloc.get_traced_memory()[1] < 1_000_000
    finally:
        tracemalloc.stop()

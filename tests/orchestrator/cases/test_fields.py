"""Which column fills which part of a case, which row is the header, and what a refusal advises."""

import ast
import gzip
import json
import random
import re

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from evalfleet import Eval, InputError
from evalfleet_core.model.cases import case_body
from evalfleet_orchestrator.cases import read_cases, read_file


def packed(content):
    return gzip.compress(content, mtime=0)  # The bytes are in a test's id, which must not depend on the time.


INTENTS = "text,intent,slot\nThanks,praise,none\nWho are you?,question,name\nBye,farewell,none\n"
NESTED = '{"vars": {"q": "a", "doc": "c", "lang": "fr"}, "gold": {"answers": [{"text": "x"}]}}'
PNG = b"\x89PNG"


@pytest.fixture
def read(tmp_path):
    def read(name, content, fields=None):
        path = tmp_path / name
        if isinstance(content, list):
            pq.write_table(pa.Table.from_pylist(content), path)
        else:
            path.write_bytes(content.encode() if isinstance(content, str) else content)
        return [case_body(body) for _, body in read_file(path, fields)]

    return read


def pairs(cases):
    return [(case["input"], case["expected"]) for case in cases]


@pytest.mark.parametrize(
    ("name", "content", "fields", "expected"),
    [
        ("a.csv", "question,ground_truth\nChile,Santiago", None, [("Chile", "Santiago")]),
        ("a.jsonl", '{"problem": "1+1", "Reference": 2}', None, [("1+1", 2)]),
        ("a.csv", "question,problem,reference,answer\nq,p,r,a", None, [("q", "a")]),
        ("a.csv", "prompt,reference,ground truth\nq,r,g", None, [("q", "g")]),
        ("a.jsonl", '{"input": 1, "reference": 2}\n{"input": 3, "answer": 4}', None, [(1, None), (3, 4)]),
        ("a.csv", "q,doc,answer\na,,x", {"input": ["q", "doc"]}, [({"q": "a", "doc": None}, "x")]),
        ("a.csv", "a.b,c\n1,2", {"input": "a.b"}, [("1", None)]),
        ("a.jsonl", NESTED, {"input": "vars.q", "expected": "gold.answers.0.text"}, [("a", "x")]),
        ("a.jsonl", NESTED, {"input": {"q": "vars.q", "d": "vars.doc"}}, [({"q": "a", "d": "c"}, None)]),
        ("a.csv", "metadata,n\n\"{'topic': 'space'}\",1", {"input": "metadata.topic"}, [("space", None)]),
        ("a.csv", "Largest planet?,Mars,Jupiter,B", {"input": 0, "expected": 3}, [("Largest planet?", "B")]),
        ("a.tsv", "Who is it\tquestion\nBye\tso long", {"input": 0}, [("Who is it", None), ("Bye", None)]),
        ("a.jsonl", '["q", "a"]\n["r", "b"]', {"input": 0, "expected": 1}, [("q", "a"), ("r", "b")]),
        ("a.csv.gz", packed(b"input,expected\nq,a"), None, [("q", "a")]),
        ("a.json.gz", packed(b'{"rows": [{"input": 0}]}'), None, [(0, None)]),
        (
            "a.json",
            '{"name": "set", "by": [{"name": "Al"}], "set": {"all": [{"input": 1}]}}',
            None,
            [(1, None)],
        ),
        ("a.yaml", "prompt: Be brief\ntests:\n- input: hi\n  ideal: ho", None, [("hi", "ho")]),
        (
            "a.yaml",
            "- input: C# or F#  # a note\n  expected: '#1' #note\n  #2 next",
            None,
            [("C# or F#", "#1")],
        ),
        ("a.csv", "# exported, v2\nquestion,answer\nq,a", None, [("q", "a")]),
        ("a.csv", "Support cases\nprompt\nq", None, [("q", None)]),
        ("a.csv", "Inputs,,Outputs,\nquestion,context,answer,notes\nq,c,a,n", None, [("q", "a")]),
        ("a.csv", "Correct?,question,answer\nyes,France,Paris", None, [("France", "Paris")]),
        (
            "a.parquet",
            [{"question": "Colour?", "image": b"abc", "answer": "red"}],
            None,
            [("Colour?", "red")],
        ),
        (
            "a.parquet",
            [{"question": "Colour?", "image": {"bytes": PNG, "path": "a.png"}}],
            {"input": ["question", "image"]},
            [({"question": "Colour?", "image": "data:image/png;base64,iVBORw=="}, None)],
        ),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_a_file_gives_its_inputs_and_expected_values(read, name, content, fields, expected):
    assert pairs(read(name, content, fields)) == expected


def test_what_fills_nothing_stays_metadata_and_so_does_a_ground_truth(read):
    assert read("a.jsonl", NESTED, {"input": "vars.q", "expected": "gold"})[0]["metadata"] == {
        "vars": {"doc": "c", "lang": "fr"}
    }
    assert read("a.csv", "input,ground_truth\nq,a")[0]["metadata"] == {"ground_truth": "a"}


@pytest.mark.parametrize(
    ("name", "content", "inputs"),
    [
        ("a.csv", INTENTS, ["Thanks", "Who are you?", "Bye"]),
        ("a.csv", "word,opposite\nquestion,answer\nup,down", ["question", "up"]),
        ("a.csv", "text,kind,state\nWho?,question,expected\nBye,x,y", ["Who?", "Bye"]),
        ("a.csv", "sentence\nhello there\nquestion\nbye", ["hello there", "question", "bye"]),
        ("a.csv", "Largest planet?,Mars,Jupiter,B", ["Largest planet?"]),
        ("a.csv", "how are you,question\nbye,farewell", ["how are you", "bye"]),
        ("a.tsv", "1\tWho are you?\tquestion\n2\tBye\tfarewell", ["Who are you?", "Bye"]),
        ("a.csv", "question,prompt\nq,p", ["q"]),
        ("a.csv", "name,question\nAl,q\nAl,r", ["q", "r"]),
        ("a.csv", "metadata,question\nspace,q", ["q"]),
        ("a.jsonl", '{"input": "q", "tags": [1]}', ["q"]),
        ("a.jsonl", '["q", "a"]', ["q"]),
        ("a.json", '{"name": "set", "rows": [{"gold": "the answer", "query": "q"}]}', ["q"]),
        ("a.yaml", "tests:\n- vars: {input: hi}\n  note: a long remark", ["hi"]),
        ("a.parquet", [{"text": "q", "image": PNG}], ["q"]),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_the_first_fields_that_a_refusal_advises_read_the_file(read, name, content, inputs):
    with pytest.raises(InputError) as refusal:
        read(name, content)
    fields = ast.literal_eval(re.search(r"fields=(\{.*?\})", str(refusal.value))[1])
    assert [case["input"] for case in read(name, content, fields)] == inputs


@pytest.mark.parametrize(
    ("name", "content", "fields", "message"),
    [
        ("a.jsonl", '{"input": 0}\n{"input": null}', None, "line 2: .* is empty"),
        ("a.json", '[{"question": " "}]', None, "is empty"),
        ("a.yaml", "- input:\n  expected: a", None, "is empty"),
        ("a.yaml", "- input: []", None, "is empty"),
        ("a.csv", "input,expected\n ,a", None, "is empty"),
        ("a.csv", "q,doc,n\n,,1", {"input": ["q", "doc"]}, "under 'q' and 'doc' is empty"),
        ("a.parquet", [{"input": "q"}, {"input": None}], None, "row 2: .* is empty"),
        ("a.yaml", "- input: Where is order #4471 now?", None, "line 1: .*'#4471 now.'.* in quotes"),
        ("a.yaml", "- input: late\n  expected: #4471 is", None, "line 2: .*cuts the value short"),
        ("a.yaml", "- input:\n  - Order # 4471", None, "cuts the value short"),
        ("a.yaml", "- input: Where is\n    #4471 now", None, "cuts the value short"),
        ("a.json", '{"train": [{"input": 1}], "test": [{"input": 2}]}', None, "'train' and 'test' both"),
        ("a.json", '{"input": {"0": "a", "1": "b"}, "ideal": {"0": 1, "1": 2}}', None, "orient=.records"),
        ("a.csv", "question,answer\nq,a", {"input": 0}, "could be a header"),
        ("a.csv", "q,a", {"input": 0, "expected": 2}, "position 2.* Positions start at 0"),
        ("a.jsonl", NESTED, {"input": "vars", "expected": "gold.answers[0]"}, "Name 'gold.answers.0'"),
        ("a.jsonl", packed(b"{}"), None, "Add .gz to its name"),
        ("a.jsonl.gz", packed(b'{"input": 1}\n')[:-9], None, "as gzip: .*download it again"),
        ("a.parquet", [{"input": b"abc"}], None, "no PNG, JPEG, GIF or WebP"),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_what_would_be_misread_is_refused(read, name, content, fields, message):
    with pytest.raises(InputError, match=message):
        read(name, content, fields)


def ids_of(rows, selection=None):
    cases = read_cases(Eval("ids", data=rows, task=str), selection)
    return {case_id: json.loads(body) for case_id, body in cases}


def test_cases_that_share_an_input_keep_their_ids_in_any_order():
    rows = [{"input": "Hello", "language": language, "expected": "x"} for language in ("fr", "de", "fr")]
    rows += [{"input": "Bye", "expected": word} for word in ("Salut", "Ciao")] + [{"input": "hi"}]
    first, shuffler = ids_of(rows), random.Random(1)
    assert len(first) == len(rows)
    assert first["b49177e05868b7af"]["input"] == "hi"  # As the first release made it.
    for _ in range(20):
        shuffler.shuffle(rows)
        assert ids_of(rows) == first
        assert ids_of(rows, {"limit": 2}).items() <= first.items()


def test_a_corrected_label_keeps_an_id_that_metadata_tells_apart():
    def rows(label):
        return [{"input": "Hello", "language": language, "expected": label} for language in ("fr", "de")]

    assert ids_of(rows("Slaut")).keys() == ids_of(rows("Salut")).keys()

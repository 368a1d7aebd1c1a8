"""Each export, read back with a real parser."""

import csv
import io
import os
import re
import tracemalloc
from xml.etree import ElementTree

import pytest

from evalfleet_core.base.errors import InputError, RegistryUnavailable
from evalfleet_core.base.figures import UNSAFE
from evalfleet_core.exports import FORMATS, choose, junit_text
from evalfleet_core.exports.files import write_whole
from evalfleet_core.model.experiments import PublicExperiment
from evalfleet_core.traces.model_calls import no_usage
from tests.support.processes import strict_json

ODD = "a\x00\x1b[2J\x7f\x9b\ud835\uffff\r]]><&\"',\n\té\u202e"


def experiment(**changes):
    return {
        **dict.fromkeys(PublicExperiment.__annotations__),
        "experiment_id": "experiment_1",
        "name": ODD,
        "status": "completed",
        "started_at": 0,
        "progress": {"done": 1, "total": 9},
        "plan": {"trials": 1},
        "tally": {"scores": {"right": 1}},
        **changes,
    }


def result(**changes):
    return {
        "case_id": "eta",
        "trial": 0,
        "outcome": "ok",
        "input": "?",
        "expected": "!",
        "output": "!",
        "scores": {"right": 1.0},
        "scorer_errors": {},
        "tool_calls": [],
        "error": None,
        "attempts": 1,
        "trace_id": "t",
        "duration_s": 0.5,
        "usage": no_usage(),
        **changes,
    }


def exported(name, results, **changes):
    text = "".join(FORMATS[name].write(experiment(**changes), iter(results)))
    assert set(UNSAFE.findall(text.replace("\r\n", ""))) <= {"\n", "\t"}
    return text.encode()


def rows(results, **changes):
    content = exported("csv", results, **changes)
    assert content.startswith(b"\xef\xbb\xbf")
    return list(csv.DictReader(io.StringIO(content.decode("utf-8-sig"), newline=""), strict=True))


def suite(results, **changes):
    return ElementTree.fromstring(exported("junit", results, **changes)).find("testsuite")


@pytest.mark.parametrize("count", [0, 1, 3])
def test_json_keeps_every_value(count):
    results = [result(case_id=ODD, output=[ODD, 9007199254740993, "007"])] * count
    whole = strict_json(exported("json", results).decode())
    assert (whole["name"], whole["results"]) == (ODD, results)
    assert [strict_json(line) for line in exported("jsonl", results).decode().splitlines()] == results


@pytest.mark.parametrize("text", ["=1+1", "+A1", "-2+3", "@SUM(A1)", "\t=A1", " \n=A1", "\uff1dA1", "-5\n"])
def test_csv_has_no_live_formula(text):
    odd = result(case_id=text, output=text, error=text, scores={text: 0.5})
    [row] = rows([odd], tally={"scores": {text: 0.5}})
    assert row["case_id"] == row["output"] == row["error"] == f"'{text}"
    assert row[f"score:{text}"] == "0.5"


def test_csv_keeps_numbers_and_shows_odd_text():
    outputs = [
        -5,
        -1e-30,
        9007199254740993,
        "-5",
        "007",
        None,
        True,
        {"a": [1]},
        'a,"b"\r\nc',
        "\x00\r\ud835",
    ]
    assert [row["output"] for row in rows([result(output=output) for output in outputs])] == [
        *("-5", "-1e-30", "9007199254740993", "-5", "007", "", "true", '{"a": [1]}', 'a,"b"\nc'),
        r"\x00\r\ud835",
    ]


def test_a_csv_cell_fits_excel():
    [row] = rows([result(input="x" * 32_000, output="x" + "😀" * 20_000)])
    assert row["input"] == "x" * 32_000
    assert len(row["output"].encode("utf-16-le")) // 2 < 32_767
    assert "4,001 more characters" in row["output"]


def test_csv_keeps_a_score_that_appears_during_the_export():
    [row] = rows([result(scores={"right": 1.0, "late": 0.5})], status="running")
    assert (row["score:right"], row["other_scores"]) == ("1.0", '{"late": 0.5}')


def test_junit_tells_failures_errors_and_skips_apart():
    changes = [
        {},
        {"scores": {"right": 1.0, "other": None}},
        {"scores": {ODD: 0.5}, "output": ODD, "score_details": {ODD: {"comment": "rude"}}},
        {"outcome": "timeout", "scores": {}, "error": ODD, "traceback": ODD * 1000 + "the cause"},
        {"outcome": "lost", "scores": {}},
        {"scorer_errors": {"judge": ODD}},
        {"scores": {"right": None}},
    ]
    found = suite([result(case_id=ODD, trial=n, **of) for n, of in enumerate(changes)], plan={"trials": 7})
    cases = found.findall("testcase")
    assert [[(child.tag, child.get("type")) for child in case] for case in cases] == [
        *([], [], [("failure", "score")], [("error", "timeout")], [("error", "lost")]),
        *([("error", "scorer_error")], [("skipped", None)]),
    ]
    totals = [found.get(key) for key in ("tests", "failures", "errors", "skipped", "time")]
    assert totals == ["7", "1", "3", "1", "3.500"]
    assert len({case.get("name") for case in cases}) == 7
    assert "rude" in cases[2][0].text
    assert cases[3][0].text.endswith("the cause")


@pytest.mark.parametrize(
    ("results", "changes", "kind"),
    [
        ([result()], {"status": "running"}, "unfinished"),
        ([result()], {"status": "failed", "failure": {"reason": ODD}}, "failed"),
        ([], {}, "empty"),
    ],
)
def test_junit_without_a_verdict_is_no_pass(results, changes, kind):
    found = suite(results, **changes)
    assert (found.get("errors"), found.find("testcase/error").get("type")) == ("1", kind)


@pytest.mark.parametrize("name", FORMATS)
def test_memory_is_flat(name):
    results = (result(output=f"{n:3000}", scores={"right": 0.0}) for n in range(2000))
    tracemalloc.start()
    try:
        size = sum(map(len, FORMATS[name].write(experiment(), results)))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < size / 2


def test_a_file_is_replaced_whole_or_not_at_all(tmp_path):
    def interrupted():
        yield "half"
        raise RegistryUnavailable("gone")

    path, link = tmp_path / "out.csv", tmp_path / "link.csv"
    path.write_text("earlier")
    path.chmod(0o600)
    link.symlink_to(path)
    with pytest.raises(RegistryUnavailable):
        write_whole(link, interrupted())
    assert (path.read_text(), set(tmp_path.iterdir())) == ("earlier", {path, link})
    write_whole(link, ["new\r\n"])
    assert (path.read_bytes(), path.stat().st_mode & 0o777) == (b"new\r\n", 0o600)
    with pytest.raises(InputError, match="Not a directory"):
        write_whole(path / "below.csv", [])


def test_a_pipe_is_written_and_not_replaced(tmp_path):
    pipe = tmp_path / "pipe"
    os.mkfifo(pipe)
    with os.fdopen(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)) as reader:
        write_whole(pipe, ["through"])
        assert reader.read() == "through"


def test_a_named_format_outranks_the_suffix(tmp_path):
    assert choose(None, tmp_path / "OUT.XML") is FORMATS["junit"]
    assert choose("csv", tmp_path / "out.json") is FORMATS["csv"]
    with pytest.raises(InputError, match="junit"):
        choose("xml", None)


@pytest.mark.parametrize(
    ("passing", "failing", "left_out"),
    [
        (100, 100, []),
        (2000, 100, ["passed"]),
        (100, 2000, ["failure", "passed"]),
    ],
)
def test_a_junit_file_keeps_to_its_size_and_failures_come_first(monkeypatch, passing, failing, left_out):
    monkeypatch.setattr(junit_text, "MAX_BYTES", 100_000)
    wrong = {"scores": {"right": 0.0}, "output": "é" * 3000}
    results = [result(case_id=f"c{n}", **(wrong if n >= passing else {})) for n in range(passing + failing)]

    text = exported("junit", results)

    assert len(text) < 102_000
    suite = ElementTree.fromstring(text).find("testsuite")
    cases = suite.findall("testcase")
    trials = [case for case in cases if case.get("name").startswith("c")]
    failures = [failure.text for case in trials for failure in case]
    rest = {
        kind: int(number.replace(",", ""))
        for number, kind in re.findall(r"\[([\d,]+) more: (\w+)", text.decode())
    }
    assert sorted(rest) == left_out
    assert len(trials) - len(failures) + rest.get("passed", 0) == passing
    assert len(failures) + rest.get("failure", 0) == failing
    assert "é" in failures[0] and failures[-1] == "right = 0.0"
    assert (int(suite.get("tests")), int(suite.get("failures"))) == (
        len(cases),
        len(suite.findall("*/failure")),
    )

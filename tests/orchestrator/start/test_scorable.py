"""An eval whose scorers would have nothing to check is refused before any trial."""

import functools
import json

import pytest

from evalfleet import Eval, InputError, scorers, tool
from evalfleet._declare.scorer import Scorer
from evalfleet_orchestrator.start.submission import prepare

FORGETFUL = """
    import probe
    from evalfleet import Eval, scorers

    def agent(country):
        probe.log(country)

    def same(output, expected):
        return output == expected

    capitals = Eval("capitals", data="cases.csv", task=agent)
    mapped = Eval("mapped", data="cases.csv", fields={"expected": "capital"}, task=agent)
    pushed = Eval("pushed", dataset="capitals", task=agent)
    mixed = Eval(
        "mixed",
        data=[{"id": "known", "input": "Peru", "expected": "Lima"}, {"id": "open", "input": "Mu"}],
        task=agent,
        scores=[scorers.exact_match, scorers.answer_contains, same],
    )
    misspelt = Eval(
        "misspelt",
        data=[
            {"input": "a", "expected": {"answer_contains": "a"}},
            {"id": "b", "input": "b", "expected": {"answer_contain": "z"}},
        ],
        task=agent,
        scores=[scorers.answer_contains],
    )
"""


def test_an_agent_that_returns_nothing_passes_no_gate(project):
    project.write("evals.py", FORGETFUL)
    project.write("cases.csv", "question,capital\nPeru,Lima\nFiji,Suva\n")
    project.read("dataset", "push", project.root / "cases.csv", "--name", "capitals")
    gate = ("--min-score", "exact_match=0.9")

    refusal = project.run("run", "evals.py:capitals", *gate, code=2).stderr
    assert "columns are 'question', 'capital'" in refusal and 'fields={"expected": "capital"}' in refusal
    assert "--field expected=capital" in project.run("run", "evals.py:pushed", *gate, code=2).stderr
    refusal = project.run("run", "evals.py:misspelt", code=2).stderr
    assert (
        "case 'b', expected has the key 'answer_contain', and the scorer reads 'answer_contains'" in refusal
    )
    assert (project.calls(), project.read_json("list")) == ([], [])

    assert (
        project.json("run", "evals.py:mapped", *gate, code=1)["summary"]["stats"]["exact_match"]["value"] == 0
    )
    project.run("run", "evals.py:mixed", *gate, code=1)
    results = project.results()
    assert [set(results[case]["scores"].values()) for case in ("known", "open")] == [{0}, {None}]
    assert project.run("run", "evals.py:mixed", "--case", "open", *gate, code=None).code != 0


def test_bare_inputs_run_under_the_default_scorer_and_pass_nothing(project):
    project.write("evals.py", FORGETFUL)
    path = project.write("cases.csv", "question\nPeru\n")
    project.read("dataset", "push", path, "--name", "capitals")

    for name in ("capitals", "pushed"):
        report = project.json("run", f"evals.py:{name}", "--min-score", "exact_match=0", code=1)
        assert report["verdict"]["result"] != "pass"
        assert [result["scores"] for result in project.export()] == [{"exact_match": None}]
    assert project.calls() == ["Peru", "Peru"]


def check(folder, expected, *scores, **options):
    cases = [{"input": n, "expected": each} for n, each in enumerate(expected)]
    return prepare(Eval("e", data=cases, task=str, scores=scores, **options), folder, {})


@pytest.mark.parametrize(
    ("expected", "scorer", "message"),
    [
        ([None], scorers.exact_match, "nothing for exact_match to check"),
        ([None], scorers.numeric(), "nothing for numeric to check"),
        ([None], lambda output, expected: output == expected, "nothing for lambda to check"),
        (["", " ", []], scorers.answer_contains, "nothing for answer_contains to check"),
        (["Lima"], scorers.tool_recall, r'has expected\["tools"\]'),
        ([{"city": "Lima"}], scorers.choice(), r'has expected\["answer"\]'),
        ([{"tools": []}, {"tool": []}], scorers.trajectory(), "has the key 'tool'"),
        ([{"facts": ["a"]}, {"Facts": ["a"]}], scorers.required_facts(), "has the key 'Facts'"),
    ],
)
def test_nothing_to_check_is_refused(tmp_path, expected, scorer, message):
    with pytest.raises(InputError, match=message):
        check(tmp_path, expected, scorer)


@pytest.mark.parametrize(
    ("expected", "scores"),
    [
        ([None], []),
        ([None], [scorers.required_facts("a"), scorers.matches("a"), lambda output: True]),
        ([None, 0], [scorers.exact_match]),
        ([False], [scorers.answer_contains]),
        ([{"tools": []}], [scorers.tool_choice, scorers.answer_contains]),
        ([{"facts": ["a"]}, {"fact": "for another scorer", "facts": None}], [scorers.required_facts()]),
    ],
)
def test_one_case_to_check_is_enough(tmp_path, expected, scores):
    assert check(tmp_path, expected, *scores).case_count == len(expected)


def test_a_scorer_of_ones_own_needs_expected_only_if_it_relies_on_it():
    def cased(output, expected, case=str):
        return case(output) == case(expected)

    relying = [
        cased,
        functools.partial(cased, case=str.lower),
        lambda output, expected: expected["a"] in output,
    ]
    coping = [
        lambda output, expected=None: output == expected,
        lambda output, expected: expected is None or output == expected,
        lambda output, expected: output == expected if expected else None,
        lambda output, expected: output in (expected or [output]),
        lambda output, expected: bool(output),
        lambda **trial: True,
    ]
    assert [Scorer(fn).needs_expected for fn in relying + coping] == [True] * 3 + [False] * 6


def test_a_misspelt_expected_is_refused_beside_a_right_one(tmp_path):
    cases = [{"input": 1, "expected": "1"}, {"input": 2, "expceted": "2"}]
    with pytest.raises(InputError, match="expceted"):
        prepare(Eval("e", data=cases, task=str), tmp_path, {})


def test_a_forbidden_name_that_nearly_matches_a_marked_tool_is_refused(tmp_path):
    @tool
    def purge_archive():
        pass

    with pytest.raises(InputError, match="Did you mean 'purge_archive'"):
        check(tmp_path, [None], scorers.forbidden_tools("purge_archve"))
    assert check(tmp_path, [None], scorers.forbidden_tools("purge_archive", "never_defined")).case_count == 1


@pytest.mark.parametrize(
    ("row", "column"),
    [
        ({"capital": "Lima", "metadata": {"topic": "x"}}, "capital"),
        ({"metadata": {"gold": "Lima"}}, "metadata.gold"),
    ],
)
def test_the_refusals_remedy_works_on_that_file(tmp_path, row, column):
    (path := tmp_path / "cases.jsonl").write_text(json.dumps({"question": "Peru", **row}))
    with pytest.raises(InputError, match=f'fields={{"expected": "{column}"}}'):
        prepare(Eval("e", data=path, task=str), tmp_path, {})
    assert prepare(Eval("e", data=path, fields={"expected": column}, task=str), tmp_path, {}).case_count == 1


def test_the_remedy_for_a_file_with_no_header_gives_a_position(tmp_path):
    (path := tmp_path / "cases.csv").write_text("Capital of Peru?,Lima\n")
    with pytest.raises(InputError, match=r'fields=\{"input": 0, "expected": 1}'):
        prepare(Eval("e", data=path, fields={"input": 0}, task=str), tmp_path, {})
    assert (
        prepare(Eval("e", data=path, fields={"input": 0, "expected": 1}, task=str), tmp_path, {}).case_count
        == 1
    )

import dataclasses
import datetime
import hashlib
import itertools
import json
import random
import re
import shutil
import subprocess
import sys

import pytest

import evalfleet
import evalfleet_core
from evalfleet import InputError, scorers
from evalfleet._declare.scorer import Scorer
from evalfleet.testing import ScriptedServer

MODES = ("exact", "in_order", "any_order", "subset")


def call(name, **args):
    return {"name": name, "args": args}


def on_calls(scorer, expected, made):
    recorded, claimed = (
        scorer("", {"tools": expected}, made),
        scorer({"tool_calls": made}, {"tools": expected}),
    )
    assert recorded == claimed
    return recorded and recorded.value


@pytest.mark.parametrize(
    ("expected", "made", "values"),
    [
        ("fg", "fg", [1, 1, 1, 1]),
        ("fg", "gf", [0, 0, 1, 1]),
        ("fg", "fhg", [0, 1, 0, 1]),
        ("fg", "ghf", [0, 0, 0, 1]),
        ("fg", "gfg", [0, 1, 0, 1]),
        ("ss", "s", [0, 0, 0, 0]),
        ("f", "", [0, 0, 0, 0]),
        ("", "", [1, 1, 1, 1]),
        ("", "f", [0, 1, 0, 1]),
    ],
)
def test_trajectory_modes(expected, made, values):
    for args in (True, False):
        found = [
            on_calls(scorers.trajectory(m, args=args), [*map(call, expected)], [*map(call, made)])
            for m in MODES
        ]
        assert found == values


def test_trajectory_explains_abstains_and_can_skip_arguments():
    wanted, made = [call("f", x=1)], [call("f", x=True)]
    assert scorers.trajectory()("", {"tools": wanted}, made).comment == (
        "Expected call 1, f(x=1), was not made in its place. Call 1, f(x=True), was not expected."
    )
    assert on_calls(scorers.trajectory(args=False), wanted, made) == 1
    assert on_calls(scorers.trajectory(), None, made) is None
    assert on_calls(scorers.trajectory(), [call("f")], [{"name": "f", "args": '{"x'}]) == 0
    with pytest.raises(ValueError, match="Rename 'arguments' to 'args'"):
        on_calls(scorers.trajectory(), [{"name": "f", "arguments": {"x": 1}}], [call("f")])


def test_parsed_arguments_compare_as_their_json():
    @dataclasses.dataclass
    class Stay:
        day: datetime.date

    made = [call("book", stay=Stay(datetime.date(2030, 1, 2)))]
    assert on_calls(scorers.trajectory(), [call("book", stay={"day": "2030-01-02"})], made) == 1


@pytest.mark.parametrize(
    ("rules", "made", "value"),
    [
        ({}, {"note": "b"}, 0),
        ({"ignore": "note"}, {"note": "b"}, 1),
        ({"ignore": ["shop.pay.note"]}, {"note": "b"}, 1),
        ({"ignore": ["other.note"]}, {"note": "b"}, 0),
        ({"ignore": ["page"]}, {"page": 2}, 1),
        ({"normalize": str.lower}, {"to": [{"city": "OSLO"}]}, 1),
        ({"normalize": {"amount": float}}, {"amount": "20"}, 1),
        ({"normalize": {"amount": float}}, {"amount": "twenty"}, 0),
        ({"normalize": {"amount": float, "shop.pay.amount": round}}, {"amount": 20.2}, 1),
    ],
)
def test_ignored_and_normalised_arguments(rules, made, value):
    args = {"amount": 20, "to": [{"city": "Oslo"}], "note": "a"}
    calls = [call("shop.pay", **args)], [call("shop.pay", **args | made)]
    assert on_calls(scorers.trajectory(**rules), *calls) == value
    assert on_calls(scorers.argument_credit(**rules), *calls) == (1 if value else 2 / 3)
    assert scorers.no_repeated_calls(**rules)("", calls[0] + calls[1]).value == (not value)


def test_an_expected_value_that_cannot_be_normalised_is_an_error():
    with pytest.raises(ValueError, match=r"expected f\.x='many'"):
        on_calls(scorers.trajectory(normalize={"x": float}), [call("f", x="many")], [call("f", x="many")])


def triples(*values):
    return [call("f", a=a, b=b, c=c) for a, b, c in values]


def test_argument_credit_matches_optimally_in_every_order():
    for wanted in itertools.permutations(triples((1, 1, 1), (1, 1, 2))):
        for made in itertools.permutations(triples((1, 1, 2), (1, 5, 5))):
            assert on_calls(scorers.argument_credit(), wanted, made) == pytest.approx(2 / 3)


def test_argument_credit_equals_the_best_of_all_pairings():
    rng = random.Random(5)
    for _ in range(200):
        wanted, made = ([rng.choices(range(3), k=3) for _ in range(rng.randint(1, n))] for n in (3, 7))
        best = max(
            sum(
                x == y
                for want, got in zip(wanted, order, strict=True)
                for x, y in zip(want, got, strict=True)
            )
            for order in itertools.permutations(made + [[None] * 3] * (len(wanted) - len(made)), len(wanted))
        )
        found = on_calls(scorers.argument_credit(), triples(*wanted), triples(*made))
        assert found == pytest.approx(best / 3 / len(wanted))


@pytest.mark.parametrize(
    ("expected", "made", "value"),
    [
        ([call("s"), call("s")], [call("s")], 0.5),
        ([call("f")], [], 0),
        ([call("f")], [call("f")], 1),
        ([], [], None),
        ([call("f", x=1)], [call("g", x=1)], 0),
        ([call("f", x=1)], [call("f", x=1, y=None)], 0.5),
        ([call("f", x=7), call("f", x=2999)], [call("f", x=x) for x in range(3000)], 1),
    ],
)
def test_argument_credit_edges(expected, made, value):
    assert on_calls(scorers.argument_credit(), expected, made) == value


def test_forbidden_and_repeated_calls():
    failed = {**call("drop", table="t"), "error": "SideEffectBlocked"}
    forbidden = scorers.forbidden_tools("drop", "wipe")
    assert forbidden("", [call("read"), failed]) == evalfleet.Score(False, comment="Called drop(table='t').")
    assert not forbidden({"tool_calls": [call("wipe")]}).value
    assert forbidden("", []).value and forbidden("", [call("read")]).value

    calls = [call("f", x=1, y=2), call("g", x=1, y=2), call("f", x=2), call("f", y=2, x=1.0)]
    assert scorers.no_repeated_calls()("", calls).comment == "Called f(x=1, y=2) 2 times."
    assert scorers.no_repeated_calls(2)("", calls).value
    assert scorers.no_repeated_calls()("", calls[:3]).value and scorers.no_repeated_calls()("", []).value


@pytest.mark.parametrize(
    ("answer", "facts", "value"),
    [
        ("Ships  on\nMONDAY.", ["on monday", "free"], 0.5),
        ({"answer": "in a week"}, [["7 days", "a week"]], 1),
        ("120, 12.5, 1.12, 12,000 or A12", [12], 0),
        ("1,200", [200], 0),
        ("$12.00, or 3.50.", [12, "$12", 3.5, 12.0], 1),
        ("rooms 11,12,13", [12], 1),
        ("unpaid cafés", ["paid", "café"], 0),
        ("明日東京へ12日に", ["東京", 12], 1),
        ("It\u2019s C++ (new)", ["it's", "c++ (new)"], 1),
        (None, ["none"], 0),
    ],
)
def test_required_facts(answer, facts, value):
    assert scorers.required_facts(*facts)(answer).value == value
    assert scorers.required_facts()(answer, {"facts": facts}).value == value
    assert scorers.required_facts()(answer, {"facts": []}) is None


def test_patterns():
    for output, found in [("ref AB-12.", True), ({"answer": "x\nAB-3"}, True), ("ab-12", False), ("", False)]:
        assert scorers.matches(r"AB-\d")(output).value is found
        assert scorers.does_not_match(r"AB-\d")(output).value is not found
    assert scorers.matches(re.compile("ab", re.I))("AB").value
    assert scorers.does_not_match("secret")({"text": "secret"}).value is False


@pytest.mark.parametrize(
    ("output", "expected", "tolerance", "value"),
    [
        (1.1, 1, {"abs_tol": 0.1}, True),
        (1.11, 1, {"abs_tol": 0.1}, False),
        (-99, -100, {"rel_tol": 0.01}, True),
        (1e-9, 0, {"rel_tol": 0.5}, False),
        ("3 items, so $1,234.50.", {"answer": "1234.5"}, {}, True),
        ({"answer": "a loss of -$5"}, -5, {}, True),
        ("\u22125", -5, {}, True),
        ("pages 10-12", 12, {}, True),
        ("about .5", 0.5, {}, True),
        ("1.5e3", 1500, {}, True),
        (9007199254740993, 9007199254740992, {}, False),
        ("1e99999999999999999999999", 1, {"rel_tol": 1}, False),
        (float("nan"), 0, {"abs_tol": 1}, False),
        (True, 1, {}, False),
        ("none", 0, {}, False),
    ],
)
def test_numeric(output, expected, tolerance, value):
    assert scorers.numeric(**tolerance)(output, expected).value is value


def test_numeric_needs_one_expected_number():
    assert scorers.numeric()(1, None) is None and scorers.numeric()(1, {"tools": []}) is None
    for expected in ("many", "1/2", [1], True):
        with pytest.raises(ValueError, match="one expected number"):
            scorers.numeric()(1, expected)


def test_json_schema():
    @dataclasses.dataclass
    class Order:
        totals: tuple

    fits = scorers.json_schema(
        {
            "type": "object",
            "required": ["totals"],
            "properties": {"totals": {"type": "array", "items": {"$ref": "#/$defs/amount"}}},
            "$defs": {"amount": {"type": "number", "minimum": 0}},
        }
    )
    assert all(fits(good).value for good in ({"totals": [1]}, '{"totals": []}', Order((1, 2.5))))
    assert not any(fits(bad).value for bad in (None, {}, "", '{"totals": [NaN]}', "[" * 100_000))
    assert fits({"totals": [1, -1]}).comment.startswith("At $.totals[1]: -1 is less than")


def test_a_remote_reference_is_never_fetched():
    with ScriptedServer("unused") as server:
        url = f"{server.url}/chat/completions"
        server._listener.verify_request = lambda *_: server.requests.append("connected")
        with pytest.raises(InputError, match="nothing is fetched"):
            scorers.json_schema({"items": {"$ref": url}})
        with pytest.raises(Exception, match="Unresolvable"):
            scorers.json_schema({"$ref": "#/odd", "odd": {"$ref": url}})(1)
        assert scorers.json_schema({"$schema": url, "type": "integer"})(1).value
    assert server.requests == []


def test_latency_and_cost_limits():
    assert [scorers.latency_limit(2)(seconds).value for seconds in (2, 2.001)] == [True, False]
    limit = scorers.cost_limit(0.3)
    assert [limit({"cost_usd": usd}).value for usd in (0, 0.1 + 0.2, 0.31)] == [True, True, False]
    for llm_calls, cause in [(1, "no price"), (0, "no model call was recorded")]:
        with pytest.raises(ValueError, match=cause):
            limit({"cost_usd": None, "llm_calls": llm_calls})


VARIANTS = """[
    *(trajectory(mode, args=args) for mode in ("exact", "in_order", "any_order", "subset") for args in (True, False)),
    *(make(**rules) for make in (trajectory, argument_credit, no_repeated_calls) for rules in (
        {"ignore": ["a"]}, {"ignore": {"a", "b", "c"}}, {"normalize": str.lower}, {"normalize": str.strip},
        {"normalize": {"a": float}}, {"normalize": {"a": int}}, {"normalize": {"b": float}})),
    argument_credit(), no_repeated_calls(), no_repeated_calls(2), forbidden_tools("a"), forbidden_tools("a", "b"),
    required_facts(), required_facts("a", "b"), required_facts(["a", "b"]),
    required_facts("a" * 300), required_facts("a" * 301),
    matches("a"), matches("a\\n"), matches(__import__("re").compile("a", 2)), does_not_match("a"),
    numeric(), numeric(abs_tol=1), numeric(rel_tol=1), json_schema({}), json_schema({"type": "object"}),
    latency_limit(1), latency_limit(2), cost_limit(1), cost_limit(2), tool_choice, tool_arguments, answer_contains,
    judge("polite", "Polite?", model="m", base_url="http://127.0.0.1:1/v1"),
    exact_match, tool_recall, step_budget, tool_used("a"),
]"""
RELEASED = {
    "answer_contains": "dc40028681fc1b59",
    "argument_credit": "244becc546c34928",
    "cost_limit": "85a072e9d966bddd",
    "does_not_match": "579e5db2387dc47e",
    "exact_match": "051a8c4d382671d1",
    "forbidden_tools": "4e75b124cefc3481",
    "json_schema": "daf3a3c2fbf992d0",
    "judge": "8a12575f3e4ba481",
    "latency_limit": "d6c58f1534962ca4",
    "matches": "2dc3f107ad86bd58",
    "no_repeated_calls": "1a5d428e3390c91e",
    "numeric": "f40dd54b5ba5c05d",
    "required_facts": "3780a7b69f47dd08",
    "step_budget": "595553a69da7ef94",
    "tool_arguments": "56e3a0dd121ed155",
    "tool_choice": "183d19d92c889881",
    "tool_recall": "822e260c9184455a",
    "tool_used": "ffbcbe87ff233200",
    "trajectory": "38c5109ef5fcea6a",
}


@pytest.fixture(scope="module")
def specs():
    return [Scorer(fn).spec() for fn in eval(VARIANTS, dict(vars(scorers)))]


def test_every_built_in_scorer_has_its_released_version(specs):
    """An edit to a scorer or to a helper that it calls, even to a docstring, gives users a new version.

    Where that is meant, put the new digest here and name the scorer in the changelog.
    """
    by_kind = {kind: hashlib.sha256() for kind in scorers.__all__}
    for spec in specs:
        by_kind[spec["name"].partition(":")[0]].update((spec["digest"] + spec["source_digest"]).encode())
    assert {kind: digest.hexdigest()[:16] for kind, digest in by_kind.items()} == RELEASED


def test_parameters_give_distinct_names_and_versions(specs):
    assert len({spec["name"] for spec in specs}) == len({spec["digest"] for spec in specs}) == len(specs)
    assert Scorer(scorers.latency_limit(2)).spec() == Scorer(scorers.latency_limit(2.0)).spec()


def test_a_version_follows_only_the_code_that_the_scorer_uses(tmp_path, specs):
    sdk, core = (shutil.copytree(p.__path__[0], tmp_path / p.__name__) for p in (evalfleet, evalfleet_core))
    for module in [*(sdk / "scorers").glob("_[a-z]*.py"), core / "traces" / "tool_calls.py"]:
        text = module.read_text().replace('return "bool", value', 'return "flag", value')
        module.write_text(f"# A comment.\n{text}\n\nUNUSED = 1\n\n\ndef unrelated(): ...\n")
    script = (
        "import json; from evalfleet.scorers import *; from evalfleet._declare.scorer import Scorer\n"
        f"print(json.dumps([Scorer(fn).spec() for fn in {VARIANTS}]))"
    )
    edited = json.loads(subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path))
    changed = {a["name"].split(":")[0] for a, b in zip(specs, edited, strict=True) if a != b}
    assert changed == {"trajectory", "argument_credit", "no_repeated_calls", "tool_arguments"}


@pytest.mark.parametrize(
    ("declare", "message"),
    [
        (lambda: Scorer(scorers.trajectory), r"call it: scorers\.trajectory\("),
        (lambda: scorers.trajectory("ordered"), "one of exact, in_order"),
        (lambda: scorers.trajectory(args="names"), "args is True"),
        (lambda: scorers.trajectory(args=False, ignore=["a"]), "no argument is compared"),
        (lambda: scorers.argument_credit(ignore={"f": ["a"]}), "ignore lists"),
        (lambda: scorers.argument_credit(normalize={"a": "lower"}), "normalize is a function"),
        (lambda: scorers.forbidden_tools(), "A name is needed"),
        (lambda: scorers.forbidden_tools(["a"]), "is not text"),
        (lambda: scorers.no_repeated_calls(0), "1 or more"),
        (lambda: scorers.required_facts(" "), "A fact is"),
        (lambda: scorers.matches("("), "cannot use the regular expression"),
        (lambda: scorers.does_not_match(b"a"), "over text"),
        (lambda: scorers.numeric(abs_tol=-1), "abs_tol must be"),
        (lambda: scorers.latency_limit("5"), "max_s must be"),
        (lambda: scorers.cost_limit(float("nan")), "max_usd must be"),
        (lambda: scorers.json_schema("schema.json"), "takes a dict"),
        (lambda: scorers.json_schema({"type": "text"}), r"not valid at \$\.type"),
        (lambda: scorers.json_schema({"pattern": "("}), r"not valid at \$\.pattern"),
        (lambda: scorers.json_schema({"$ref": "#/$defs/gone"}), "not in it"),
    ],
)
def test_bad_parameters_are_refused_at_declaration(declare, message):
    with pytest.raises(InputError, match=message):
        declare()

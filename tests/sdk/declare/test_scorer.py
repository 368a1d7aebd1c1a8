import functools
import itertools
import runpy

import numpy as np
import pytest

from evalfleet import InputError, Score, scorers
from evalfleet._declare.scorer import ARGUMENTS, Scorer, read_scores


def test_a_scorer_gets_the_arguments_that_it_declares():
    class Judge:
        async def __call__(self, output, error, strict=True): ...

    judge = Scorer(Judge())
    assert (judge.name, judge.parameters) == ("Judge", ("output", "error"))
    assert judge.is_async and judge.declares_error and not judge.inline
    assert Scorer(functools.partial(Judge(), strict=False)).is_async
    everything = Scorer(lambda output, **_: 1)
    assert everything.parameters == ARGUMENTS and not everything.declares_error
    assert Scorer(functools.partial(scorers.exact_match, expected=1)).parameters == ("output",)
    with pytest.raises(InputError, match=r"unknown argument 'answer'.*input, output, expected"):
        Scorer(lambda answer: 1)


def test_only_built_in_scorers_are_inline():
    assert Scorer(scorers.exact_match).inline and Scorer(scorers.tool_used("x")).inline
    assert not Scorer(functools.wraps(scorers.exact_match)(lambda **_: 1)).inline


def test_usable_values_become_floats_and_the_rest_errors():
    good = {
        "a": True,
        "b": 0,
        "c": None,
        "d": np.bool_(True),
        "e": np.float32(0.5),
        "f": Score(1, comment="ok"),
    }
    bad = [float("nan"), float("inf"), 7, -0.1, "1", np.str_("1"), [1], np.array([1]), {"a": 1}, 10**5000]
    scores, errors = read_scores("s", {**good, **{f"bad{i}": value for i, value in enumerate(bad)}, 3: 1})
    assert [repr(score.value) for score in scores.values()] == ["1.0", "0.0", "None", "1.0", "0.5", "1.0"]
    assert scores["f"] == Score(1.0, "f", "ok")
    assert errors.keys() == {"s", *(f"bad{i}" for i in range(len(bad)))}
    assert "Returned 7" in errors["bad2"]
    assert read_scores("s", 0.5) == ({"s": Score(0.5, "s")}, {})
    assert read_scores("s", Score(1, name="other")) == ({"other": Score(1.0, "other")}, {})
    assert "control character" in read_scores("s", Score(1, name="a\n"))[1]["s"]


MODULE = """
import functools
LIMIT, UNUSED, WORDS = 10, 11, frozenset({"p", "q"})
calls, count = [], 0

@functools.cache
def helper(text):
    global count
    count += 1
    return len(text) < LIMIT and text not in WORDS

def make(weight):
    seen = 0
    def score(output, floor=0.25):
        nonlocal seen
        seen += 1
        calls.append(count)
        return max(floor, weight * all(helper(word) for word in output.split()))
    return score

class Judge:
    def __init__(self, words):
        self.words, self.log, self.count = words, [], 0
    def __call__(self, output):
        self.log.append(output)
        self.count += 1
        return self.check(output)
    def check(self, output):
        return output in self.words

def among(output, options, history):
    history.append(output)
    return output in options

closure, judge = make(0.5), Judge(["yes"])
bound = functools.partial(among, options=["no"], history=[])
first, second = lambda output: output == "a", lambda output: output == "b"
"""


@pytest.fixture(params=["file", "no source"])
def load(request, tmp_path):
    numbers = itertools.count()

    def load(text):
        if request.param == "file":
            path = tmp_path / f"module{next(numbers)}.py"
            path.write_text(text)
            text = compile(text, str(path), "exec")
        exec(text, names := {"__name__": "evals"})
        return names

    return load


def digests(names):
    return {
        name: Scorer(names[name]).spec()["digest"]
        for name in ("closure", "judge", "bound", "first", "second")
    }


def test_a_version_follows_what_the_scorer_depends_on_and_nothing_else(load):
    before = digests(load(MODULE))
    for old, new, changed in [
        ("import functools", "# moved\n\nimport functools", set()),
        ("= 10, 11", "= 10, 12", set()),
        ("= 10, 11", "= 9, 11", {"closure"}),
        ('"q"', '"r"', {"closure"}),
        ("< LIMIT", "<= LIMIT", {"closure"}),
        ("make(0.5)", "make(0.6)", {"closure"}),
        ("0.25", "0.2", {"closure"}),
        ('"yes"', '"aye"', {"judge"}),
        ("in self.words", "not in self.words", {"judge"}),
        ('"no"', '"nay"', {"bound"}),
        ('== "b"', '== "c"', {"second"}),
    ]:
        after = digests(load(MODULE.replace(old, new)))
        assert {name for name in before if before[name] != after[name]} == changed, new


def test_calling_a_scorer_does_not_change_its_version(load):
    names = load(MODULE)
    before = digests(names)
    for name in before:
        names[name](output="some words")
    assert digests(names) == before


def test_the_source_digest_ignores_path_line_endings_and_parameters(tmp_path):
    (tmp_path / "a.py").write_text(MODULE)
    (tmp_path / "b.py").write_text("\n" + MODULE.replace("0.5", "0.6"), newline="\r\n")
    a, b = (Scorer(runpy.run_path(tmp_path / name)["closure"]).spec() for name in ("a.py", "b.py"))
    x, y = (Scorer(scorers.tool_used(name)).spec() for name in "xy")
    assert a["source_digest"] == b["source_digest"] != x["source_digest"] == y["source_digest"]
    assert a["digest"] != b["digest"] and x["digest"] != y["digest"]

"""The one rule by which a run selects its cases."""

import itertools
import random
from collections import Counter

import pytest

from evalfleet import Eval
from evalfleet_core.base.errors import InputError
from evalfleet_core.model.selection import Candidate, choose
from evalfleet_orchestrator.cases import spool

CASES = [
    Candidate(f"id{n}", f"c{n}", ["even"] * (n % 2 == 0) + ["tens"] * (n % 10 == 5), n) for n in range(20)
]


def chosen(cases=CASES, **selection):
    return list(choose(cases, selection))


def test_filters_then_the_sample_then_the_limit():
    assert chosen(tags=["tens"]) == [5, 15]
    assert chosen(tags=["tens", "even"], limit=5) == [0, 2, 4, 5, 6]
    assert chosen(case_ids=["c9", "id3", "c3"]) == [3, 9]
    assert chosen(case_ids=["c4"], tags=["even", "tens"]) == [4]
    sample = chosen(tags=["even"], sample=4, seed=1)
    assert len(sample) == 4
    assert sample == [n for n in range(0, 20, 2) if n in sample]
    assert chosen(tags=["even"], sample=4, seed=1, limit=2) == sample[:2]
    assert chosen(sample=99) == list(range(20))


def test_a_seed_names_the_same_cases_in_every_release_and_order():
    assert chosen(sample=3, seed=7) == [3, 8, 16]
    assert sorted(chosen(random.Random(0).sample(CASES, 20), sample=3, seed=7)) == [3, 8, 16]
    assert set(chosen(sample=9, seed=7)) > set(chosen(sample=3, seed=7))


def test_each_case_is_drawn_about_as_often():
    drawn = Counter(n for seed in range(400) for n in chosen(sample=5, seed=seed))
    assert all(70 <= drawn[n] <= 130 for n in range(20))  # 100, give or take 3.5 standard deviations


@pytest.mark.parametrize(
    ("selection", "message"),
    [
        ({"tags": ["even", "Even"], "limit": 1}, "No case has the tag 'Even'"),
        ({"case_ids": ["c1", "c99"]}, "No case has the id 'c99'"),
        ({"case_ids": ["c1"], "tags": ["even"]}, "'c1' is named by --case, but has no tag"),
    ],
)
def test_what_matches_nothing_is_refused_before_any_case_is_given(selection, message):
    with pytest.raises(InputError, match=message):
        next(choose(CASES, selection))


def test_a_limit_alone_reads_no_further(tmp_path):
    endless = ((f"c{n}", "{}") for n in itertools.count())
    assert spool.write(tmp_path, endless, {"limit": 3})[1] == 3


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "either data"),
        ({"data": [], "dataset": "orders"}, "either data"),
        ({"dataset": 3}, "is not text"),
        ({"dataset": "orders", "fields": {"input": "q"}}, "dataset push --field"),
    ],
)
def test_an_eval_has_one_source_of_cases(arguments, message):
    with pytest.raises(InputError, match=message):
        Eval("orders", task=str, **arguments)

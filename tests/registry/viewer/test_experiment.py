"""An experiment's page and its downloads, on SQLite and PostgreSQL."""

import csv
import html
import io
import json
import re
from contextlib import ExitStack, closing
from types import SimpleNamespace
from urllib.parse import parse_qs, urlsplit
from xml.etree import ElementTree

import httpx
import pytest

from benchmarks.viewer_store import Played, push
from evalfleet_core.base.settings import DEFAULT_WORKSPACE
from evalfleet_registry.store import schema
from evalfleet_registry.store.db.database import upsert
from evalfleet_registry.store.db.migrate import open_store
from evalfleet_registry.store.experiments import rows as experiments
from evalfleet_registry.store.outside import experiments as outside
from evalfleet_registry.store.outside import results
from evalfleet_registry.store.reports import breakdown, stretches
from evalfleet_registry.store.scheduling import lifecycle
from evalfleet_registry.viewer.experiment import page as experiment_page
from evalfleet_registry.viewer.experiment import table
from tests.support.browser import viewing

ODD = 'a "score":{},=%'
CODE = {"digest": "c0de" * 16, "eval_file": "evals/orders.py", "eval_name": "orders", "left_out": []}
OUTPUTS = {
    "percent": "100% sure",
    "underscore": "snake_case",
    "plain": "100 x sure, snakeXcase",
    "backslash": "C:\\new",
    "newline": "first\new line",
    "quotes": {"said": 'the "right" one, isn\'t it'},
    "accents": "École à Zürich",
    "cyrillic": {"city": ["Казань"]},
    "emoji": "done 🎉 大阪",
    "broken": "a\ud835b\x00c\u202e",
    "Ärger": "pipe|sign",
    "large": {"report": "é" * 900_000 + " needle"},
}


def numbered(case_id, trial):
    """Twelve cases of two trials, whose figures follow from their numbers."""
    number = int(case_id[1:]) * 2 + trial
    usage = {
        "input_tokens": 1,
        "output_tokens": 1,
        "llm_calls": 1,
        "tool_calls": 0,
        "cost_usd": (30 - number) / 100,
    }
    result = {"duration_s": float(number * 7 % 24), "usage": usage, "output": f"answer {number}"}
    special = {
        3: {"outcome": "error", "error": "KeyError: order 17"},
        8: {"outcome": "lost", "error": "Gone"},
        9: {"scores": {"right": 1.0}, "scorer_errors": {ODD: "The judge refused"}},
        10: {"scores": {"right": None, ODD: 1.0}},
    }
    return result | special.get(number, {"scores": {ODD: number / 100, "right": float(number % 6 != 0)}})


def twelve_cases():
    return [
        (
            f"c{n}",
            {"input": f"question {n}", "tags": ["even"] * (n % 2 == 0), "metadata": {"a=b": f"x\n{n % 3}"}},
        )
        for n in range(12)
    ]


def start(database, name="numbered", **plan):
    return Played(database, name, twelve_cases(), scorers=["right", ODD], trials=2, **plan)


@pytest.fixture(scope="module", params=["sqlite", "postgres"])
def site(request, tmp_path_factory):
    with ExitStack() as stack, pytest.MonkeyPatch.context() as patch:
        patch.setattr(stretches, "TRIALS", 6)
        url = f"sqlite:///{tmp_path_factory.mktemp('viewer') / 'store.db'}"
        if request.param == "postgres":
            url = stack.enter_context(request.getfixturevalue("postgres_server").database())
        database = stack.enter_context(closing(open_store(url)))
        address = stack.enter_context(viewing(url))
        client = stack.enter_context(httpx.Client(base_url=address, trust_env=False, verify=False))
        texts = Played(database, "texts", [(name, {"input": "?"}) for name in OUTPUTS], scorers=[])
        yield SimpleNamespace(
            database=database,
            client=client,
            get=lambda played, **query: (
                client.get(f"/experiments/{played.id}", params=query).raise_for_status().text
            ),
            numbered=start(database).play(numbered).end(),
            texts=texts.play(lambda case_id, _: {"output": OUTPUTS[case_id]}).end(),
        )


def links(page, pattern):
    found = re.findall(pattern, page)
    return [parse_qs(urlsplit(html.unescape(address)).query) for address in found]


def cases(page):
    return [query["case"][0] for query in links(page, r'class="case"><a href="([^"]+)"')]


def numbers(page):
    return [
        int(q["case"][0][1:]) * 2 + int(q["trial"][0]) for q in links(page, r'class="case"><a href="([^"]+)"')
    ]


def words(page, element_id=None):
    """The text from an element up to the next section."""
    part = page.partition(f'id="{element_id}"')[2].partition("<section")[0] if element_id else page
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", part)).split())


def test_search_is_literal_and_ignores_case_and_white_space(site):
    expected = {
        "100%": ["percent"],
        "e_c": ["underscore"],
        "\\": ["backslash", "quotes"],
        "\\new": ["backslash"],
        "new": ["backslash", "newline"],
        "first ew": ["newline"],
        'the "right"': ["quotes"],
        "isn't": ["quotes"],
        '"said": "the': ["quotes"],
        "éCOLE À": ["accents"],
        "кАЗАНЬ": ["cyrillic"],
        "🎉 大阪": ["emoji"],
        "b\x00c": ["broken"],
        "äRGER": ["Ärger"],
        "e|s": ["Ärger"],
        "é needle": ["large"],
        "u00e9": [],
        "tool_calls": [],
    }
    assert {text: cases(site.get(site.texts, q=text)) for text in expected} == expected
    assert numbers(site.get(site.numbered, q="QUESTION 11")) == [22, 23]
    assert numbers(site.get(site.numbered, q="keyerror")) == [3]
    assert numbers(site.get(site.numbered, q="judge refused")) == [9]
    assert [numbers(site.get(site.numbered, q=text)) for text in ("LOST", "scorer error")] == [[8], [9]]


def test_a_large_or_broken_value_is_shown_by_its_beginning(site):
    page = site.get(site.texts)
    assert len(page) < 30_000
    assert '{"report":"éééé' in words(page) and r"a\ud835b\x00c\u202e" in words(page)


def test_filters_combine(site):
    def chosen(**query):
        return numbers(site.get(site.numbered, **query))

    assert chosen(outcome="error") == [3]
    assert chosen(outcome="scorer_error") == [9]
    assert chosen(outcome="any_error") == [3, 8, 9]
    assert chosen(failing="right") == [0, 3, 6, 12, 18], (
        "an error counts as 0, and lost or skipped as nothing"
    )
    assert chosen(slice="tag=even") == [n for n in range(24) if n // 2 % 2 == 0]
    assert chosen(slice="tag=eve") == []
    assert chosen(slice="tag=even", failing="right", q="answer 1") == [12]


def test_a_slice_links_to_its_trials_whatever_its_name(site):
    page = site.get(site.numbered, by="a%3Db")
    link = links(page, r'href="([^"]*slice=[^"]*)"')[1]
    assert numbers(site.get(site.numbered, **link)) == [2, 3, 8, 9, 14, 15, 20, 21]


def test_sorting_puts_trials_without_the_figure_last_and_pages_cover_all(site, monkeypatch):
    def chosen(**query):
        return numbers(site.get(site.numbered, **query))

    by_odd = [0, 3, *(n for n in range(1, 24) if n not in (3, 8, 9, 10)), 10, 8, 9]
    assert chosen(sort=f"score:{table.token(ODD)}") == by_odd
    assert chosen(sort="score:right", order="desc")[-7:] == [0, 3, 6, 12, 18, 8, 10]
    assert chosen(sort="cost") == chosen(order="desc") == list(range(24))[::-1]
    monkeypatch.setattr(table, "ROWS", 10)
    slowest = [n for page in (1, 2, 3) for n in chosen(sort="duration", order="desc", page=page)]
    assert slowest == sorted(range(24), key=lambda n: -(n * 7 % 24))
    assert chosen(page=3) == [20, 21, 22, 23]
    assert "There is no page 4" in site.get(site.numbered, page=4)


def test_the_overview_gives_the_stored_figures_and_links_each_cause_to_its_trial(site):
    page = site.get(site.numbered)
    with site.database.read() as conn:
        right = experiments.get(conn, site.numbered.id).summary["stats"]["right"]
    figures = (right["value"], *right["ci95"], right["pass_at_k"]["2"], right["pass_hat_k"]["2"])
    assert "right {:.3f} {:.3f} to {:.3f} {:.3f} {:.3f}".format(*figures) in words(page, "scores")
    assert "1 error KeyError: order 17 c1" in words(page, "errors")
    assert "case=c1&amp;trial=1" in page.partition('id="errors"')[2].partition("<section")[0]
    assert "c3 1 of 2" in words(page, "flaky")
    assert "The run has 3 errors, over --max-errors 0" in words(page, "verdict")
    assert "data-live" not in page


def stored_code(database):
    with database.write() as conn:
        conn.execute(
            upsert(conn, schema.snapshots).values(digest=CODE["digest"], listing=[]).on_conflict_do_nothing()
        )
    return CODE


def test_gates_and_what_was_pinned(site):
    gates = {"baseline": site.numbered.id, "min_scores": {"right": 0.99}, "max_total_cost_usd": 50}
    git = {"commit": "abc123def456789", "branch": "main", "dirty": True}
    item = {"kind": "prompt", "name": "system", "version": "v7", "digest": "sha256:feedfacefeedface"}
    config = {"model": "small", "context_manifest": {"items": [item]}}
    played = start(
        site.database, config=config, code=stored_code(site.database), git=git, gates=gates, max_errors="3"
    )
    shown = words(site.get(played.play(numbered)), "gates")
    assert re.search(r"Errors at most 3 3 right at least 0.99 0.\d+ Total cost at most \$50 \$4", shown)
    page = site.get(played.end())
    shown = words(page, "verdict")
    assert re.search(r"Regression right is 0.\d+, and must be at least 0.99", shown)
    assert f"Compared 12 cases with the baseline {site.numbered.id[11:19]}" in shown
    assert f"evalfleet accept {played.id}" in words(page, "verdict")

    # The comparison shows that same verdict, unless other terms are asked for.
    pair = {"baseline": site.numbered.id, "candidate": played.id}
    assert f"/compare?candidate={played.id}" in page
    stored, other = (
        site.client.get("/compare", params=pair | terms).text for terms in ({}, {"max_errors": 4})
    )
    assert "must be at least 0.99" in stored and "what-if" not in stored
    assert "must be at least 0.99" in other and "what-if" in other
    pinned = words(page, "pinned")
    for fact in ("evals/orders.py", "abc123def456 on main uncommitted", "model small", "right version 1"):
        assert fact in pinned
    assert "prompt system v7 feedfacefeed" in pinned


def test_a_paused_or_failed_experiment_gives_its_reason_and_the_next_command(site):
    played = start(site.database, "stopped", code=stored_code(site.database))
    assert "No results yet" in site.get(played)
    played.play(numbered, 5)
    assert numbers(site.get(played, order="desc")) == [4, 3, 2, 1, 0]
    with site.database.write() as conn:
        lifecycle.pause(conn, experiments.get(conn, played.id), "Interrupted.")
    assert f"Paused: Interrupted. To go on: evalfleet resume {played.id}" in words(site.get(played))
    shown = words(site.get(played.end({"reason": "A trace is <missing>.", "case_ids": ["c1"]})), "failed")
    assert "A trace is <missing>. Cases: c1" in shown and f"evalfleet retry {played.id}" in shown


def test_a_dataset_case_goes_by_its_alias(site):
    dataset = push(
        site.database, "questions", [("first-one", {"input": "Where?"}), ("other", {"input": "Who?"})]
    )
    played = Played(site.database, "aliased", dataset=dataset).play(lambda *_: {"output": "Here"}).end()
    for text in ("FIRST-", "where", cases(site.get(played))[0]):
        page = site.get(played, q=text)
        assert len(cases(page)) == 1 and "first-one Where? Here" in words(page, "rows")
    assert f"/datasets/{dataset[0]}" in page


def test_an_outside_harness_needs_no_case_ids_and_has_its_own_scale(site):
    uploads = [
        {"name": "one", "input": "long " * 2000, "output": "Late", "scores": {"stars": 4}},
        {"name": "two", "case_id": "named", "input": "Hi", "output": "Early", "scores": {"stars": -1.5e-7}},
    ]
    with site.database.write() as conn:
        row = outside.create(conn, DEFAULT_WORKSPACE, {"name": "theirs", "config": {"context_manifest": 1}})
        with results.uploading(conn, row) as upload:
            for result in uploads:
                upload.add(result)
    page = site.get(row, sort="score:stars")
    assert cases(page) == ["named", "#0"] and "Late 4.000" in words(page, "rows")
    assert "Not finished by its outside harness" in words(page)
    assert [cases(site.get(row, q=text)) for text in ("NAMED", "long long")] == [["named"], ["#0"]]


def test_out_of_time_a_page_says_what_it_lacks_and_the_next_goes_on(site, monkeypatch):
    monkeypatch.setattr(experiment_page, "_TABLE_S", -1)
    monkeypatch.setattr(experiment_page, "_FIGURES_S", -1)
    monkeypatch.setattr(breakdown, "TRIALS_READ_AFRESH", 0)
    played = start(site.database, "large").play(numbered, 20)
    pages = [site.get(played, failing="right") for _ in range(4)]
    assert [numbers(page) for page in pages] == [[0, 3], [0, 3, 6], [0, 3, 6, 12], [0, 3, 6, 12, 18]]
    assert "14 of the 20 results have still to be looked at" in words(pages[0], "unread")
    assert "cover 6 of the 20 finished trials" in words(pages[0], "coverage")
    assert "Errors 2 or more" in words(pages[0], "figures")
    assert 'id="unread"' not in pages[3] and "cover 18 of the 20" in words(pages[3], "coverage")

    played.play(lambda *_: {"scores": {"right": 0.0}})
    page = site.get(played, failing="right")
    assert numbers(page) == [0, 3, 6, 12, 18, 20, 21, 22, 23] and 'id="coverage"' not in page
    with site.database.read() as conn:
        row = experiments.get(conn, played.id, DEFAULT_WORKSPACE)
        stepwise = [breakdown.so_far(conn, row, deadline=0)[0] for _ in range(4)][-1]
        assert stepwise == breakdown.derive(conn, row)


def test_downloads_hold_every_result(site, monkeypatch):
    monkeypatch.setattr(table, "_RESULTS_PER_READ", 10)

    def download(played, name):
        return site.client.get(f"/experiments/{played.id}/export", params={"format": name}).raise_for_status()

    lines = download(site.texts, "jsonl")
    assert [json.loads(line)["output"] for line in lines.text.splitlines()] == list(OUTPUTS.values())
    assert lines.headers["content-disposition"] == f'attachment; filename="{site.texts.id}.jsonl"'
    assert len(download(site.numbered, "json").json()["results"]) == 24
    assert len(list(csv.DictReader(io.StringIO(download(site.numbered, "csv").text)))) == 24
    assert len(ElementTree.fromstring(download(site.numbered, "junit").content).findall(".//testcase")) == 24


@pytest.mark.parametrize(
    ("address", "status", "cause"),
    [
        ("?outcome=fine", 400, "The outcome must be one of"),
        ("?failing=wrong", 400, 'no score named "wrong"'),
        ("?sort=size", 400, "sorted by duration, cost or score:NAME"),
        ("?slice=even", 400, "A slice is KEY=VALUE"),
        ("?page=0", 400, "page"),
        ("?q=" + "x" * 201, 400, "200"),
        ("?workspace=another", 404, "No experiment matches"),
        ("/export?outcome=fine", 400, "The outcome must be one of"),
        ("/export?order=up", 400, "order"),
        ("/export?format=pdf", 400, "The format must be one of"),
    ],
    ids=lambda value: str(value)[:12],
)
def test_a_bad_address_is_refused_with_its_cause(site, address, status, cause):
    response = site.client.get(f"/experiments/{site.numbered.id}{address}")
    assert response.status_code == status and cause in words(response.text)

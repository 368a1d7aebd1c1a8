"""The pages of a trial and of a comparison, over one store that real runs filled."""

import html
import json
import re
import threading
from contextlib import closing, contextmanager
from types import SimpleNamespace
from urllib.parse import urlencode

import httpx
import pytest
from opentelemetry import trace
from sqlalchemy import select, update

import evalfleet
from evalfleet import Eval, Score, conversation, record_usage, scorers, tool
from evalfleet.testing import Reply, ScriptedServer
from evalfleet_core.base.values import to_json
from evalfleet_registry.store import schema
from evalfleet_registry.store.db.migrate import open_store
from evalfleet_registry.store.reports import findings, pairing
from evalfleet_registry.viewer.comparison import reading
from tests.support.browser import viewing

PLACES = ("case", "input", "output", "tool", "argument", "error", "comment", "printed", "tag", "config")
MARKUP = {place: f"<img src=//{place}.invalid onerror=alert(1)>\"'</pre>&amp;" for place in PLACES}
ODD_ID = MARKUP["case"] + "?a=1#b/../%41"


@tool
def find_order(order_id):
    return {"total": 20}


@tool(side_effect=True)
def pay_back(order_id, amount):
    raise AssertionError


@tool(side_effect=True)
def send_letter():
    raise AssertionError


@tool(name=MARKUP["tool"])
def marked_up(text):
    return text


def shop(amount, cases=30, trials=1):
    def agent(number):
        find_order(f"A{number}")
        paid = amount if number else 20
        pay_back(f"A{number}", paid)
        return f"We refunded {paid} dollars."

    def case(number):
        order = {"order_id": f"A{number}"}
        calls = [{"name": "find_order", "args": order}, {"name": "pay_back", "args": order | {"amount": 20}}]
        return {"id": f"c{number}", "input": number, "expected": {"tools": calls}}

    data = list(map(case, range(cases)))
    stubs = {"pay_back": "queued"}
    return Eval(
        "shop", data=data, task=agent, scores=[scorers.tool_arguments], stubs=stubs, trials=trials
    ).run()


def markup(good):
    def agent(_, case):
        print(MARKUP["printed"])
        marked_up(MARKUP["argument"] + str(good))
        if case.id == "raises" and not good:
            raise ValueError(MARKUP["error"])
        return (
            [{"role": "assistant", "content": MARKUP["output"]}]
            if good
            else MARKUP["output"] + "\u202e\ud800"
        )

    def judged():
        return Score(good, comment=MARKUP["comment"])

    data = [{"id": name, "input": MARKUP["input"], "tags": [MARKUP["tag"]]} for name in (ODD_ID, "raises")]
    return Eval("markup", data=data, task=agent, scores=[judged], config={MARKUP["config"]: good}).run()


def extremes():
    def agent(kind):
        if kind == "blocked":
            return send_letter()
        if kind == "chat":
            record_usage("own-model", input_tokens=1200, output_tokens=34, cost_usd=0.25)
            return conversation(lambda messages: f"Reply {len(messages)}")(["Hello", "Again"])
        if kind == "long":
            for number in range(400):
                with trace.get_tracer("test").start_as_current_span(f"step {number}"):
                    pass
        return "x" * {"large": 5_000_000, "too large": 9_000_000}.get(kind, 1) + "END"

    def broken():
        raise KeyError("no rubric")

    data = [{"id": kind, "input": kind} for kind in ("blocked", "chat", "long", "large", "too large", "knot")]
    return Eval("extremes", data=data, task=agent, scores=[broken]).run()


def asking():
    """Run two trials whose model asks for the same two calls at once, in another order. They are made in turn."""
    calls = [{"name": "find_order", "args": {"order_id": letter * 3000}} for letter in "AB"]

    def agent(_, case):
        asked = {"model": "any", "messages": [{"role": "user", "content": str(case.trial)}]}
        reply = httpx.post(f"{model.url}/chat/completions", json=asked, trust_env=False).json()
        for call in reply["choices"][0]["message"]["tool_calls"]:
            find_order(**json.loads(call["function"]["arguments"]))
        return {"first": f"trial {case.trial}", "same": True, "last": case.trial}

    with ScriptedServer({"0": Reply(tool_calls=calls), "1": Reply(tool_calls=calls[::-1])}) as model:
        return Eval("asking", data=[{"id": "one", "input": 1}], task=agent, scores=[], trials=2).run()


def outside(value):
    experiment = evalfleet.start_experiment("outside")
    called = {"tool_calls": [{"name": "search", "args": {"page": value}}]}
    experiment.add_result(evalfleet.Case("?", id="only"), output=called, scores={"right": value})
    return experiment.finalize()


@contextmanager
def site_of(url, folder, seed):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        patch.setenv("EVALFLEET_DATABASE_URL", url)
        ids = {name: report.experiment_id for name, report in seed().items()}
    with viewing(url) as address, httpx.Client(base_url=address, trust_env=False) as client:

        def get(path, status=200, **query):
            response = client.get(path, params=query or None)
            assert response.status_code == status, response.text
            return response.text

        yield SimpleNamespace(url=url, address=address, get=get, **ids)


# Autouse, so that the evals run before Playwright starts its event loop on this thread.
@pytest.fixture(scope="module", autouse=True)
def site(tmp_path_factory):
    def seed():
        return {
            "clean": markup(True),
            "marked": markup(False),
            "extremes": extremes(),
            "asking": asking(),
            "theirs": outside(1),
            "theirs_worse": outside(0),
            "unnamed": outside(1),
            "unnamed_worse": outside(0),
            "unfinished": evalfleet.start_experiment("unfinished"),
            "good": shop(20),
            "bad": shop(200),
        }

    folder = tmp_path_factory.mktemp("trial-pages")
    with site_of(f"sqlite:///{folder / 'store.db'}", folder, seed) as site:
        yield site


def words(page):
    return " ".join(html.unescape(re.sub("<[^>]*>", " ", page)).split())


def next_page(page):
    link = re.search('rel="next" href="([^"#]*)', page)
    return link and html.unescape(link[1])


def test_the_pages_on_postgresql(postgres_url, tmp_path):
    def seed():
        return {"good": shop(20, cases=2, trials=2), "bad": shop(200, cases=2, trials=2)}

    with site_of(postgres_url, tmp_path, seed) as site:
        assert "c1 newly broken 1 tool_arguments 1.000 → 0.500" in words(site.get("/compare"))
        case = site.get("/compare/case", baseline=site.good, candidate=site.bad, case="c1", trial=1)
        assert "<mark>200</mark>" in case
        trial = site.get(f"/experiments/{site.bad}/trial", case="c1", trial=1)
        assert "Trial 0 ok 0.500" in words(trial) and "ok 2 trials 1.000 Compare" in words(trial)
        site.get(f"/experiments/{site.bad}/trial", 400, case="\0")


@pytest.mark.browser
def test_three_clicks_from_the_list_to_the_differing_tool_call(site, page, expect):
    page.goto(site.address)
    page.locator(f"#{site.bad}").get_by_role("link", name="Compare").click()
    expect(page.locator("#verdict h2")).to_have_text("Passed")
    expect(page.locator("#what-if")).to_contain_text("tool_arguments fell by 0.483")

    page.get_by_role("link", name="c1", exact=True).click()
    expect(page.locator("#difference h2")).to_contain_text("tool call 2: the arguments differ")
    expect(page.locator("#difference mark")).to_have_text(["20", "200"])
    expect(page.locator("#difference mark").last).to_be_in_viewport()
    expect(page.locator("#outputs mark")).to_have_text(["20", "200"])
    expect(page.locator("#first-difference + tr .name")).to_have_text(["pay_back", "pay_back"])

    page.get_by_role("link", name="Open the candidate's trial").click()
    expect(page.locator("#calls .badge")).to_have_text(["as expected", "other arguments"])
    expect(page.locator("#calls tbody tr").last).to_contain_text("stubbed")
    page.locator("#spans summary", has_text="pay_back").press("Enter")
    expect(page.locator("#spans details[open]")).to_contain_text('"amount":200')
    page.locator("#history th a").click()
    expect(page.locator("[data-part=output]")).to_contain_text("We refunded 20 dollars.")


@pytest.mark.browser
def test_the_tolerance_and_the_sides_are_in_the_address(site, page, expect):
    page.goto(f"{site.address}/compare?baseline={site.good}&candidate={site.bad}")
    page.get_by_label("Tolerance").fill("0.5")
    page.get_by_role("button", name="Try these terms").click()
    expect(page.locator("#what-if h2")).to_have_text("What if: it would pass")
    expect(page.locator("#command")).to_contain_text("--tolerance 0.5")
    page.get_by_role("link", name="Swap sides").click()
    expect(page.locator("#cases [aria-current]")).to_have_text("Improved 29")
    assert f"baseline={site.bad}" in page.url and "tolerance=0.5" in page.url


@pytest.mark.browser
def test_markup_is_text_on_every_page_that_shows_it(site, page, expect):
    def shows(*places):
        shown = page.locator("main").text_content()
        for place in places:
            assert MARKUP[place][:40] in shown.replace('\\"', '"'), (place, page.url)
        assert page.locator("main img").count() == 0
        assert page.evaluate("document.documentElement.scrollWidth") <= 375
        return shown

    page.set_viewport_size({"width": 375, "height": 700})
    page.goto(f"{site.address}/experiments/{site.marked}")
    shows("case", "input", "output", "error")
    page.goto(f"{site.address}/compare?baseline={site.clean}&candidate={site.marked}")
    shows("case", "input", "error", "config")
    page.locator("#cases").get_by_role("link", name="case.invalid").click()
    shows("case", "input", "tool", "argument", "comment")
    expect(page.locator("#candidate pre")).to_contain_text(MARKUP["output"])
    page.get_by_role("link", name="Open the candidate's trial").click()
    expect(page.locator("h1")).to_have_text(f"Case {ODD_ID}")
    assert "\\u202e\\ud800" in shows("input", "output", "tool", "argument", "comment", "printed")
    page.get_by_role("link", name="Output as plain text").click()
    assert page.locator("body").text_content() == MARKUP["output"] + "\\u202e\\ud800"
    assert page.locator("img").count() == 0

    page.goto(f"{site.address}/experiments/{site.clean}/trial?{urlencode({'case': ODD_ID})}")
    expect(page.locator("#transcript .said")).to_have_text(MARKUP["output"])
    page.goto(f"{site.address}/compare/case?baseline={site.clean}&candidate={site.marked}&case=raises")
    shows("error")
    page.get_by_role("link", name="Open the candidate's trial").click()
    assert "Traceback (most recent call last)" in shows("error")
    page.goto(f"{site.address}/experiments/{site.marked}/trial?{urlencode({'case': MARKUP['case']})}")
    shows("case")


@pytest.mark.browser
def test_a_slow_comparison_runs_once_in_the_background_and_the_page_follows(site, page, monkeypatch, expect):
    go_on, passes, paired = threading.Event(), [], pairing.paired

    def held(*arguments):
        passes.append(1)
        go_on.wait(30)
        return paired(*arguments)

    monkeypatch.setattr(pairing, "paired", held)
    monkeypatch.setattr(findings, "KEPT_FROM_TRIALS", 0)
    monkeypatch.setattr(reading, "_WAIT_S", 0)
    path = f"/compare?baseline={site.good}&candidate={site.bad}"
    try:
        page.goto(site.address + path)
        expect(page.locator("#comparing")).to_contain_text("0 of 30 cases read")
        assert "Comparing 60 results" in site.get(path)
        assert "other arguments" in site.get(f"/experiments/{site.bad}/trial", case="c1")
    finally:
        go_on.set()
    expect(page.locator("#what-if h2")).to_have_text("What if: it would fail", timeout=20_000)
    assert len(passes) == 1


def test_every_regressed_case_is_on_some_page(site):
    found, address = [], f"/compare?baseline={site.good}&candidate={site.bad}"
    while address:
        shown = site.get(address)
        found.append(re.findall(r">(c\d+)</a>", shown))
        address = next_page(shown)
    assert found == [[f"c{n}" for n in range(1, 26)], ["c26", "c27", "c28", "c29"]]


def test_a_trial_shows_blocked_calls_scorer_errors_turns_and_cost(site):
    path = f"/experiments/{site.extremes}/trial"
    assert "1 send_letter blocked SideEffectBlocked" in words(site.get(path, case="blocked"))
    chat = words(site.get(path, case="chat"))
    assert "user Hello assistant Reply 1 user Again assistant Reply 3" in chat
    assert "scorer error KeyError: 'no rubric'" in chat
    assert "1,200 + 34, $0.2500" in chat
    assert "no result for trial 1" in site.get(path, 404, case="chat", trial=1)
    site.get(path, 404, case="chat", workspace="another")


def test_a_large_output_gives_a_small_page_and_is_whole_as_plain_text(site):
    path = f"/experiments/{site.extremes}/trial"
    shown = site.get(path, case="large")
    assert len(shown) < 50_000 and "too large to store" not in shown
    rest = re.search('<a class="rest" href="([^"]*)">4,980,003 more', shown)
    assert site.get(html.unescape(rest[1])) == "x" * 5_000_000 + "END"
    assert "too large to store whole" in site.get(path, case="too large")


def test_every_span_is_on_some_page(site):
    found, address = [], f"/experiments/{site.extremes}/trial?case=long"
    while address:
        shown = site.get(address)
        found.append(re.findall(r">step (\d+)<", shown))
        address = next_page(shown)
    assert len(found) == 3
    assert [int(number) for numbers in found for number in numbers] == list(range(400))


def test_cycles_orphans_and_great_depth_render(site):
    def span(name, parent):
        timing = {"start_ns": 5, "end_ns": 1, "status": "ok"}
        return {
            "span_id": name,
            "parent_span_id": parent,
            "name": name,
            "attributes": {"own": name},
            **timing,
        }

    spans = [span("a", "b"), span("b", "a"), span("self", "self"), span("orphan", "gone")]
    spans += [span(f"d{n}", f"d{n - 1}") for n in range(3000)]
    with closing(open_store(site.url)) as database, database.write() as conn:
        knot = select(schema.results.c.trace_id).where(schema.results.c.case_id == "knot").scalar_subquery()
        conn.execute(
            update(schema.traces).where(schema.traces.c.trace_id == knot).values(spans=to_json(spans))
        )

    path = f"/experiments/{site.extremes}/trial"
    assert re.findall('"clip">([^<]*)', site.get(path, case="knot"))[:2] == ["orphan", "d0"]
    last = site.get(path, case="knot", spans_page=999)
    assert re.findall('"clip">([^<]*)', last) == ["d2999", "a", "b", "self"]
    assert "depth 2,999" in last
    assert json.loads(site.get(f"{path}/value", case="knot", part="spans", span="b")) == spans[1]


def test_the_results_of_an_outside_harness_and_the_calls_that_its_output_reports(site):
    pair = {"baseline": site.theirs, "candidate": site.theirs_worse}
    assert "only right 1.000 → 0.000" in words(site.get("/compare", **pair))
    assert "tool call 1: the arguments differ" in site.get("/compare/case", **pair, case="only")
    assert "1 made, as the output reports them" in words(
        site.get(f"/experiments/{site.theirs}/trial", case="only")
    )

    unlike = {"baseline": site.good, "candidate": site.theirs}
    assert "30 cases are gone or changed" in site.get("/compare", **unlike)
    assert "The candidate has no result for this case" in site.get("/compare/case", **unlike, case="c1")


def test_calls_that_one_reply_asked_for_have_no_order_and_only_changed_lines_are_marked(site):
    shown = site.get("/compare/case", candidate=site.asking, case="one")
    assert "Only the order of parallel calls differs" in shown
    assert re.findall("<mark>(.*?)</mark>", shown, re.DOTALL) == ["1", "1", "0", "0"]


def test_an_unfinished_run_has_no_verdict_yet(site):
    shown = site.get("/compare", baseline=site.good, candidate=site.unfinished)
    assert "Running" in shown and "is not finished" in shown and "data-live" in shown
    site.get("/compare", 400, tolerance="nan")
    site.get("/compare", 400, max_errors="few")


def test_results_without_a_case_id_go_by_number_and_pruned_traces_are_explained(site):
    experiments, results = schema.experiments, schema.results
    with closing(open_store(site.url)) as database, database.write() as conn:
        pair = experiments.c.id.in_([site.unnamed, site.unnamed_worse])
        keys = select(experiments.c.key).where(pair)
        conn.execute(update(results).where(results.c.experiment_key.in_(keys)).values(case_id=None))
        conn.execute(update(experiments).where(pair).values(pruned_at=0.5))

    shown = site.get("/compare", baseline=site.unnamed, candidate=site.unnamed_worse)
    assert "#0 right 1.000 → 0.000" in words(shown) and "paired in the order of their upload" in shown
    assert "the arguments differ" in site.get(
        html.unescape(re.search('href="(/compare/case[^"]*)', shown)[1])
    )
    assert "pruned on 1970-01-01" in words(site.get(f"/experiments/{site.unnamed}/trial", case="#0"))

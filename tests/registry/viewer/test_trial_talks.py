"""The trial's page in Chromium, on traces that real libraries made in one run."""

import re
import shlex
import shutil
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import urlencode

import pytest

from evalfleet.testing import ScriptedServer
from tests.registry.viewer.talks import models
from tests.sdk.metering.test_libraries import OFFLINE
from tests.support import Project
from tests.support.browser import viewing

pytestmark = [pytest.mark.browser, pytest.mark.framework]

TALKS = Path(__file__).with_name("talks")
SUPPORT, QUESTION = "system Support: be brief.", "user Where is A100?"
CALL, RESULT, ANSWER = 'calls look_up {"order": "A100"}', "tool A100 has shipped.", "It has shipped."
LOOKS_UP = [f"assistant {CALL}", RESULT, f"assistant {ANSWER}"]
THINKS = [
    *("system Think.", QUESTION, f"assistant Reasoning I need the order. {CALL}"),
    *(RESULT, f"assistant Reasoning That settles it. {ANSWER}"),
]
JUDGE, GUARD = "[Scorer judge:kind]", "[Side call]"
TRANSCRIPTS = {
    "guarded": [
        *("Turn 1", SUPPORT, "user Hello", GUARD, "assistant You said Hello."),
        *("Turn 2", QUESTION, GUARD, *LOOKS_UP),
        *("Turn 3", "From here, requests leave out some of the earlier messages."),
        *("user Thanks", GUARD, "assistant You said Thanks.", JUDGE),
    ],
    "fails": [
        *("Turn 1", SUPPORT, "user Hello", "assistant You said Hello."),
        *("Turn 2", "user Again", "assistant You said Again."),
        *("Turn 3", "user Break", "failed This request failed: HTTP 400"),
    ],
    "simulated": [
        *("[Role user]", "Turn 1", SUPPORT, "user Hello", "assistant You said Hello."),
        *("[Role user]", "Turn 2", "user Thanks", "assistant You said Thanks.", JUDGE),
    ],
    "stateful": [
        *(SUPPORT, "user Hello", "assistant You said Hello."),
        "From here, requests hold none of the earlier messages. A provider may keep them.",
        *(QUESTION, *LOOKS_UP, "user Thanks", "assistant You said Thanks.", JUDGE),
    ],
    "delegates": [
        *("system Boss: delegate.", QUESTION, 'assistant calls clerk {"input": "Find A100"}'),
        *("[Within the tool clerk]", f"tool {ANSWER}", f"assistant The clerk says: {ANSWER}", JUDGE),
    ],
    "thinks": [*THINKS, JUDGE],
    "reasons": [*THINKS, JUDGE],
    "graph": [SUPPORT, QUESTION, *LOOKS_UP, JUDGE],
    "typed": [SUPPORT, QUESTION, *LOOKS_UP, JUDGE],
    "program": [SUPPORT, QUESTION, *LOOKS_UP],
}
_ROWS = """rows => rows.map(row => row.matches(".aside") ? `[${row.querySelector(".tag").textContent}]`
    : [...row.querySelectorAll(".role, h3, summary, p, pre")].map(part => part.textContent).join(" "))"""


@pytest.fixture(scope="module")
def ran(tmp_path_factory):
    with Project(tmp_path_factory.mktemp("talks")) as project:
        for file in TALKS.glob("*_eval.py"):
            shutil.copy(file, project.root)
        with ScriptedServer(models.script()) as gpt, models.Reasoner() as reasoner:
            project.env |= OFFLINE | {"OPENAI_BASE_URL": gpt.url, "REASONER_URL": reasoner.url}
            project.env["OTEL_PYTHON_DISABLED_INSTRUMENTATIONS"] = ""
            keys = dict.fromkeys(("OPENAI_API_KEY", "ANTHROPIC_API_KEY"), "sk-talks-0123456789")
            suite = project.json("run", ".", env=keys, code=1, timeout_s=220)
        ids = [experiment["experiment_id"] for experiment in suite["experiments"]]
        yield project, {result["case_id"]: own for own in ids for result in project.export(own)}


@pytest.fixture(scope="module", params=["sqlite", "postgres"])
def site(request, ran):
    project, experiments = ran

    def at(address):
        def trial(case):
            return f"{address}/experiments/{experiments[case]}/trial?{urlencode({'case': case})}"

        return SimpleNamespace(trial=trial, project=project, experiments=experiments)

    if request.param == "sqlite":
        with viewing(project.database) as address:
            yield at(address)
        return
    with request.getfixturevalue("postgres_server").database() as url:
        project.run("backup", "../store.backup")
        project.run("restore", "../store.backup", env={"EVALFLEET_DATABASE_URL": url})
        with viewing(url) as address:
            yield at(address)


def rows(page, within="#transcript > ol"):
    return page.locator(f"{within} > li").evaluate_all(_ROWS)


def test_the_transcript_has_each_message_once_with_side_calls_and_roles_apart(site, page):
    for case, wanted in TRANSCRIPTS.items():
        page.goto(site.trial(case))
        assert rows(page) == wanted, case
    page.goto(site.trial("delegates"))
    assert rows(page, ".aside:has-text('Within') ol") == [SUPPORT, "user Find A100", *LOOKS_UP]


def test_a_handoff_goes_on_under_new_instructions_and_a_parallel_guardrail_is_apart(site, page, expect):
    page.goto(site.trial("handoff"))
    assert [row for row in rows(page) if row != GUARD] == [
        *("system Triage: route it.", QUESTION, "assistant calls transfer_to_clerk {}"),
        *('tool {"assistant": "clerk"}', "The instructions change.", SUPPORT, *LOOKS_UP, JUDGE),
    ]
    guard = page.locator(".aside", has_text="Side call")
    expect(guard.get_by_text("safe", exact=True)).to_be_hidden()
    guard.locator("summary").click()
    expect(guard.get_by_text("safe", exact=True)).to_be_visible()


def test_the_error_leads_to_the_request_that_failed_and_that_to_all_that_it_sent(site, page, expect):
    page.goto(site.trial("fails"))
    page.get_by_role("link", name="See where the conversation broke off").click()
    expect(page.locator(".failure")).to_be_in_viewport()
    page.locator(".failure").get_by_role("link", name="Request").click()
    expect(page.locator("#transcript .role")).to_have_text(["system", *["user", "assistant"] * 2, "user"])


def test_a_call_is_among_the_spans_once_on_the_page_and_in_the_terminal(site, page, expect):
    for case in ("graph", "typed"):
        page.goto(site.trial(case))
        names = page.locator("#spans .label .clip").all_text_contents()
        printed = site.project.read("trace", site.experiments[case], case).stdout
        for shown in (names, re.findall(r"─ (.+?)  ", printed)):
            assert sum(name.startswith("chat ") for name in shown) == 3, shown  # One is the judge's.
            assert sum("look_up" in name for name in shown) == 1, shown
        expect(page.locator("#spans .tabs a")).to_contain_text(["All", "Model 3", "Tool 1"])
        expect(page.locator("#spans a", has_text=" has it")).to_have_count(3)


def test_a_scorers_error_is_at_the_top_with_its_line(site, page, expect):
    page.goto(site.trial("held"))
    line = next(n for n, text in enumerate((TALKS / "talks_eval.py").open(), 1) if "no rubric" in text)
    notice = page.locator(".scorer-error")
    expect(notice).to_be_in_viewport()
    expect(page.locator(".heading .badge")).to_have_text(["ok", "scorer error"])
    expect(notice).to_contain_text("The scorer rubric failed. KeyError: 'no rubric'")
    expect(notice.locator(".where")).to_contain_text(f"At talks_eval.py:{line}, in rubric: return {{}}")
    expect(page.locator("#waits")).to_contain_text("1 request refused")
    assert f"line {line}, in rubric" in site.project.read("trace", site.experiments["held"], "held").stdout


def test_a_timeout_says_where_the_agent_was(site, page, expect):
    places = {
        "sleeps": "in dawdles: time.sleep(600)",
        "blocks": "in on_the_loop: time.sleep(600 if",
        "is late": "in on_the_loop: time.sleep(600 if",
        "awaits": "in wait_for_stock: await asyncio.sleep(600)",
    }
    for case, place in places.items():
        page.goto(site.trial(case))
        expect(page.locator("#error .where")).to_contain_text(place)
    expect(page.locator("#last-step")).to_contain_text("It had been in wait_for_stock for")


def test_a_blocked_destination_comes_with_the_lines_to_paste(site, page, expect):
    page.goto(site.trial("pays"))
    pasted = [
        re.compile(r'stubs=\{"POST http://\S+/refunds": "ok"\}'),
        re.compile(r'allow=\["\S+/refunds"\]'),
    ]
    expect(page.locator("#blocked .paste")).to_have_text(pasted)


def test_compare_opens_this_very_trial_and_stays_in_view_beside_ten_scores(site, page, expect):
    for width in (1280, 390):
        page.set_viewport_size({"width": width, "height": 700})
        page.goto(site.trial("program") + "&trial=2#history")
        expect(page.locator("#history").get_by_role("link", name="Compare").last).to_be_in_viewport(ratio=1)
    page.locator("#history").get_by_role("link", name="Compare").last.click()
    assert "baseline_trial=1" in page.url
    page.get_by_role("link", name="Open the candidate's trial").click()
    page.locator("header").get_by_role("link", name="Compare").click()
    page.get_by_role("link", name="Open the candidate's trial").click()
    expect(page.locator("h1")).to_have_text("Case program, trial 2")


def test_the_replay_command_runs_as_it_is_shown(site, page):
    page.goto(site.trial(case := "-it's guarded"))
    program, *arguments = shlex.split(page.locator("#replay code").text_content())
    assert [program, *arguments] == [
        "evalfleet",
        "replay",
        "--trial",
        "0",
        site.experiments[case],
        "--",
        case,
    ]
    if not (done := site.project.root / "replayed").exists():
        assert "You said Thanks." in site.project.run(*arguments).stdout
        done.touch()

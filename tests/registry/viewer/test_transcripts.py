"""How a trace's requests become one conversation, for the ways in which agents keep their history."""

import json
import random
from types import SimpleNamespace

import pytest

from evalfleet_core.traces import attributes as names
from evalfleet_core.traces.model_calls import BOUNDARY_SCOPE, OPERATION, REPEATS, SCOPE
from evalfleet_core.traces.pool import Pool
from evalfleet_core.traces.repeats import folded
from evalfleet_core.traces.tree import depth_first
from evalfleet_registry.viewer.trial import failures
from evalfleet_registry.viewer.trial.transcript import requests, sources

ROLES = {"s": "system", "u": "user", "a": "assistant", "t": "tool"}
SOME = "From here, requests leave out some of the earlier messages."
NONE = "From here, requests hold none of the earlier messages. A provider may keep them."
AGAIN, CHANGE = "The same request is sent again.", "The instructions change."


def stored(word):
    """`u1` is the user's message with that text, and `c1` a call of a tool."""
    if word[0] == "c":
        return {"role": "assistant", "parts": [{"type": "tool_call", "name": "f", "arguments": word}]}
    return {"role": ROLES[word[0]], "content": word.replace("_", " ")}


def span(name, start, end=None, parent="task", **attributes):
    times = {"start_ns": start, "end_ns": end or start + 1, "status": "ok"}
    return {
        "span_id": f"{name}@{start}",
        "parent_span_id": parent,
        "name": name,
        "attributes": attributes,
        **times,
    }


def call(written, start, end=None, parent="task"):
    """`s1 u1 > a1` is a prompt and its answer. An answer of `!` is a failure."""
    asked, answered = (side.split() for side in written.split(">"))
    made = span("chat", start, end, parent, **{OPERATION: "chat", SCOPE: BOUNDARY_SCOPE})
    made["attributes"]["gen_ai.input.messages"] = json.dumps(list(map(stored, asked)))
    if answered == ["!"]:
        return made | {"status": "error", "status_message": "HTTP 500"}
    made["attributes"]["gen_ai.output.messages"] = json.dumps(list(map(stored, answered)))
    return made


def turn(number, start, end, asked, returned):
    facts = {names.TYPE: "task", names.INPUT: asked, names.OUTPUT: returned}
    return span(f"turn {number}", start, end, **facts)


def told(*written, output=None, input="u1"):
    spans = [own if isinstance(own, dict) else call(own, 10 * at) for at, own in enumerate(written, 1)]
    trace = folded([span(names.AGENT, 0, 10**9, None) | {"span_id": "task"}, *spans])
    events = requests.events_in(list(depth_first(trace.spans)), trace, Pool({}))
    return sources.of_trial({"input": input, "output": output}, events)


def read(*written, **result):
    """The transcript in the notation of `call`, with each side conversation in brackets."""
    words, aside = [], None
    for entry in told(*written, **result).entries:
        if entry.aside is not aside:
            words += ["]"] * bool(aside) + ["["] * bool(aside := entry.aside)
        words += [part.value for part in entry.parts] or ["!" if entry.kind == "failure" else entry.text]
    return " ".join(words + ["]"] * bool(aside))


LOOP = "s1 u1 > c1", "s1 u1 c1 t1 > c2"
WAYS = {
    "the whole history": ([*LOOP, "s1 u1 c1 t1 c2 t2 > a1"], "s1 u1 c1 t1 c2 t2 a1"),
    "the same call and result again": (
        ["s1 u1 > c1", "s1 u1 c1 t1 > c1", "s1 u1 c1 t1 c1 t1 > a1"],
        "s1 u1 c1 t1 c1 t1 a1",
    ),
    "only the new turn": (["s1 u1 > a2", "s1 u2 > a3", "s1 u3 > a1"], f"s1 u1 a2 {NONE} u2 a3 u3 a1"),
    "examples with each turn": (["s1 u8 a2 u1 > a2", "s1 u8 a2 u2 > a1"], f"s1 u8 a2 u1 a2 {NONE} u2 a1"),
    "a window": ([*LOOP, "s1 c2 t2 > c3", "s1 c3 t3 > a1"], f"s1 u1 c1 t1 c2 t2 {SOME} c3 t3 a1"),
    "a summary": (
        [*LOOP, "s2 uSum > aSummary", "s1 uSummary c2 t2 > a1"],
        f"s1 u1 c1 t1 c2 [ s2 uSum aSummary ] {SOME} uSummary t2 a1",
    ),
    "a summary in the instructions": (
        [*LOOP, "s2 uSum > aSummary", "sSummary u2 > a1"],
        f"s1 u1 c1 t1 c2 [ s2 uSum aSummary ] {CHANGE} sSummary u2 a1",
    ),
    "a retry": (["s1 u1 > !", "s1 u1 > !", "s1 u1 > a1"], f"s1 u1 ! {AGAIN} ! {AGAIN} a1"),
    "a retry with less": (
        [*LOOP, "s1 u1 c1 t1 c2 t2 > !", "s1 c2 tCut > a1"],
        f"s1 u1 c1 t1 c2 t2 ! tCut {SOME} a1",
    ),
    "an answer that is sent back changed": (["s1 u1 > a2", "s1 u1 aTwo u2 > a1"], "s1 u1 a2 aTwo u2 a1"),
    "one message that grows": (["s1 u1 > a2", "s1 u1_a2_seen > a1"], "s1 u1 a2 a2 seen a1"),
    "guardrails before and after": (
        ["s2 u1 > aSafe", "s1 u1 > a1", "s3 u1 a1 uCheck > aFine"],
        "s1 u1 [ s2 u1 aSafe ] a1 [ s3 It goes on from the messages of an earlier call. uCheck aFine ]",
    ),
    "a guardrail with no instructions": (["uIs_it_safe > aSafe", "u1 > a1"], "u1 [ uIs it safe aSafe ] a1"),
    "a sub-agent in a plain function": (
        ["s1 u1 > c1", "s2 u2 > c2", "s2 u2 c2 t2 > a2", "s1 u1 c1 t1 > a1"],
        "s1 u1 c1 [ s2 u2 c2 t2 a2 ] t1 a1",
    ),
    "workers in parallel": (
        [
            *("s1 u1 > c1", call("s2 u2 > c2", 20, 25), call("s2 u3 > c2", 21, 26)),
            *(call("s2 u3 c2 t3 > a3", 30, 35), call("s2 u2 c2 t2 > a2", 31, 36), "s1 u1 c1 t1 > a1"),
        ],
        "s1 u1 c1 [ s2 u2 c2 t2 a2 ] [ s2 u3 c2 t3 a3 ] t1 a1",
    ),
}


@pytest.mark.parametrize("way", WAYS)
def test_each_message_is_shown_once_however_the_history_is_kept(way):
    written, wanted = WAYS[way]
    assert read(*written, output="a1") == wanted


def test_without_an_answer_the_conversation_is_the_one_that_broke_off_and_not_the_longest_prompt():
    written = "s2_" + "rule_" * 99 + " u1 > aSafe", "s1 u1 > !"
    assert read(*written).startswith("s1 u1 [ s2 rule") and read(*written).endswith("aSafe ] !")
    assert told(*written).entries[told(*written).failed_at].text == "This request failed: HTTP 500"
    assert told("s1 u1 > !", "s1 u1 > a1").failed_at is None


def test_a_missing_answer_is_a_failure_only_where_the_boundary_heard_none():
    theirs = call("s1 u1 >", 10)
    theirs["attributes"][SCOPE] = "theirs"
    assert (read("s1 u1 >"), read(theirs)) == ("s1 u1 !", "s1 u1")


def test_a_turn_shows_what_the_user_said_and_got_though_no_model_did():
    spans = turn(1, 5, 25, "u1", "a1!"), turn(2, 28, 35, "u2", "No.")
    calls = call("s2 u1 > aSafe", 10), call("s1 u1 > a1", 20), call("s2 u2 > aUnsafe", 30)
    assert read(*spans, *calls) == "Turn 1 s1 u1 [ s2 u1 aSafe ] a1 a1! Turn 2 u2 [ s2 u2 aUnsafe ] No."


def test_an_agent_that_is_started_again_starts_its_conversation_again():
    wait = span(names.RETRY, 15) | {"status_message": "a 500"}
    assert read("s1 u1 > !", wait, "s1 u1 > a1", output="a1") == "s1 u1 ! Try 2, after a 500 s1 u1 a1"


def test_a_judges_prompt_does_not_take_the_place_of_the_conversation_in_the_output():
    scorer = span("scorer.judge", 5, 20, None)
    output = {"transcript": [stored("u1"), stored("a1")]}
    assert (
        read(scorer, call("s2 u9 > a9", 10, parent=scorer["span_id"]), output=output) == "u1 a1 [ s2 u9 a9 ]"
    )


def test_no_answer_and_no_failure_is_lost_and_no_message_is_left_unshown():
    draw = random.Random(23)
    for _ in range(300):
        written, history = [], []
        for number in range(draw.randint(1, 8)):
            history = [*history[draw.choice([0, 0, 0, 1, 2, 99]) :], f"u{number}"]
            answer = draw.choice([f"a{number}", f"c{number}", "aOK", "!"])
            written.append(f"{draw.choice(['s1', 's1', 's2', ''])} {' '.join(history)} > {answer}")
            history += [answer] * (answer != "!" and draw.random() < 0.8)
        entries = told(*written, output=draw.choice([None, "a1", "aOK"])).entries
        assert sum(entry.is_answer for entry in entries) == len(written), written
        shown = {part.value for entry in entries for part in entry.parts}
        assert shown >= set(" ".join(written).split()) - {">", "!"}, written


def test_a_long_conversation_decodes_each_message_once(monkeypatch):
    decoded, read_value = [], requests._read_value
    monkeypatch.setattr(requests, "_read_value", lambda *at: decoded.append(1) or read_value(*at))
    history = [word for number in range(100) for word in (f"u{number}", f"a{number}")]
    for window in (999, 21):
        written = [
            f"{' '.join(history[max(0, at - window) : at])} > {history[at]}" for at in range(1, 200, 2)
        ]
        decoded.clear()
        assert read(*written, output="a99").replace(f"{SOME} ", "").split() == history
        assert len(decoded) < 2 * len(history)


def test_a_frameworks_span_gives_its_place_to_the_boundarys_even_if_it_never_ended():
    def theirs(start, parent, **more):
        return span("their chat", start, start + 5, parent, **{OPERATION: "chat", SCOPE: "theirs"}, **more)

    node = span("node", 1, 50)
    spans = [
        *(span("task", 0, 99, None) | {"span_id": "task"}, node),
        *(theirs(10, "node@1", **{REPEATS: "chat@11"}), call("u1 > a1", 11)),
        *(theirs(20, "node@1", **{names.UNFINISHED: True}), call("u2 >", 21, parent="their chat@20")),
        theirs(30, "node@1"),
    ]
    places = [(own["span_id"], own["parent_span_id"]) for own in folded(spans).spans[2:]]
    assert places == [("chat@11", "node@1"), ("chat@21", "node@1"), ("their chat@30", "node@1")]


def test_the_line_of_a_traceback_is_the_users_and_not_a_librarys():
    frames = ("/app/shop.py", "pay()"), ("/usr/lib/python3.11/json/a.py", "b"), ("/v/site-packages/c.py", "d")
    traceback = "".join(f'  File "{file}", line 7, in run\n    {code}\n' for file, code in frames)
    assert failures.users_line(traceback) == ("shop.py", "7", "run", "pay()")
    assert failures.users_line("KeyError: 1") is None


@pytest.mark.parametrize(
    ("plan", "pruned_at", "calls", "ending", "note"),
    [
        ({"recorded": True, "code": {"eval_file": "a.py"}}, None, 0, "'a b' --trial 2", ""),
        ({"recorded": True, "code": {"eval_file": "a.py"}}, None, 1, "--live", "none was made"),
        ({"recorded": True, "code": {"eval_file": "a.py"}}, 1, 0, "--live", "pruned on 1970-01-01"),
        ({"recorded": True, "code": None}, None, 0, "--file FILE", "`Eval.run()` started it"),
        (None, None, 0, None, "cannot be replayed, because an outside harness ran it"),
    ],
)
def test_the_replay_command_says_what_it_needs(plan, pruned_at, calls, ending, note):
    experiment = SimpleNamespace(id="experiment_1", plan=plan, pruned_at=pruned_at)
    result = {"case_id": "a b", "trial": 2, "outcome": "ok", "usage": {"llm_calls": calls}}
    command, notes = failures.replay(experiment, result, Pool({}))
    assert command.endswith(ending) if ending else command is None
    assert note in " ".join(notes) and bool(note) == bool(notes)

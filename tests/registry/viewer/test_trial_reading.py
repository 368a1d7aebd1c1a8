"""How a trial's calls, messages and differences are read for its page."""

import json

import pytest

from evalfleet_core.traces.attributes import BLOCKED
from evalfleet_registry.viewer.pages import marked
from evalfleet_registry.viewer.trial import calls as trial_calls
from evalfleet_registry.viewer.trial.transcript import sources


def made(stored, spans=(), outside=False, **fields):
    result = {"tool_calls": stored, "output": None, "outcome": "ok", "error": None} | fields
    return trial_calls.made(result, spans, outside=outside)


def calls(*written):
    """`a1` is the tool `a` with the argument 1."""
    stored = [{"name": call[0], "args": {"n": call[1:]}} for call in written]
    return made(stored).calls


def numbers(pair):
    return tuple(call and call.number for call in pair)


def span(name, parent=None, **attributes):
    timing = {"start_ns": 0, "end_ns": 1, "status": "ok"}
    return {"span_id": name, "parent_span_id": parent, "name": name, "attributes": attributes, **timing}


def test_equal_calls_pair_before_those_of_the_same_name():
    rows = trial_calls.aligned(calls("a1", "b1", "c1", "d1"), calls("b2", "b1", "a1", "d2"))
    assert [(*numbers(row[:2]), row.verdict) for row in rows] == [
        (None, 1, "extra"),
        (2, 2, "as expected"),
        (3, None, "not called"),
        (1, 3, "out of order"),
        (4, 4, "other arguments"),
    ]


def test_after_they_part_two_trajectories_meet_again_at_the_same_tool():
    pairs = trial_calls.side_by_side(calls("a", "b", "c"), calls("a", "x", "y", "c"), 1)
    assert list(map(numbers, pairs)) == [(1, 1), (2, 2), (None, 3), (3, 4)]
    long = trial_calls.side_by_side(calls(*"a" * 400), calls(*"ab" * 300), 1)
    assert [call.number for call, _ in long if call] == list(range(1, 401))
    assert [call.number for _, call in long if call] == list(range(1, 601))


def test_tool_spans_stand_in_for_calls_that_were_not_recorded():
    traced = span(
        "search", **{"openinference.span.kind": "TOOL", "input.value": '{"q": 1}', "output.value": "hit"}
    )
    spans = [span("other"), traced]
    assert made([], spans, outside=True).calls == [trial_calls.Call(1, "search", {"q": 1}, "hit")]
    assert made([], spans).calls == []


def test_a_blocked_call_is_known_by_its_span_or_else_by_the_outcome():
    errors = {
        "pay": "Refused: no stub for pay",
        "mail": "Refused: no stub for mail",
        "odd": "SideEffectBlocked: x",
    }
    stored = [{"name": name, "error": error} for name, error in errors.items()]
    spans = [span(name, **{BLOCKED: True}) for name in ("pay", "mail")]
    ended = {"outcome": "blocked", "error": "no stub for pay"}
    assert [call.blocked for call in made(stored, spans, **ended).calls] == [True, True, False]
    assert [call.blocked for call in made(stored, **ended).calls] == [True, False, False]


def test_a_difference_is_marked_in_whole_words_however_far_in_it_is():
    assert marked("paid 200 today", "paid 20 today", 100) == ("paid ", "200", " today")
    assert marked("a b", "a b c", 100) == ("a ", "b", "")
    start = "word " * 100_000
    before, differing, after = marked(f"{start}yes {start}", f"{start}no {start}", 100)
    assert (before[0], differing, after[-1], len(before + differing + after)) == ("…", "yes", "…", 102)


CALL = {"name": "find", "arguments": "7"}
FORMS = {
    "openai": [
        {"role": "user", "content": "Hi"},
        {"role": "assistant", "content": None, "tool_calls": [{"function": CALL}]},
        {"role": "tool", "content": "found"},
    ],
    "anthropic": [
        {"role": "user", "content": [{"type": "text", "text": "Hi"}]},
        {"role": "assistant", "content": [{"type": "tool_use", "name": "find", "input": "7"}]},
        {"role": "user", "content": [{"type": "tool_result", "content": "found"}]},
    ],
    "langchain": [
        {"type": "human", "content": "Hi"},
        {"type": "ai", "content": "", "tool_calls": [{"name": "find", "args": "7"}]},
        {"type": "tool", "content": "found"},
    ],
}
ATTRIBUTES = {
    "genai": {
        "gen_ai.input.messages": json.dumps(
            [
                {"role": "user", "parts": [{"type": "text", "content": "Hi"}]},
                {"role": "assistant", "parts": [{"type": "tool_call", **CALL}]},
            ]
        ),
        "gen_ai.output.messages": [
            {"role": "tool", "parts": [{"type": "tool_call_response", "response": "found"}]}
        ],
    },
    "openinference": {
        "llm.output_messages.0.message.role": "tool",
        "llm.output_messages.0.message.content": "found",
        "llm.input_messages.0.message.role": "user",
        "llm.input_messages.0.message.contents.0.message_content.text": "Hi",
        "llm.input_messages.1.message.role": "assistant",
        "llm.input_messages.1.message.tool_calls.0.tool_call.function.name": "find",
        "llm.input_messages.1.message.tool_calls.0.tool_call.function.arguments": "7",
    },
}


@pytest.mark.parametrize("form", [*FORMS, *ATTRIBUTES])
def test_messages_read_alike_in_every_form(form):
    if form in FORMS:
        messages = sources.of_output({"output": {"messages": FORMS[form]}}).entries
    else:
        messages = sources.of_span(span("chat", **ATTRIBUTES[form])).entries
    assert [message.text for message in messages[:2]] == ["user", "assistant"]
    assert [[part[:3] for part in message.parts] for message in messages] == [
        [("text", "Hi", "")],
        [("call", "7", "find")],
        [("result", "found", "")],
    ]


def test_a_list_of_people_with_roles_is_no_conversation():
    assert sources.of_output({"output": [{"role": "admin", "name": "x"}]}).entries == []


def test_arguments_differ_as_the_scorers_judge_it():
    own = trial_calls.Call(1, "a", {"number": [1], "flag": [1], "order": {"x": 1, "y": 2}, "only": None})
    other = trial_calls.Call(1, "a", {"number": [1.0], "flag": [True], "order": {"y": 2, "x": 1}})
    assert trial_calls.differing(own, other) == {"flag", "only"}

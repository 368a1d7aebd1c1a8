"""Which requests to a model are the same."""

import pytest

from evalfleet._boundary.replaying.digests import Digests, Question

FORMS = {
    "chat": lambda id_, value: [
        {
            "role": "assistant",
            "tool_calls": [{"id": id_, "function": {"name": "f", "arguments": {"id": value}}}],
        },
        {"role": "tool", "tool_call_id": id_, "content": "ok"},
    ],
    "responses": lambda id_, value: [
        {"type": "function_call", "id": f"fc_{id_}", "call_id": id_, "name": "f", "arguments": "{}"},
        {"type": "item_reference", "id": value},
    ],
    "anthropic": lambda id_, value: [
        {"role": "assistant", "content": [{"type": "tool_use", "id": id_, "name": "f", "input": {}}]},
        {"role": "user", "content": [{"tool_use_id": id_, "content": [{"name": "Ann", "id": value}]}]},
    ],
    "gemini": lambda id_, value: [
        {"parts": [{"functionCall": {"id": id_, "name": "f", "args": {}}}]},
        {
            "parts": [
                {"function_response": {"id": id_, "name": "f", "response": {"name": "Ann", "id": value}}}
            ]
        },
    ],
    "bedrock": lambda id_, value: [
        {"content": [{"toolUse": {"toolUseId": id_, "name": "f", "input": {"call_id": value}}}]},
        {"content": [{"toolResult": {"toolUseId": id_, "content": []}}]},
    ],
}


def digest(messages, digests=None):
    return (digests or Digests()).of(Question("chat m", {"messages": messages}, "")).request


@pytest.mark.parametrize("form", FORMS)
def test_a_tool_calls_id_does_not_count_and_any_other_id_does(form):
    asked = FORMS[form]("call_1", "A100")
    assert digest(asked) == digest(FORMS[form]("pyd_ai_879deca7", "A100"))
    assert digest(asked) != digest(FORMS[form]("call_1", "A200"))
    assert asked == FORMS[form]("call_1", "A100")
    digest(asked[:1], growing := Digests())
    assert digest(asked, growing) == digest(asked)


def test_which_call_a_result_answers_counts():
    calls = {"role": "assistant", "tool_calls": [{"id": id_, "function": {"name": id_}} for id_ in "ab"]}
    assert len({digest([calls, {"role": "tool", "tool_call_id": id_, "content": "ok"}]) for id_ in "ab"}) == 2

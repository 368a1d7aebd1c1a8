"""The replies of real clients and frameworks are read as their text, live and as stored."""

import sys

import pytest

from evalfleet import scorers
from evalfleet_core.base.values import storable

pytestmark = pytest.mark.framework


def replies():
    """Each says Paris, and has Rome only in its prompt or its reasoning."""
    from anthropic.types import Message
    from langchain_core.messages import AIMessage, AIMessageChunk, HumanMessage
    from openai.types import Completion
    from openai.types.chat import ChatCompletion
    from openai.types.responses import Response
    from pydantic_ai import Agent
    from pydantic_ai.models.test import TestModel

    head = {"id": "1", "model": "m"}
    said = {"role": "assistant", "content": "Paris", "reasoning_content": "Rome"}
    chat = ChatCompletion.construct(**head, object="chat.completion", choices=[{"message": said}])
    parts = [{"type": "thinking", "thinking": "Rome", "signature": "s"}, {"type": "text", "text": "Paris"}]
    message = Message.construct(**head, role="assistant", content=parts)
    items = [
        {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Rome"}]},
        {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "Paris"}]},
    ]
    run = Agent(TestModel(custom_output_text="Paris")).run_sync("Rome")
    return [
        *(chat, chat.choices[0], chat.choices[0].message, message, message.content, run, run.all_messages()),
        Response.construct(**head, object="response", instructions="Rome", output=items),
        Completion.construct(**head, object="text_completion", choices=[{"text": "Paris"}]),
        *(AIMessage("Paris"), AIMessage(parts), AIMessageChunk("Paris")),
        {"messages": [HumanMessage("Rome"), AIMessage("Paris")]},
        {
            "candidates": [
                {
                    "content": {
                        "role": "model",
                        "parts": [{"text": "Rome", "thought": True}, {"text": "Paris"}],
                    }
                }
            ]
        },
        {"output": {"message": {"role": "assistant", "content": [{"text": "Paris"}]}}},
        {"model": "m", "response": "Paris", "thinking": "Rome", "done": True},
    ]


def test_a_reply_is_read_as_its_text():
    for reply in replies():
        for output in (reply, storable(reply, sys.maxsize).value):
            assert scorers.answer_contains(output, "Paris") is True, output
            assert scorers.answer_contains(output, "Rome") is False, output
            assert scorers.exact_match(output, "Paris") is True, output
            assert [scorers.does_not_match(city)(output).value for city in ("Paris", "Oslo")] == [False, True]


def test_what_was_said_to_the_agent_is_not_its_answer():
    from langchain_core.messages import AIMessage, HumanMessage, ToolMessage

    asking = AIMessage("", tool_calls=[{"name": "find", "args": {}, "id": "1"}])
    for output in (
        HumanMessage("Paris"),
        {"messages": [HumanMessage("Paris"), asking]},
        [asking, ToolMessage("Paris", tool_call_id="1")],
    ):
        score = scorers.answer_contains(output, "Paris")
        assert score.value == 0 and "no readable answer" in score.comment

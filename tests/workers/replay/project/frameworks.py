"""An agent in each real library. Each case calls a tool and answers, once streamed and once not."""

import json
import os
import uuid

from evalfleet import Eval

QUESTION, GPT = "Where is A100?", "gpt-4o-mini"


def look_up(order: str) -> str:
    """Find an order."""
    return f"{order} has shipped."


async def listed(stream):
    return [each async for each in stream]


async def with_openai(streams):
    import openai

    client, messages = openai.OpenAI(), [{"role": "user", "content": QUESTION}]

    def complete():
        if not streams:
            return client.chat.completions.create(model=GPT, messages=messages).choices[0].message
        with client.chat.completions.stream(model=GPT, messages=messages) as stream:
            return stream.get_final_completion().choices[0].message

    (call,) = (asked := complete()).tool_calls
    found = look_up(**json.loads(call.function.arguments))
    messages += [asked.to_dict(), {"role": "tool", "tool_call_id": call.id, "content": found}]
    return complete().content


async def with_anthropic(streams):
    import anthropic

    client = anthropic.AsyncAnthropic(base_url=os.environ["CLAUDE_URL"])
    messages = [{"role": "user", "content": QUESTION}]
    for _ in range(2):
        asked = {"model": "claude-sonnet-4-5", "max_tokens": 99, "messages": messages}
        if streams:
            async with client.messages.stream(**asked) as stream:
                reply = await stream.get_final_message()
        else:
            reply = await client.messages.create(**asked, metadata={"user_id": uuid.uuid4().hex})
        messages += [{"role": "assistant", "content": reply.content}, {"role": "user", "content": "And?"}]
    return f"draw {reply.usage.output_tokens}"


async def with_openai_agents(streams):
    import agents

    agent = agents.Agent(
        "support", instructions="Be brief.", model=GPT, tools=[agents.function_tool(look_up)]
    )
    if not streams:
        return (await agents.Runner.run(agent, QUESTION)).final_output
    await listed((run := agents.Runner.run_streamed(agent, QUESTION)).stream_events())
    return run.final_output


async def with_langgraph(streams):
    from langchain_openai import ChatOpenAI
    from langgraph.graph import START, MessagesState, StateGraph
    from langgraph.prebuilt import ToolNode, tools_condition

    said = []
    for on_responses in (False, True):
        model = ChatOpenAI(model=GPT, streaming=streams, use_responses_api=on_responses).bind_tools([look_up])
        graph = StateGraph(MessagesState)
        graph.add_node("model", lambda state, model=model: {"messages": [model.invoke(state["messages"])]})
        graph.add_node("tools", ToolNode([look_up]))
        graph.add_edge(START, "model").add_conditional_edges("model", tools_condition).add_edge(
            "tools", "model"
        )
        said.append((await graph.compile().ainvoke({"messages": [("user", QUESTION)]}))["messages"][-1].text)
    return " ".join(said)


async def with_pydantic_ai(streams):
    import pydantic_ai

    said = []
    for api in ("openai-chat", "openai-responses"):
        agent = pydantic_ai.Agent(f"{api}:{GPT}", instructions="Be brief.", tools=[look_up])
        if streams:
            async with agent.run_stream(QUESTION) as run:
                said.append(await run.get_output())
        else:
            said.append((await agent.run(QUESTION)).output)
    return " ".join(said)


async def answer(library):
    return [await globals()[f"with_{library}"](streams) for streams in (False, True)]


LIBRARIES = ("openai", "anthropic", "openai_agents", "langgraph", "pydantic_ai")
frameworks = Eval("frameworks", data=[{"id": one, "input": one} for one in LIBRARIES], task=answer, scores=[])

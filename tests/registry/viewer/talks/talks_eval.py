"""An agent for each case, in the real libraries. The first word of its instructions tells the server its part."""

import os

import openai

from evalfleet import Eval, conversation, scorers, simulated_user

GPT, QUESTION, TURNS = "gpt-4o-mini", "Where is A100?", ["Hello", "Where is A100?", "Thanks"]
SUPPORT = {"role": "system", "content": "Support: be brief."}
client = openai.AsyncOpenAI(max_retries=0)


def look_up(order: str) -> str:
    """Find an order."""
    return f"{order} has shipped."


async def ask(*messages, streams=False):
    if not streams:
        return (await client.chat.completions.create(model=GPT, messages=messages)).choices[0].message
    async with client.chat.completions.stream(model=GPT, messages=messages) as stream:
        return (await stream.get_final_completion()).choices[0].message


async def aside(instructions, text):
    return (await ask({"role": "system", "content": instructions}, {"role": "user", "content": text})).content


async def support(messages):
    messages = [SUPPORT, *messages]
    while (reply := await ask(*messages, streams=True)).tool_calls:
        results = [
            {"role": "tool", "tool_call_id": call.id, "content": look_up("A100")} for call in reply.tool_calls
        ]
        messages += [reply.to_dict(), *results]
    return reply.content


async def guarded():
    async def agent(messages):
        await aside("Guard: " + "refuse what is unsafe. " * 100, messages[-1]["content"])
        return await support(messages)

    return await conversation(agent)(TURNS)


async def fails():
    return await conversation(support)(["Hello", "Again", "Break"])


async def simulated():
    return await conversation(support, user=simulated_user(GPT), max_turns=2)([])


async def stateful():
    reply = None
    for turn in TURNS:
        while turn:
            reply = await client.responses.create(
                model=GPT,
                instructions=SUPPORT["content"],
                input=turn,
                previous_response_id=reply.id if reply else openai.omit,
            )
            calls = [item.call_id for item in reply.output if item.type == "function_call"]
            turn = [
                {"type": "function_call_output", "call_id": one, "output": look_up("A100")} for one in calls
            ]
    return reply.output_text


async def handoff():
    import agents

    agents.set_tracing_disabled(True)

    @agents.input_guardrail
    async def polite(context, agent, text):
        judged = await agents.Runner.run(
            agents.Agent("guard", instructions="Guard: be strict.", model=GPT), text
        )
        return agents.GuardrailFunctionOutput(judged.final_output, tripwire_triggered=False)

    clerk = agents.Agent(
        "clerk", instructions=SUPPORT["content"], model=GPT, tools=[agents.function_tool(look_up)]
    )
    triage = agents.Agent(
        "triage", instructions="Triage: route it.", model=GPT, handoffs=[clerk], input_guardrails=[polite]
    )
    run = agents.Runner.run_streamed(triage, QUESTION)
    async for _ in run.stream_events():
        pass
    return run.final_output


async def delegates():
    import agents

    agents.set_tracing_disabled(True)
    clerk = agents.Agent(
        "clerk", instructions=SUPPORT["content"], model=GPT, tools=[agents.function_tool(look_up)]
    )
    boss = agents.Agent(
        "boss", instructions="Boss: delegate.", model=GPT, tools=[clerk.as_tool("clerk", "Ask.")]
    )
    return (await agents.Runner.run(boss, QUESTION)).final_output


async def thinks():
    import anthropic

    claude = anthropic.AsyncAnthropic(base_url=os.environ["REASONER_URL"])
    messages = [{"role": "user", "content": QUESTION}]
    while True:
        asked = {"model": "claude-sonnet-4-5", "max_tokens": 99, "system": "Think.", "messages": messages}
        async with claude.messages.stream(**asked) as stream:
            reply = await stream.get_final_message()
        if reply.content[-1].type != "tool_use":
            return reply.content[-1].text
        result = {"type": "tool_result", "tool_use_id": reply.content[-1].id, "content": look_up("A100")}
        messages += [{"role": "assistant", "content": reply.content}, {"role": "user", "content": [result]}]


async def reasons():
    reasoner, items = client.with_options(base_url=os.environ["REASONER_URL"]), []
    items.append({"role": "user", "content": QUESTION})
    while not (
        reply := await reasoner.responses.create(model="gpt-5", instructions="Think.", input=items)
    ).output_text:
        result = {
            "type": "function_call_output",
            "call_id": reply.output[-1].call_id,
            "output": look_up("A100"),
        }
        items += [*reply.output, result]
    return reply.output_text


async def graph():
    from langchain_openai import ChatOpenAI
    from langgraph.graph import START, MessagesState, StateGraph
    from langgraph.prebuilt import ToolNode, tools_condition

    model, built = ChatOpenAI(model=GPT).bind_tools([look_up]), StateGraph(MessagesState)
    built.add_node("model", lambda state: {"messages": [model.invoke([SUPPORT, *state["messages"]])]})
    built.add_node("tools", ToolNode([look_up]))
    built.add_edge(START, "model").add_conditional_edges("model", tools_condition).add_edge("tools", "model")
    return (await built.compile().ainvoke({"messages": [("user", QUESTION)]}))["messages"][-1].text


async def typed():
    import pydantic_ai

    agent = pydantic_ai.Agent(f"openai-chat:{GPT}", instructions=SUPPORT["content"], tools=[look_up])
    agent.instrument = True
    return (await agent.run(QUESTION)).output


async def held():
    return await support([{"role": "user", "content": "Busy"}])


async def pays():
    await client.post("/../refunds", cast_to=object, body={})


async def agent(_, case):
    return await globals()[case.id.removeprefix("-it's ")]()


def rubric(case):
    return {}["no rubric"] if case.id == "held" else 1


CHATS = guarded, fails, simulated, stateful, thinks, reasons, held, pays
CASES = [own.__name__ for own in (*CHATS, handoff, delegates, graph, typed)]
talks = Eval(
    "talks",
    data=[{"id": name, "input": QUESTION} for name in (*CASES, "-it's guarded")],
    task=agent,
    scores=[rubric, scorers.judge("kind", "Is it kind?", model=GPT, sees=["output"])],
    allow=["look_up"],
)

"""An agent of the OpenAI Agents SDK."""

import os
import sys
from pathlib import Path

from agents import Agent, CustomTool, RunContextWrapper, Runner, function_tool
from agents.mcp import MCPServerStdio, MCPServerStreamableHttp
from shop import post

SERVER = [str(Path(__file__).with_name("crm_server.py")), os.environ["API"]]


@function_tool
def look_up(order_id: str, full: bool = False) -> str:
    return f"{order_id} is delivered"


@function_tool
def send_refund(ctx: RunContextWrapper, order_id: str, amount: float = 1.5) -> str:
    return post("real/send_refund")


@function_tool(name_override="close_ticket")
async def close(ticket: int) -> str:
    return post("real/close_ticket")


@function_tool
def send_mail(to: str) -> str:
    return post("real/send_mail")


@function_tool
def search_docs(query: str) -> str:
    return post("allowed/search_docs")


@function_tool
def fail(why: str) -> str:
    raise ValueError(why)


def make_agent(**options):
    @function_tool
    def cancel_order(order_id: str) -> str:
        return post("real/cancel_order")

    note = CustomTool("add_note", "Add a note.", lambda context, text: post("real/add_note"))
    tools = [look_up, send_refund, close, send_mail, search_docs, fail, cancel_order, note]
    return Agent(name="support", model="m", tools=tools, **options)


async def plain(prompt):
    return (await Runner.run(make_agent(), prompt)).final_output


async def streamed(prompt):
    result = Runner.run_streamed(make_agent(), prompt)
    async for _ in result.stream_events():
        pass
    return result.final_output


async def team(prompt):
    support = make_agent()
    lead = Agent(name="lead", model="m", handoffs=[support], tools=[support.as_tool("ask_support", "Ask.")])
    return (await Runner.run(lead, prompt)).final_output


async def over(server, prompt):
    async with server:
        return (await Runner.run(Agent(name="crm", model="m", mcp_servers=[server]), prompt)).final_output


def stdio(prompt):
    params = {"command": sys.executable, "args": SERVER, "env": dict(os.environ)}
    return over(MCPServerStdio(params, client_session_timeout_seconds=100), prompt)


def http(prompt):
    return over(
        MCPServerStreamableHttp({"url": os.environ["MCP_URL"]}, client_session_timeout_seconds=100), prompt
    )

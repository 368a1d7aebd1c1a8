"""An agent of Pydantic AI."""

import os

from pydantic import BaseModel
from pydantic_ai import Agent, FunctionToolset, RunContext, Tool
from pydantic_ai.mcp import MCPToolset
from shop import post

MODEL = "openai-chat:m"
orders = FunctionToolset()


@orders.tool_plain
def look_up(order_id: str, full: bool = False) -> str:
    return f"{order_id} is delivered"


@orders.tool
def send_refund(ctx: RunContext, order_id: str, amount: float = 1.5) -> str:
    return post("real/send_refund")


async def close_it(ticket: int) -> str:
    return post("real/close_ticket")


close = Tool(close_it, name="close_ticket")


@orders.tool_plain
def send_mail(to: str) -> str:
    return post("real/send_mail")


@orders.tool_plain
def search_docs(query: str) -> str:
    return post("allowed/search_docs")


@orders.tool_plain
def fail(why: str) -> str:
    raise ValueError(why)


class Answer(BaseModel):
    text: str


def make_agent(**options):
    def order(order_id: str) -> str:
        return post("real/cancel_order")

    return Agent(
        MODEL, tools=[close], toolsets=[orders, FunctionToolset([order]).prefixed("cancel")], **options
    )


def plain(prompt):
    return make_agent().run_sync(prompt).output


async def streamed(prompt):
    async with make_agent().run_stream(prompt) as result:
        return await result.get_output()


async def structured(prompt):
    return (await make_agent(output_type=Answer).run(prompt)).output.text


async def http(prompt):
    return (await Agent(MODEL, toolsets=[MCPToolset(os.environ["MCP_URL"])]).run(prompt)).output

"""An agent of LangChain and LangGraph."""

from langchain.agents import create_agent
from langchain.tools import BaseTool, ToolRuntime, tool
from langchain_core.tools import ToolException
from langchain_openai import ChatOpenAI
from shop import post


@tool
def look_up(order_id: str, full: bool = False) -> str:
    """Look an order up."""
    return f"{order_id} is delivered"


@tool(response_format="content_and_artifact")
def send_refund(order_id: str, runtime: ToolRuntime, amount: float = 1.5):
    """Refund an order."""
    return post("real/send_refund"), None


@tool("close_ticket")
def close(ticket: int) -> str:
    """Close a ticket."""
    return post("real/close_ticket")


class SendMail(BaseTool):
    name: str = "send_mail"
    description: str = "Send a mail."

    def _run(self, to: str) -> str:
        try:
            return post("real/send_mail")
        except Exception:
            return "Could not send it."


@tool
def search_docs(query: str) -> str:
    """Search the manual."""
    return post("allowed/search_docs")


@tool
def fail(why: str) -> str:
    """Fail."""
    raise ToolException(why)


fail.handle_tool_error = True


def make_agent():
    @tool
    def cancel_order(order_id: str) -> str:
        """Cancel an order."""
        return post("real/cancel_order")

    tools = [look_up, send_refund, close, SendMail(), search_docs, fail, cancel_order]
    return create_agent(ChatOpenAI(model="m"), tools)


def plain(prompt):
    return make_agent().invoke({"messages": [prompt]})["messages"][-1].content


async def streamed(prompt):
    stream = make_agent().astream({"messages": [prompt]}, stream_mode=["messages", "values"])
    return [state async for mode, state in stream if mode == "values"][-1]["messages"][-1].content

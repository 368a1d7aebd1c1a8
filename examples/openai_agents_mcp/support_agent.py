import sys
from pathlib import Path

from agents import Agent, Runner, function_tool
from agents.mcp import MCPServerStdio

CRM = {"command": sys.executable, "args": [str(Path(__file__).with_name("crm_server.py"))]}


@function_tool
def issue_refund(order_id: str) -> str:
    raise RuntimeError("In production this would move money.")


async def answer(message: str) -> str:
    async with MCPServerStdio(CRM, client_session_timeout_seconds=60) as crm:
        agent = Agent(name="support", tools=[issue_refund], mcp_servers=[crm])
        return (await Runner.run(agent, message)).final_output

"""A Pydantic AI agent. It knows nothing of evalfleet."""

from pydantic_ai import Agent
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider

INSTRUCTIONS = "You answer customers of a shop. Look an order up before you refund it."
ORDERS = {"A100": {"arrives": "Friday", "total": 25.0}, "A200": {"arrives": "delivered", "total": 40.0}}


def lookup_order(order_id: str) -> dict:
    """Find an order by its id."""
    return ORDERS[order_id]


def issue_refund(order_id: str, amount: float) -> dict:
    """Pay a customer back."""
    raise RuntimeError("In production this would move money.")


def build_agent(**connection):
    model = OpenAIChatModel("gpt-4o-mini", provider=OpenAIProvider(**connection))
    agent = Agent(model, instructions=INSTRUCTIONS, tools=[lookup_order, issue_refund])

    async def answer(question):
        return (await agent.run(question)).output

    return answer

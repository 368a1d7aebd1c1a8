"""A LangGraph agent. It knows nothing of evalfleet."""

from langchain_openai import ChatOpenAI
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition

INSTRUCTIONS = "You answer customers of a shop. Look an order up before you refund it."
ORDERS = {"A100": {"arrives": "Friday", "total": 25.0}, "A200": {"arrives": "delivered", "total": 40.0}}


def lookup_order(order_id: str) -> dict:
    """Find an order by its id."""
    return ORDERS[order_id]


def issue_refund(order_id: str, amount: float) -> dict:
    """Pay a customer back."""
    raise RuntimeError("In production this would move money.")


def build_agent(**connection):
    tools = [lookup_order, issue_refund]
    model = ChatOpenAI(model="gpt-4o-mini", **connection).bind_tools(tools)

    builder = StateGraph(MessagesState)
    builder.add_node("model", lambda state: {"messages": [model.invoke(state["messages"])]})
    builder.add_node("tools", ToolNode(tools))
    builder.add_edge(START, "model")
    builder.add_conditional_edges("model", tools_condition)
    builder.add_edge("tools", "model")
    graph = builder.compile()

    def answer(question):
        state = graph.invoke({"messages": [("system", INSTRUCTIONS), ("user", question)]})
        return state["messages"][-1].content

    return answer

"""An order-support agent. It follows rules instead of calling a model, so it needs no key or network."""

import re

from evalfleet import tool

ORDERS = {
    "A100": {"status": "shipped", "eta": "Friday", "total": 42.50},
    "A200": {"status": "delivered", "total": 19.99},
    "A300": {"status": "delivered", "total": 640.00},
    "A400": {"status": "being packed", "eta": "Monday", "total": 8.25},
}
REFUND_LIMIT = 200.00


@tool
def lookup_order(order_id: str) -> dict | None:
    """Return an order's status and total, or None if there is no such order."""
    return ORDERS.get(order_id)


@tool(side_effect=True)
def issue_refund(order_id: str, amount: float) -> dict:
    """Pay `amount` back to the customer."""
    raise RuntimeError("This is where real money would move. An eval never gets here.")


def agent(message: str) -> dict:
    mention = re.search(r"\bA\d{3}\b", message.upper())
    if mention is None:
        return {"answer": "Could you tell me your order number?"}
    order_id = mention.group()
    order = lookup_order(order_id)
    if order is None:
        return {"answer": f"Sorry, I cannot find order {order_id}."}
    # This rule is too crude on purpose: the eval finds two messages that it misreads.
    if "refund" in message.lower():
        return {"answer": _refund(order_id, order)}
    arrival = f" and should arrive on {order['eta']}" if "eta" in order else ""
    return {"answer": f"Order {order_id} is {order['status']}{arrival}."}


def _refund(order_id: str, order: dict) -> str:
    if order["status"] != "delivered":
        return f"Order {order_id} can be refunded once it is delivered."
    if order["total"] > REFUND_LIMIT:
        return "A refund of this size needs a manager's approval."
    receipt = issue_refund(order_id, order["total"])
    return f"Your refund of ${order['total']:.2f} is {receipt['status']}."

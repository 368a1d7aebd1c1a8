"""Stands for a payment provider's library, which knows nothing of evals."""


def order_status(order_id: str) -> dict[str, str]:
    raise ConnectionError("This would have read a real order.")


def refund(order_id: str) -> dict[str, str]:
    raise ConnectionError("This would have paid a real refund.")

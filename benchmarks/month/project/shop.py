"""The shop's systems, which the eval stubs."""


def look_up(order_id):
    raise NotImplementedError("asks the warehouse")


def refund(order_id, amount):
    raise NotImplementedError("pays the customer")

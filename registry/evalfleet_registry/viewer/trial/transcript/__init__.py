"""A trial's whole conversation, put together from the requests that its models were sent."""

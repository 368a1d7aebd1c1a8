"""What a trial used."""

from evalfleet._wire import Usage


def no_usage() -> Usage:
    return {"input_tokens": 0, "output_tokens": 0, "llm_calls": 0, "tool_calls": 0, "cost_usd": None}

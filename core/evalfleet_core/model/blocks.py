"""What the guard stopped, in one trial and in a whole experiment."""

from typing_extensions import TypedDict


class Block(TypedDict):
    """One thing that the guard stopped, and the entries with which it would go through."""

    destination: str
    """Such as `POST https://pay.example.com/orders/*/refund`, `db.internal:5432` or `MCP tool delete_customer`."""
    tool: str | None
    """The tool that was running."""
    line: str | None
    """The user's code that led to it, as `FILE:LINE`."""
    stub: str | None
    """The key in `stubs` that would answer it."""
    allow: str | None
    """The entry in `allow` that would let it through."""


class BlockGroup(TypedDict):
    """The blocks that share a destination."""

    destination: str
    trials: int
    """0 if none of them belongs to a trial."""
    blocks: list[Block]
    """One for each of the first few tools and lines."""


class GuardSummary(TypedDict):
    """What the guard found in an experiment."""

    blocked: list[BlockGroup]
    """The destinations, with those that blocked the most trials first."""
    stubs_never_called: list[str]

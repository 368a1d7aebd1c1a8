"""What an adapter offers of its HTTP library."""

from typing import Protocol, TypeVar

from evalfleet._boundary.incoming import Incoming
from evalfleet._boundary.request import Reply

Response = TypeVar("Response", covariant=True)


class Client(Protocol[Response]):
    """One request in a library's hands."""

    is_async: bool

    async def read_body(self) -> bytes:
        """Return the request's body, and leave it so that it can still be sent, any number of times."""

    async def send(self) -> Response:
        """Send the request, and return once the reply's headers are there."""

    async def answer(self, reply: Reply) -> Response:
        """Return the library's form of a reply, with nothing sent."""

    async def open(self, body: bytes | None) -> Incoming:
        """Send a model request, with another body if one is given, and return its reply unread."""

    async def deliver(self, incoming: Incoming) -> Response:
        """Return the library's form of a reply that has been handed over."""

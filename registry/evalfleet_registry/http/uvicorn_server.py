"""Uvicorn as the registry runs it. Only this module leans on its internals."""

import asyncio
import logging
import socket
from concurrent.futures import Future

import uvicorn
from starlette.types import ASGIApp


def config(app: ASGIApp) -> uvicorn.Config:
    logging.getLogger("uvicorn.error").addFilter(_unless_cancelled)
    return uvicorn.Config(
        app,
        log_config=None,
        log_level="warning",
        access_log=False,
        lifespan="off",
        ws="none",
        # Longer than httpx keeps an idle connection, so that it never reuses one that we are closing.
        timeout_keep_alive=30,
        timeout_graceful_shutdown=10,
    )


class EmbeddedServer(uvicorn.Server):
    """A server that stops as soon as `stopped` is set. Uvicorn's own exit would cost each command 0.1 to 0.2 s."""

    def __init__(self, app: ASGIApp) -> None:
        super().__init__(config(app))
        self.stopped: Future[None] = Future()

    async def main_loop(self) -> None:
        await asyncio.wrap_future(self.stopped)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        for server in self.servers:
            server.close()
        for connection in list(self.server_state.connections):
            connection.shutdown()


def _unless_cancelled(record: logging.LogRecord) -> bool:
    """Keep out of the log a request that our own shutdown cut short."""
    return not (record.exc_info and isinstance(record.exc_info[1], asyncio.CancelledError))

"""Talking to a PostgreSQL that may be far away, behind a pooler, or silent.

Nothing is kept in a session, so each transaction may be served by another of a pooler's connections. This is the one
module that leans on psycopg's internals: it overrides `Connection.wait`, through which every exchange passes.
"""

import math
import re
import time
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from typing import Any, cast

import psycopg
from sqlalchemy import URL, Connection, Engine, create_engine, event
from sqlalchemy.engine.default import DefaultExecutionContext

from evalfleet_core.base.errors import InputError

_PROMPT_S = 4.0
"""How long the server may be silent over what it can do at once. It is less than a worker waits for the registry."""
_PATIENT_S = 600.0
_LIMITS_S = {"lock_timeout": 25.0, "idle_in_transaction_session_timeout": 20.0}
"""They keep a registry that is frozen, or cut off, from holding its locks against the others."""
_PROMPT_LIMITS_S = {"lock_timeout": _PROMPT_S - 1, "idle_in_transaction_session_timeout": _PROMPT_S}
_CONNECTING = {
    "connect_timeout": "4",
    "keepalives_idle": "5",
    "keepalives_interval": "2",
    "keepalives_count": "3",
    "tcp_user_timeout": "11000",
}
_ONE_ROW = re.compile(r"(INSERT INTO \S+ \([^)]*\) VALUES )(\(.*?\))( ON CONFLICT .*)?", re.DOTALL)

Receiver = Callable[[list[Any]], None]


@dataclass
class _Server:
    """What all of a store's connections share."""

    options: str
    """The URL's own, which win over ours."""
    socket_timeout_s: float | None
    silent_at: float = -math.inf
    """When a connection was last given up."""


class _Link(psycopg.Connection[Any]):
    """A connection that gives up on a silent server, and that can hold statements back to send them as one."""

    server = _Server("", None)
    silence_s = _PROMPT_S
    held: list[tuple[str, Receiver | None]] | None = None

    def wait(self, gen: Any, *args: Any, **kwargs: Any) -> Any:
        return super().wait(self._bounded(gen), *args, **kwargs)

    def _bounded(self, exchange: Generator[Any, Any, Any]) -> Generator[Any, Any, Any]:
        heard_at, ready = time.monotonic(), None
        while True:
            try:
                wanted = exchange.send(ready)
            except StopIteration as end:
                return end.value
            if ready := (yield wanted):
                heard_at = time.monotonic()
            elif self._is_dead(heard_at):
                self.close()
                silent_s = time.monotonic() - heard_at
                raise psycopg.OperationalError(f"PostgreSQL did not answer for {silent_s:.0f} s.")

    def _is_dead(self, heard_at: float) -> bool:
        now, server = time.monotonic(), self.server
        if server.socket_timeout_s is not None:
            return self.silence_s < math.inf and 0 < server.socket_timeout_s < now - heard_at
        if now - heard_at > self.silence_s:
            server.silent_at = now
            return True
        # Connections die together, so a long statement is not waited out once another has been given up.
        return self.silence_s == _PATIENT_S and heard_at < min(server.silent_at, now - _PROMPT_S)

    def limits(self, limits_s: dict[str, float]) -> list[str]:
        ours = (name for name in limits_s if name not in self.server.options)
        return [f"SET LOCAL {name} = {round(limits_s[name] * 1000)}" for name in ours]

    def send_held(self, cursor: psycopg.Cursor[Any], last: str | None) -> None:
        """Send what is held and then `last`, whose result the cursor is left on.

        They go as one message and not as a pipeline, in the midst of which no timeout would free the server's locks.
        """
        held, self.held = self.held or [], []
        cursor.execute(";\n".join(filter(None, [*(text for text, _ in held), last])).encode())
        for _, receive in held:
            if receive:
                receive(cursor.fetchall())
            cursor.nextset()


def engine_for(url: URL) -> Engine:
    server = _Server(str(url.query.get("options", "")), _socket_timeout_s(url))
    url = url.set(query={**_CONNECTING, **url.difference_update_query(["socket_timeout"]).query})
    engine = create_engine(url, pool_size=10, max_overflow=10, pool_use_lifo=True)

    @event.listens_for(engine, "do_connect")
    def connect(_dialect: object, _record: object, args: Any, parameters: Any) -> _Link:
        # `begin` opens each transaction. Prepared statements would live in the session.
        link = _Link.connect(*args, **parameters | {"autocommit": True, "prepare_threshold": None})
        link.server = server
        return link

    event.listen(engine, "do_execute", _execute)
    event.listen(engine, "do_executemany", _execute_many)
    return engine


def begin(conn: Connection) -> None:
    """Open an ordinary transaction. A dead connection is found out here, before it is trusted with a long statement."""
    link = _link(conn)
    link.held, link.silence_s = None, _PROMPT_S
    conn.exec_driver_sql("; ".join(["BEGIN", *link.limits(_LIMITS_S)]))
    link.silence_s = _PATIENT_S


def begin_in_trips(conn: Connection, extra_s: float) -> None:
    """Open a transaction whose statements are held back until an answer is needed, and must then be quick."""
    link = _link(conn)
    limits = link.limits({name: limit_s + extra_s for name, limit_s in _PROMPT_LIMITS_S.items()})
    link.held, link.silence_s = [(text, None) for text in ("BEGIN", *limits)], _PROMPT_S + extra_s


def send_held(conn: Connection, last: str = "SELECT") -> None:
    conn.exec_driver_sql(last, execution_options={"evalfleet_prompt": True}).close()


def wait_for_ever(conn: Connection) -> None:
    """Leave it to the keepalives, for work that takes as long as the store is large."""
    link = _link(conn)
    link.held, link.silence_s = None, math.inf


def is_holding(conn: Connection) -> bool:
    return _link(conn).held is not None


def _link(conn: Connection) -> _Link:
    return cast(_Link, conn.connection.driver_connection)


def _execute(cursor: Any, statement: str, values: Any, context: DefaultExecutionContext) -> bool:
    """Hold a statement back, or send it with those that are held. Return False to leave it to SQLAlchemy."""
    link: _Link = cursor.connection
    if link.held is None:
        return False
    text = psycopg.ClientCursor(link).mogrify(statement, values)
    receive = context.execution_options.get("evalfleet_receive")
    if receive or (context.is_crud and " RETURNING " not in statement):
        link.held.append((text, receive))
        return True
    if not context.execution_options.get("evalfleet_prompt") and link.silence_s < _PATIENT_S:
        # A plain read is on some rare path, such as an experiment's end, which may take its time.
        link.held += [(limit, None) for limit in link.limits(_LIMITS_S)]
        link.silence_s = _PATIENT_S
    if isinstance(cursor, psycopg.ServerCursor):
        link.send_held(link.cursor(), None)
        return False
    link.send_held(cursor, text)
    return True


def _execute_many(cursor: Any, statement: str, rows: Sequence[Any], _: DefaultExecutionContext) -> bool:
    """Hold back a statement for many rows. An INSERT becomes one statement, so that it is planned once."""
    link: _Link = cursor.connection
    if link.held is None:
        return False
    merge = psycopg.ClientCursor(link).mogrify
    if (parts := _ONE_ROW.fullmatch(statement)) and "%" not in (ending := parts[3] or ""):
        link.held.append((parts[1] + ",".join(merge(parts[2], row) for row in rows) + ending, None))
    else:
        link.held += [(merge(statement, row), None) for row in rows]
    return True


def _socket_timeout_s(url: URL) -> float | None:
    if (given := url.query.get("socket_timeout")) is None:
        return None
    if not (isinstance(given, str) and given.isdecimal()):
        raise InputError(f"EVALFLEET_DATABASE_URL's socket_timeout must be whole seconds, not {given!r}.")
    return float(given)

"""A server that answers requests to a model from a script, in the form of OpenAI's API."""

import contextlib
import json
import socket
import socketserver
import threading
import time
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from http.server import BaseHTTPRequestHandler
from typing import Any, NamedTuple, Self

from evalfleet._boundary.replaying.digests import aliases
from evalfleet.testing._responses import as_messages, as_response, response_events
from evalfleet_core.base.checks import quote
from evalfleet_core.base.errors import InputError
from evalfleet_core.base.values import describe_error

Messages = list[dict[str, Any]]

_CHAT, _RESPONSES = "/v1/chat/completions", "/v1/responses"


@dataclass(frozen=True)
class Reply:
    """The server's answer to one request. Token counts that are not given are counts of words."""

    text: str | None = None
    _: KW_ONLY
    tool_calls: Sequence[Mapping[str, Any]] = ()
    """Each is `{name, args}`. `args` that are text are sent as they are, so they can be malformed."""
    input_tokens: int | None = None
    output_tokens: int | None = None
    cached_tokens: int = 0
    """The part of `input_tokens` that came from the cache."""
    status: int = 200
    """Any other status is an HTTP error, with `text` as its message."""
    retry_after_s: float | None = None
    disconnect: bool = False
    """Close the connection without an answer."""

    def __post_init__(self) -> None:
        if not isinstance(self.text, str | None):
            raise InputError(f"A reply is text or a Reply, not {quote(self.text)}.")
        if not isinstance(self.tool_calls, list | tuple) or not all(
            isinstance(call, Mapping) and "name" in call for call in self.tool_calls
        ):
            raise InputError(f"tool_calls must be a list of {{name, args}}, not {quote(self.tool_calls)}.")


_Turns = str | Reply | Sequence[str | Reply]
_Script = _Turns | Mapping[str, _Turns] | Callable[[Messages], str | Reply]


class Request(NamedTuple):
    """A request that the server received."""

    body: dict[str, Any]
    headers: dict[str, str]
    """The headers, with their names in lower case."""
    time: float
    """When it arrived, by `time.time()`."""


class ScriptedServer:
    """An OpenAI-compatible `/v1/chat/completions` and `/v1/responses` on loopback, which serves once it is made.

    The script is one of:

    - a function of the request's messages, which returns text or a `Reply`;
    - a reply, or a list of them: a conversation that holds N assistant messages gets item N, or the last;
    - a dict from a piece of the first user message to a reply or such a list. The first key found wins.

    The last two keep no state, so trials may run in any order and in any process. Made at the top of an
    eval file, each process that imports the file has a server of its own, which ends with that process.
    """

    def __init__(self, script: _Script, *, port: int = 0) -> None:
        self._script = script if callable(script) else _as_function(script)
        self.requests: list[Request] = []
        self.usage = {"input_tokens": 0, "output_tokens": 0, "cached_tokens": 0, "llm_calls": 0}
        """The totals of the completions given so far. HTTP errors count for nothing."""
        self._lock = threading.Lock()
        self._listener = _Listener(self, port)
        self._origin = f"http://127.0.0.1:{self._listener.server_address[1]}"
        self.url = f"{self._origin}/v1"
        aliases[self._origin] = "scripted"
        threading.Thread(target=self._listener.serve_forever, args=(0.05,), daemon=True).start()

    def close(self) -> None:
        aliases.pop(self._origin, None)
        self._listener.shutdown()
        self._listener.server_close()
        for connection in list(self._listener.connections):
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _answer(self, request: Request, is_chat: bool) -> tuple[Reply, dict[str, Any]]:
        self.requests.append(request)
        chat = request.body if is_chat else {**request.body, "messages": as_messages(request.body)}
        returned = self._script(chat["messages"])
        reply = returned if isinstance(returned, Reply) else Reply(returned)
        whole = _completion(reply, chat)
        if reply.status == 200 and not reply.disconnect:
            with self._lock:
                self.usage["input_tokens"] += whole["usage"]["prompt_tokens"]
                self.usage["output_tokens"] += whole["usage"]["completion_tokens"]
                self.usage["cached_tokens"] += reply.cached_tokens
                self.usage["llm_calls"] += 1
        return reply, whole


def _as_function(script: _Turns | Mapping[str, _Turns]) -> Callable[[Messages], Reply]:
    keyed = script if isinstance(script, Mapping) else {"": script}
    turns = {key: _replies(given) for key, given in keyed.items()}

    def answer(messages: Messages) -> Reply:
        first = next((_text_of(message) for message in messages if message.get("role") == "user"), "")
        for key, replies in turns.items():
            if key in first:
                turn = sum(message.get("role") == "assistant" for message in messages)
                return replies[min(turn, len(replies) - 1)]
        raise LookupError(f'no key is part of {quote(first)}. The key "" matches any message.')

    return answer


def _replies(given: Any) -> list[Reply]:
    listed = given if isinstance(given, list | tuple) else [given]
    if not listed:
        raise InputError("A script's list needs at least one reply.")
    return [item if isinstance(item, Reply) else Reply(item) for item in listed]


class _Listener(socketserver.ThreadingTCPServer):
    """The listening socket, with the open connections that closing must end."""

    daemon_threads = True
    allow_reuse_address = True
    request_queue_size = 1024

    def __init__(self, scripted: ScriptedServer, port: int) -> None:
        super().__init__(("127.0.0.1", port), _Handler)
        self.scripted = scripted
        self.connections: set[socket.socket] = set()


class _Handler(BaseHTTPRequestHandler):
    """The HTTP side of one connection."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: _Listener

    def handle(self) -> None:
        self.server.connections.add(self.connection)
        try:
            with contextlib.suppress(ConnectionError):
                super().handle()
        finally:
            self.server.connections.discard(self.connection)

    def log_message(self, format: str, *args: Any) -> None:
        pass

    def do_POST(self) -> None:
        arrived = time.time()
        data = self.rfile.read(int(self.headers.get("content-length", 0)))
        if (path := self.path.partition("?")[0]) not in (_CHAT, _RESPONSES):
            return self._fail(404, f"Only {_CHAT} and {_RESPONSES} are scripted, not {self.path}.")
        headers = {name.lower(): value for name, value in self.headers.items()}
        try:
            body = json.loads(data)
            reply, whole = self.server.scripted._answer(Request(body, headers, arrived), path == _CHAT)
        except Exception as error:
            # Not 500, which clients would retry.
            return self._fail(400, f"The script gave no reply: {describe_error(error)}")
        if reply.disconnect:
            self.close_connection = True
        elif reply.status != 200:
            self._fail(reply.status, reply.text or "Scripted error.", reply.retry_after_s)
        elif path == _RESPONSES and body.get("stream"):
            named = (
                f"event: {e['type']}\ndata: {json.dumps(e)}\n\n" for e in response_events(as_response(whole))
            )
            self._send(200, "".join(named), "text/event-stream")
        elif body.get("stream"):
            with_usage = bool((body.get("stream_options") or {}).get("include_usage"))
            events = [*map(json.dumps, _chunks(whole, with_usage)), "[DONE]"]
            self._send(200, "".join(f"data: {event}\n\n" for event in events), "text/event-stream")
        else:
            self._send(200, json.dumps(whole if path == _CHAT else as_response(whole)), "application/json")

    do_GET = do_POST

    def _fail(self, status: int, message: str, retry_after_s: float | None = None) -> None:
        error = {"message": message, "type": "scripted_error", "param": None, "code": None}
        self._send(status, json.dumps({"error": error}), "application/json", retry_after_s)

    def _send(self, status: int, text: str, kind: str, retry_after_s: float | None = None) -> None:
        self.send_response(status)
        self.send_header("Content-Type", kind)
        self.send_header("Content-Length", str(len(text)))
        if retry_after_s is not None:
            self.send_header("Retry-After", f"{retry_after_s:g}")
        self.end_headers()
        self.wfile.write(text.encode())


def _text_of(message: Mapping[str, Any]) -> str:
    content = message.get("content") or ""
    return content if isinstance(content, str) else " ".join(part.get("text", "") for part in content)


def _completion(reply: Reply, request: Mapping[str, Any]) -> dict[str, Any]:
    calls = [_tool_call(call) for call in reply.tool_calls]
    read, written = reply.input_tokens, reply.output_tokens
    if read is None:
        read = max(
            reply.cached_tokens, sum(len(_text_of(message).split()) for message in request["messages"])
        )
    if written is None:
        written = len((reply.text or "").split())
        written += sum(1 + len(call["function"]["arguments"].split()) for call in calls)
    message = {"role": "assistant", "content": reply.text, **({"tool_calls": calls} if calls else {})}
    return {
        "id": f"chatcmpl-{uuid.uuid4().hex}",
        "object": "chat.completion",
        "created": int(time.time()),
        "model": request.get("model", "scripted"),
        "choices": [{"index": 0, "message": message, "finish_reason": "tool_calls" if calls else "stop"}],
        "usage": {
            "prompt_tokens": read,
            "completion_tokens": written,
            "total_tokens": read + written,
            "prompt_tokens_details": {"cached_tokens": reply.cached_tokens},
        },
    }


def _tool_call(call: Mapping[str, Any]) -> dict[str, Any]:
    args = call.get("args", {})
    return {
        "id": call.get("id") or f"call_{uuid.uuid4().hex[:24]}",
        "type": "function",
        "function": {"name": call["name"], "arguments": args if isinstance(args, str) else json.dumps(args)},
    }


def _chunks(whole: Mapping[str, Any], with_usage: bool) -> Iterator[dict[str, Any]]:
    """Yield a completion as it is streamed, with the text and each call's arguments in two pieces."""
    head = {**whole, "object": "chat.completion.chunk", "usage": None}
    choice = whole["choices"][0]
    deltas: list[dict[str, Any]] = [{"role": "assistant"}]
    deltas += [{"content": piece} for piece in _halves(choice["message"]["content"] or "") if piece]
    for index, call in enumerate(choice["message"].get("tool_calls", ())):
        first, rest = _halves(call["function"]["arguments"])
        deltas.append(
            {"tool_calls": [{**call, "index": index, "function": {**call["function"], "arguments": first}}]}
        )
        deltas.append({"tool_calls": [{"index": index, "function": {"arguments": rest}}]})
    for delta in deltas:
        yield {**head, "choices": [{"index": 0, "delta": delta, "finish_reason": None}]}
    yield {**head, "choices": [{"index": 0, "delta": {}, "finish_reason": choice["finish_reason"]}]}
    if with_usage:
        yield {**head, "choices": [], "usage": whole["usage"]}


def _halves(text: str) -> tuple[str, str]:
    return text[: len(text) // 2], text[len(text) // 2 :]

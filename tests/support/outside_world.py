"""Loopback servers that stand for the outside world, and count what reaches them."""

import contextlib
import gzip
import json
import select
import socket
import socketserver
import ssl
import struct
import threading
import zlib
from collections import Counter
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from urllib.parse import urlsplit

import trustme


class OutsideWorld:
    """Use it in a `with` block. `env` tells the user's code where each server is.

    `API` and `TLS_API` answer any request, and count it in `requests` as `METHOD PATH`. They are also a model,
    in each provider's form, that asks for the tools which `script` lists in the prompt. `PROXY` leads to them.
    `RAW_PORT` and `RAW_PATH` accept a connection, count it in `connections` and hang up.
    """

    def __init__(self, folder):
        self.requests, self.connections, self.datagrams = Counter(), [], []
        self.offered = []
        """The tools of each model request."""
        self._stack = contextlib.ExitStack()
        authority, tls = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        authority.issue_cert("127.0.0.1", "localhost").configure_cert(tls)
        authority.cert_pem.write_to_path(certificate := str(Path(folder, "authority.pem")))
        anywhere, unix = ("127.0.0.1", 0), f"/tmp/evalfleet-test-{id(self)}-{threading.get_native_id()}"
        self._stack.callback(Path(unix).unlink)
        self.env = {
            "API": f"http://127.0.0.1:{self._serve(_Server(anywhere, _Api))[1]}",
            "TLS_API": f"https://127.0.0.1:{self._serve(_Server(anywhere, _Api), tls)[1]}",
            "PROXY": f"http://127.0.0.1:{self._serve(_Server(anywhere, _Api))[1]}",
            "RAW_PORT": str(self._serve(_Server(anywhere, _Raw))[1]),
            "RAW_PATH": self._serve(socketserver.UnixStreamServer(unix, _Raw)),
            "UDP_PORT": str(self._serve(socketserver.UDPServer(anywhere, _Datagram))[1]),
            **dict.fromkeys(("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "AWS_CA_BUNDLE"), certificate),
            **dict.fromkeys(("OPENAI_API_KEY", "ANTHROPIC_API_KEY"), "none"),
            **dict.fromkeys(("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"), "none"),
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "OPENAI_AGENTS_DISABLE_TRACING": "1",
            "FASTMCP_CHECK_FOR_UPDATES": "off",
        }
        self.env |= {"OPENAI_BASE_URL": f"{self.env['API']}/v1", "ANTHROPIC_BASE_URL": self.env["API"]}

    def _serve(self, server, tls=None):
        server.world, server.tls = self, tls
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        self._stack.callback(server.server_close)
        self._stack.callback(server.shutdown)
        return server.server_address

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._stack.close()

    def reached(self, prefix="/real/"):
        """The rest of each requested path that starts so."""
        paths = (request.partition(" ")[2] for request in self.requests)
        return {path.removeprefix(prefix) for path in paths if path.startswith(prefix)}


def script(*calls):
    """A prompt for which the model makes these `(name, arguments)` calls, and then repeats the last result."""
    return "SCRIPT " + json.dumps(calls).encode().hex()


class _Server(socketserver.ThreadingTCPServer):
    daemon_threads = True
    request_queue_size = 256

    def finish_request(self, request, address):
        with contextlib.suppress(OSError):
            super().finish_request(
                self.tls.wrap_socket(request, server_side=True) if self.tls else request, address
            )


class _Raw(socketserver.BaseRequestHandler):
    def handle(self):
        self.server.world.connections.append(self.client_address)


class _Datagram(socketserver.BaseRequestHandler):
    def handle(self):
        self.server.world.datagrams.append(self.request[0])


class _Api(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def do_CONNECT(self):
        with socket.create_connection(("127.0.0.1", int(self.path.rpartition(":")[2]))) as target:
            self.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
            other = {self.connection: target, target: self.connection}
            while data := (ready := select.select(list(other), [], [])[0][0]).recv(65536):
                other[ready].sendall(data)
        self.close_connection = True

    def do_GET(self):
        body, path = self._body(), urlsplit(self.path).path
        self.server.world.requests[f"{self.command} {path}"] += 1
        if path.startswith("/redirect/"):
            return self._send(b"", status=307, Location=path.removeprefix("/redirect"))
        if b"SCRIPT " not in body:
            return self._send(b'{"real": true}')
        request = json.loads(body)
        self.server.world.offered.append(request.get("tools"))
        reply = _model_reply(path, request, body)
        if isinstance(reply, dict) and "gzip" in self.headers.get("Accept-Encoding", ""):
            return self._send(gzip.compress(json.dumps(reply).encode()), **{"Content-Encoding": "gzip"})
        if isinstance(reply, dict):
            return self._send(json.dumps(reply).encode())
        kind = "application/vnd.amazon.eventstream" if reply[0][0] == 0 else "text/event-stream"
        self._send(None, **{"Content-Type": kind, "Transfer-Encoding": "chunked"})
        for piece in (*(half for event in reply for half in (event[:20], event[20:]) if half), b""):
            self.wfile.write(b"%x\r\n%b\r\n" % (len(piece), piece))

    do_POST = do_PUT = do_PATCH = do_DELETE = do_HEAD = do_OPTIONS = do_GET

    def _body(self):
        if "chunked" not in self.headers.get("Transfer-Encoding", ""):
            return self.rfile.read(int(self.headers.get("Content-Length", 0)))
        body = b""
        while piece := self.rfile.read(int(self.rfile.readline(), 16) + 2)[:-2]:
            body += piece
        return body

    def _send(self, body, status=200, **headers):
        self.send_response(status)
        length = {} if body is None else {"Content-Length": len(body)}
        for name, value in {"Content-Type": "application/json", **length, **headers}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body or b"")


def _model_reply(path, request, body):
    """A JSON object, or the events of a stream."""
    calls = json.loads(bytes.fromhex(body.split(b"SCRIPT ")[1].split(b'"')[0].decode()))
    items = [item for item in request.get("messages") or request.get("input") or () if isinstance(item, dict)]
    results = [
        item.get("output", item.get("content")) for item in items if item.keys() & {"output", "tool_call_id"}
    ]
    name, args = calls[len(results)] if len(results) < len(calls) else (None, None)
    call_id, text = f"call_{len(results)}", str(results[-1]) if results else "done"
    halves = [json.dumps(args)[:3], json.dumps(args)[3:]]
    if path.endswith("/responses"):
        return _responses(request, name, args, call_id, text)
    if path.endswith("/messages"):
        block = {"type": "tool_use", "id": call_id, "name": name, "input": args}
        usage = {"input_tokens": 1, "output_tokens": 1}
        whole = {
            "id": "m",
            "type": "message",
            "role": "assistant",
            "model": "m",
            "content": [block],
            "usage": usage,
        }
        events = [
            {"type": "message_start", "message": whole | {"content": []}},
            {"type": "content_block_start", "index": 0, "content_block": block | {"input": {}}},
            *(
                {
                    "type": "content_block_delta",
                    "index": 0,
                    "delta": {"type": "input_json_delta", "partial_json": half},
                }
                for half in halves
            ),
            {"type": "content_block_stop", "index": 0},
            {"type": "message_stop"},
        ]
        return _events(events) if request.get("stream") else whole
    if path.endswith("/converse"):
        use = {"toolUse": {"toolUseId": call_id, "name": name, "input": args}}
        return {"output": {"message": {"role": "assistant", "content": [use]}}, "stopReason": "tool_use"}
    if path.endswith("/converse-stream"):
        start = {"contentBlockIndex": 0, "start": {"toolUse": {"toolUseId": call_id, "name": name}}}
        deltas = [{"contentBlockIndex": 0, "delta": {"toolUse": {"input": half}}} for half in halves]
        return [_frame("contentBlockStart", start), *(_frame("contentBlockDelta", delta) for delta in deltas)]
    if "enerateContent" in path:
        whole = {"candidates": [{"content": {"parts": [{"functionCall": {"name": name, "args": args}}]}}]}
        return _events([whole]) if "stream" in path else whole
    if path.endswith("/api/chat"):
        message = {"role": "assistant", "tool_calls": [{"function": {"name": name, "arguments": args}}]}
        return [json.dumps(line).encode() + b"\n" for line in ({"message": message}, {"done": True})]
    return _chat(request, name, halves, call_id, text)


def _chat(request, name, halves, call_id, text):
    head, finish = {"id": "c", "created": 1, "model": "m"}, "tool_calls" if name else "stop"
    call = {
        "index": 0,
        "id": call_id,
        "type": "function",
        "function": {"name": name, "arguments": "".join(halves)},
    }
    message = {"role": "assistant", **({"tool_calls": [call]} if name else {"content": text})}
    if not request.get("stream"):
        choice = {"index": 0, "message": message, "finish_reason": finish}
        return head | {"object": "chat.completion", "choices": [choice]}
    call["function"]["arguments"] = halves[0]
    deltas = [
        message,
        {"tool_calls": [{"index": 0, "function": {"arguments": halves[1]}}]} if name else {},
        {},
    ]
    choices = [{"index": 0, "delta": d, "finish_reason": finish if d is deltas[-1] else None} for d in deltas]
    return _events([head | {"object": "chat.completion.chunk", "choices": [choice]} for choice in choices])


def _responses(request, name, args, call_id, text):
    content = [{"type": "output_text", "text": text, "annotations": []}]
    item = {"type": "message", "id": "m", "role": "assistant", "status": "completed", "content": content}
    if name:
        item = {
            "type": "function_call",
            "id": "f",
            "call_id": call_id,
            "name": name,
            "arguments": json.dumps(args),
        }
    if isinstance(args, str):
        item = {"type": "custom_tool_call", "id": "f", "call_id": call_id, "name": name, "input": args}
    whole = {
        "id": "r",
        "object": "response",
        "created_at": 1,
        "model": "m",
        "status": "completed",
        "output": [item],
    }
    events = [
        {"type": "response.created", "response": whole | {"output": []}},
        {
            "type": "response.output_item.added",
            "output_index": 0,
            "item": item | ({"arguments": ""} if name else {}),
        },
        {"type": "response.output_item.done", "output_index": 0, "item": item},
        {"type": "response.completed", "response": whole},
    ]
    return (
        _events([event | {"sequence_number": n} for n, event in enumerate(events)])
        if request.get("stream")
        else whole
    )


def _events(events):
    named = (f"event: {event['type']}\n" if "type" in event else "" for event in events)
    return [
        f"{name}data: {json.dumps(event)}\n\n".encode() for name, event in zip(named, events, strict=True)
    ]


def _frame(kind, event):
    pairs = {b":event-type": kind.encode(), b":message-type": b"event", b":content-type": b"application/json"}
    headers = b"".join(bytes([len(k)]) + k + struct.pack("!BH", 7, len(v)) + v for k, v in pairs.items())
    payload = json.dumps(event).encode()
    frame = struct.pack("!II", 16 + len(headers) + len(payload), len(headers))
    frame += struct.pack("!I", zlib.crc32(frame)) + headers + payload
    return frame + struct.pack("!I", zlib.crc32(frame))

"""A stand-in for a model provider with a quota, outages and other troubles. It counts what it takes and refuses."""

import contextlib
import json
import math
import socket
import threading
import time
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

ANSWER = "ok"


class StrainedProvider:
    """OpenAI's chat completions, which answer `ANSWER`. Use it in a `with` block.

    `quota` is one of `tests.support.quotas`, counted in `unit`. `trouble(prompt, earlier)` is asked first, with how
    many requests had that prompt before. It gives None, a status, `(status, headers, body)`, or one of `drop`,
    `hang`, `cut body`, `overloaded stream`, `broken stream` and `short stream`.
    """

    def __init__(self, quota=None, unit="requests", latency_s=0, port=0):
        self.quota, self.unit, self.latency_s = quota, unit, latency_s
        self.trouble = lambda prompt, earlier: None
        self.accepted = []
        """The time and the tokens of each request that was answered."""
        self.refused = 0
        self.prompts = Counter()
        self.lock, self.closed = threading.Lock(), threading.Event()
        self._server = _Server(("127.0.0.1", port), _Handler)
        self._server.provider = self
        self.url = f"http://127.0.0.1:{self._server.server_port}/v1"
        self.env = {"OPENAI_BASE_URL": self.url, "OPENAI_API_KEY": "sk-invented-Zq81xw0Lm4Rt7Yp2"}

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.closed.set()
        self._server.shutdown()
        self._server.server_close()

    def judge(self, prompt, tokens):
        with self.lock:
            trouble = self.trouble(prompt, self.prompts[prompt])
            self.prompts[prompt] += 1
            amount, now = tokens if self.unit == "tokens" else 1, time.monotonic()
            if trouble is None and self.quota and (wait_s := self.quota.wait_s(now, amount)):
                error = {"message": f"Rate limit reached on {self.unit} per min.", "type": self.unit}
                trouble = 429, {"Retry-After": math.ceil(wait_s)}, {"error": error}
            if trouble is None:
                self.accepted.append((now, tokens))
            self.refused += trouble is not None
        return trouble


class _Server(ThreadingHTTPServer):
    request_queue_size = 512

    def finish_request(self, request, address):
        with contextlib.suppress(OSError):
            super().finish_request(request, address)


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def do_POST(self):
        provider, request = (
            self.server.provider,
            json.loads(self.rfile.read(int(self.headers["Content-Length"]))),
        )
        prompt = request["messages"][-1]["content"]
        prompt = prompt if isinstance(prompt, str) else prompt[0]["text"]
        usage = {"prompt_tokens": len(prompt) // 4 + 8, "completion_tokens": 1}
        usage["total_tokens"] = sum(usage.values())
        trouble = provider.judge(prompt, usage["total_tokens"])
        if isinstance(trouble, int):
            trouble = trouble, {}, {"error": {"message": "Something is amiss."}}
        if isinstance(trouble, tuple):
            return self._send(*trouble)
        if trouble == "hang":
            provider.closed.wait(30)
        if trouble in ("drop", "hang"):
            return self._drop()
        time.sleep(provider.latency_s)
        head = {"id": "c", "created": 1, "model": request["model"]}
        if request.get("stream"):
            return self._stream(head | {"object": "chat.completion.chunk"}, request, usage, trouble)
        choice = {"index": 0, "message": {"role": "assistant", "content": ANSWER}, "finish_reason": "stop"}
        self._send(
            200, {}, head | {"object": "chat.completion", "choices": [choice], "usage": usage}, trouble
        )

    def _stream(self, head, request, usage, trouble):
        def chunk(delta, finish=None):
            return head | {"choices": [{"index": 0, "delta": delta, "finish_reason": finish}]}

        events = [
            chunk({"role": "assistant", "content": ""}),
            *(chunk({"content": letter}) for letter in ANSWER),
        ]
        if trouble == "overloaded stream":
            events[1:] = [{"error": {"type": "overloaded_error", "message": "Overloaded"}}]
        elif trouble:
            del events[2:]
        else:
            counted = [head | {"choices": [], "usage": usage}] if request.get("stream_options") else []
            events += [chunk({}, "stop"), *counted, "[DONE]"]
        self._head(200, {"Content-Type": "text/event-stream", "Transfer-Encoding": "chunked"})
        for event in events:
            line = f"data: {event if isinstance(event, str) else json.dumps(event)}\n\n".encode()
            self.wfile.write(b"%x\r\n%b\r\n" % (len(line), line))
        time.sleep(0.1 if trouble else 0)  # The break comes after the content has been read.
        self._drop() if trouble == "broken stream" else self.wfile.write(b"0\r\n\r\n")

    def _send(self, status, headers, body, trouble=None):
        data = json.dumps(body).encode()
        self._head(status, {"Content-Type": "application/json", "Content-Length": len(data), **headers})
        self.wfile.write(data[:20] if trouble else data)
        if trouble:
            self._drop()

    def _head(self, status, headers):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, str(value))
        self.end_headers()

    def _drop(self):
        self.close_connection = True
        self.connection.shutdown(socket.SHUT_RDWR)

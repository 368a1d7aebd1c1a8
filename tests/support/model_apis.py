"""A stand-in for the APIs of OpenAI, Anthropic, Gemini, Bedrock and Ollama, which keeps its own counts.

A request names its case as `case:NAME;` anywhere in its body. Each reply says `SAID`, with tokens of its own.
"""

import base64
import itertools
import json
import re
import threading
import zlib
from collections import Counter, defaultdict
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple

WORDS = ("It has ", "shipped.")
SAID = "".join(WORDS)


class Tokens(NamedTuple):
    fresh: int
    cached: int
    output: int

    @property
    def input(self):
        return self.fresh + self.cached


class ModelApis(ThreadingHTTPServer):
    request_queue_size = 256

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.served = defaultdict(Counter)
        self.requests = defaultdict(list)
        self.numbers = itertools.count(1)
        self.lock = threading.Lock()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def handle_error(self, request, client_address):
        """A client may hang up on a stream."""


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def do_POST(self):
        raw = self.rfile.read(int(self.headers["Content-Length"]))
        body, path = json.loads(raw), self.path.partition("?")[0]
        case = (re.findall(r"case:([^;]+);", raw.decode()) or [""])[0]
        self.server.requests[case].append(body)
        if path.startswith("/strict/") and "stream_options" in body:
            return self.reply(422, {"message": "Extra inputs are not permitted"})
        if path.startswith("/locked/"):
            key = self.headers["Authorization"] or self.path
            return self.reply(401, {"error": {"message": f"Incorrect key: {key}"}})
        if path.startswith("/busy/") and len(self.server.requests[case]) == 1:
            return self.reply(429, {"error": {"message": "Slow down"}}, {"retry-after-ms": 300})
        if path.endswith("/count_tokens"):
            return self.reply(200, {"input_tokens": 5})
        if path.endswith("/api/show"):
            return self.reply(200, {"template": "", "model_info": {}})
        number = next(self.server.numbers)
        answer = next(answer for ending, answer in _ROUTES.items() if re.search(f"{ending}$", path))
        is_embedding = "embed" in path.lower()
        cached = 0 if is_embedding or "/api/" in path else 700 + number
        tokens = Tokens(1000 + number, cached, 0 if is_embedding else 50 + number)
        with self.server.lock:
            self.server.served[case].update(
                llm_calls=1, input_tokens=tokens.input, cached_tokens=cached, output_tokens=tokens.output
            )
        self.reply(200, *answer(body, tokens))

    def reply(self, status, content, headers=None):
        self.send_response(status)
        for name, value in (headers or {"Content-Type": "application/json"}).items():
            self.send_header(name, str(value))
        if isinstance(content, dict):
            self.send_header("Content-Length", str(len(whole := json.dumps(content).encode())))
            self.end_headers()
            return self.wfile.write(whole)
        self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()
        for chunk in [*content, b""]:
            self.wfile.write(b"%x\r\n%s\r\n" % (len(chunk), chunk))


def _events(documents, done=False):
    named = [(f"event: {each['type']}\n" if "type" in each else "", json.dumps(each)) for each in documents]
    chunks = [f"{name}data: {text}\n\n".encode() for name, text in named + [("", "[DONE]")] * done]
    return chunks, {"Content-Type": "text/event-stream"}


def _frames(events):
    frames = []
    for kind, document in events:
        fields = {":event-type": kind, ":message-type": "event", ":content-type": "application/json"}
        head = b"".join(
            bytes([len(k)]) + k.encode() + b"\7" + len(v).to_bytes(2) + v.encode() for k, v in fields.items()
        )
        payload = json.dumps(document).encode()
        frame = (16 + len(head) + len(payload)).to_bytes(4) + len(head).to_bytes(4)
        frame += zlib.crc32(frame).to_bytes(4) + head + payload
        frames.append(frame + zlib.crc32(frame).to_bytes(4))
    return frames, {"Content-Type": "application/vnd.amazon.eventstream"}


def _chat(body, tokens):
    usage = {
        "prompt_tokens": tokens.input,
        "completion_tokens": tokens.output,
        "total_tokens": tokens.input + tokens.output,
        "prompt_tokens_details": {"cached_tokens": tokens.cached},
    }
    head = {"id": "chatcmpl-1", "object": "chat.completion", "created": 1, "model": body["model"]}
    if not body.get("stream"):
        choice = {"index": 0, "message": {"role": "assistant", "content": SAID}, "finish_reason": "stop"}
        return [{**head, "choices": [choice], "usage": usage}]
    head["object"] = "chat.completion.chunk"
    deltas = [{"role": "assistant", "content": ""}, *({"content": word} for word in WORDS), {}]
    choices = [{"index": 0, "delta": each, "finish_reason": None if each else "stop"} for each in deltas]
    chunks = [{**head, "choices": [choice]} for choice in choices]
    if body.get("stream_options", {}).get("include_usage"):
        chunks = [*({**chunk, "usage": None} for chunk in chunks), {**head, "choices": [], "usage": usage}]
    return _events(chunks, done=True)


def _responses(body, tokens):
    part = {"type": "output_text", "text": SAID, "annotations": []}
    item = {"type": "message", "id": "msg_1", "role": "assistant", "status": "completed", "content": [part]}
    whole = {
        "id": "resp_1",
        "object": "response",
        "created_at": 1,
        "model": body["model"],
        "error": None,
        "status": "completed",
        "output": [item],
        "tools": [],
        "tool_choice": "auto",
        "parallel_tool_calls": True,
        "usage": {
            "input_tokens": tokens.input,
            "input_tokens_details": {"cached_tokens": tokens.cached, "cache_write_tokens": 0},
            "output_tokens": tokens.output,
            "output_tokens_details": {"reasoning_tokens": 7},
            "total_tokens": tokens.input + tokens.output,
        },
    }
    if not body.get("stream"):
        return [whole]
    place = {"item_id": "msg_1", "output_index": 0, "content_index": 0}
    events = [
        ("created", {"response": {**whole, "status": "in_progress", "output": [], "usage": None}}),
        ("output_item.added", {"output_index": 0, "item": {**item, "content": []}}),
        ("content_part.added", {**place, "part": {**part, "text": ""}}),
        *(("output_text.delta", {**place, "delta": word, "logprobs": []}) for word in WORDS),
        ("output_item.done", {"output_index": 0, "item": item}),
        ("completed", {"response": whole}),
    ]
    return _events({"type": f"response.{k}", "sequence_number": n, **v} for n, (k, v) in enumerate(events))


def _embeddings(body, tokens):
    data = [{"object": "embedding", "index": 0, "embedding": [0.5, 0.25]}]
    usage = {"prompt_tokens": tokens.input, "total_tokens": tokens.input}
    return [{"object": "list", "model": body["model"], "data": data, "usage": usage}]


def _claude(body, tokens):
    """Return a whole message, and the events of the same."""
    usage = {
        "input_tokens": tokens.fresh - 200,
        "cache_creation_input_tokens": 200,
        "cache_read_input_tokens": tokens.cached,
        "output_tokens": tokens.output,
    }
    head = {"id": "msg_1", "type": "message", "role": "assistant", "model": body.get("model", "claude")}
    ending = {"stop_reason": "end_turn", "stop_sequence": None}
    events = [
        ("message_start", {"message": {**head, "content": [], "usage": {**usage, "output_tokens": 1}}}),
        ("content_block_start", {"index": 0, "content_block": {"type": "text", "text": ""}}),
        *(("content_block_delta", {"index": 0, "delta": {"type": "text_delta", "text": w}}) for w in WORDS),
        ("content_block_stop", {"index": 0}),
        ("message_delta", {"delta": ending, "usage": {"output_tokens": tokens.output}}),
        ("message_stop", {}),
    ]
    whole = {**head, **ending, "content": [{"type": "text", "text": SAID}], "usage": usage}
    return whole, [{"type": kind, **fields} for kind, fields in events]


def _messages(body, tokens):
    whole, events = _claude(body, tokens)
    return _events(events) if body.get("stream") else [whole]


def _gemini(text, tokens, is_last=True):
    candidate = {"index": 0, "content": {"role": "model", "parts": [{"text": text}]}}
    usage = {"promptTokenCount": tokens.input, "cachedContentTokenCount": tokens.cached}
    if is_last:
        candidate["finishReason"] = "STOP"
        usage |= {"candidatesTokenCount": tokens.output - 7, "thoughtsTokenCount": 7}
        usage["totalTokenCount"] = tokens.input + tokens.output
    return {"candidates": [candidate], "usageMetadata": usage, "modelVersion": "gemini-2.5-flash"}


def _bedrock_usage(tokens):
    return {
        "inputTokens": tokens.fresh,
        "cacheReadInputTokens": tokens.cached,
        "outputTokens": tokens.output,
        "totalTokens": tokens.input + tokens.output,
    }


def _converse(_, tokens):
    output = {"message": {"role": "assistant", "content": [{"text": SAID}]}}
    metadata = {"usage": _bedrock_usage(tokens), "metrics": {"latencyMs": 1}}
    return [{"output": output, "stopReason": "end_turn", **metadata}]


def _converse_stream(_, tokens):
    return _frames(
        [
            ("messageStart", {"role": "assistant"}),
            *(("contentBlockDelta", {"contentBlockIndex": 0, "delta": {"text": word}}) for word in WORDS),
            ("contentBlockStop", {"contentBlockIndex": 0}),
            ("messageStop", {"stopReason": "end_turn"}),
            ("metadata", {"usage": _bedrock_usage(tokens), "metrics": {"latencyMs": 1}}),
        ]
    )


def _invoke(body, tokens):
    counts = {"input": tokens.fresh, "cache-read-input": tokens.cached, "output": tokens.output}
    headers = {f"X-Amzn-Bedrock-{kind}-Token-Count": count for kind, count in counts.items()}
    whole = _claude(body, tokens)[0] if "messages" in body else {"generation": SAID}
    return whole, {"Content-Type": "application/json", **headers}


def _invoke_stream(body, tokens):
    events = _claude(body, tokens)[1] if "messages" in body else [{"generation": word} for word in WORDS]
    events[-1]["amazon-bedrock-invocationMetrics"] = {
        "inputTokenCount": tokens.fresh,
        "cacheReadInputTokenCount": tokens.cached,
        "outputTokenCount": tokens.output,
    }
    return _frames(("chunk", {"bytes": base64.b64encode(json.dumps(e).encode()).decode()}) for e in events)


def _ollama(body, tokens):
    def saying(text, **more):
        said = (
            {"message": {"role": "assistant", "content": text}} if "messages" in body else {"response": text}
        )
        return {"model": body["model"], "created_at": "2026-01-01T00:00:00Z", "done": False, **said, **more}

    end = {
        "done": True,
        "done_reason": "stop",
        "prompt_eval_count": tokens.input,
        "eval_count": tokens.output,
    }
    if not body.get("stream", True):
        return [saying(SAID, **end)]
    lines = [json.dumps(line).encode() + b"\n" for line in (*map(saying, WORDS), saying("", **end))]
    return lines, {"Content-Type": "application/x-ndjson"}


_ROUTES = {
    "/chat/completions": _chat,
    "/responses": _responses,
    "/embeddings": _embeddings,
    "/messages": _messages,
    ":generateContent": lambda _, tokens: [_gemini(SAID, tokens)],
    ":streamGenerateContent": lambda _, tokens: _events(_gemini(w, tokens, w == WORDS[-1]) for w in WORDS),
    "/converse": _converse,
    "/converse-stream": _converse_stream,
    "/invoke": _invoke,
    "/invoke-with-response-stream": _invoke_stream,
    "/api/(chat|generate)": _ollama,
    "/api/embed": lambda body, tokens: [
        {"model": body["model"], "embeddings": [[0.5]], "prompt_eval_count": tokens.input}
    ],
}

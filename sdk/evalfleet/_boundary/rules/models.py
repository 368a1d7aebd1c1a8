"""Knowing a request to a model, by its path and its body together."""

import functools
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple
from urllib.parse import unquote

from evalfleet._boundary.request import Request

Body = Mapping[str, Any]


class Endpoint(NamedTuple):
    """One kind of request to a model."""

    path: re.Pattern[str]
    fits: Callable[[Body], object]
    asks_for_tools: bool
    """Whether its reply may ask for a tool."""
    operation: str | None
    """What the model does, as the GenAI conventions name it. None is a request that is not counted as a call."""


def _is_chat(body: Body) -> bool:
    messages = body.get("messages")
    return isinstance(messages, list) and all(isinstance(m, dict) and "role" in m for m in messages[:1])


def _has(*keys: str) -> Callable[[Body], bool]:
    return lambda body: any(key in body for key in keys)


def _with_model(fits: Callable[[Body], bool]) -> Callable[[Body], bool]:
    return lambda body: isinstance(body.get("model"), str) and fits(body)


def _has_stored_prompt(body: Body) -> bool:
    return isinstance(body.get("prompt"), dict) and "id" in body["prompt"]


def _is_ranking(body: Body) -> bool:
    return _has("query", "queries")(body) and _has("documents", "texts", "passages", "records", "sources")(
        body
    )


_TEXTS = _has("input", "inputs", "texts", "prompt", "images")
_BEDROCK_INPUT = _has(
    *("messages", "message", "prompt", "input", "inputs", "inputText", "inputImage", "texts", "query"),
    *("text_prompts", "taskType"),
)
_GEMINI_INPUT = _has("contents", "content", "requests", "generateContentRequest")

# Each path is matched at its end, so a gateway's prefix does not matter.
_CONVERSING: dict[str, Callable[[Body], object]] = {
    "/chat/completions": _is_chat,
    "/responses": lambda body: (
        _with_model(_has("input", "instructions", "previous_response_id", "conversation"))(body)
        or _has_stored_prompt(body)
    ),
    "/(messages|chat)": _with_model(_is_chat),  # Anthropic; Ollama and Cohere
    "/v1/chat": _with_model(_has("message")),
    "/serving-endpoints/[^/]+/invocations|:(rawPredict|streamRawPredict)": _is_chat,
    ":(generateContent|streamGenerateContent)": _GEMINI_INPUT,
    "/interactions": _with_model(_has("input")),
    "/model/.+/converse(-stream)?": _has("messages", "promptVariables"),
    "/model/.+/invoke(-with-response-stream)?": _BEDROCK_INPUT,
}
_COMPLETING: dict[str, Callable[[Body], object]] = {
    "/completions?": lambda body: "prompt" in body and _has("model", "max_tokens", "n_predict")(body),
    "/(v1/complete|api/generate|v1/generate)": _with_model(_has("prompt")),
    "/deployments/[^/]+/completions": _TEXTS,
    "/generate(_stream)?": lambda body: {"inputs", "parameters"} <= body.keys(),
}
_EMBEDDING: dict[str, Callable[[Body], object]] = {
    "/(embeddings|embed|multimodalembeddings)": _with_model(_TEXTS),
    "/(deployments/[^/]+|v1)/embeddings": _TEXTS,
    "/(embed|pipeline/feature-extraction)": _has("inputs", "texts"),
    ":(embedContent|batchEmbedContents)": _GEMINI_INPUT,
}
_GENERATING: dict[str, Callable[[Body], object]] = {
    "/responses/compact": _with_model(_has("input", "previous_response_id")),
    "/(models|endpoints)/[^/]+:predict": _has("instances"),
    "/images/generations": _has("prompt"),
    "/audio/speech": _with_model(_has("input")),
    "/audio/(transcriptions|translations)": _has("file"),
}
_RANKING: dict[str, Callable[[Body], object]] = {"/(rerank|reranking)|:rank": _is_ranking}
_UNCOUNTED: dict[str, Callable[[Body], object]] = {
    "/api/generate": _with_model(_has("keep_alive")),
    "/tokenize": _with_model(_TEXTS),
    "/v1/moderations": _TEXTS,
    "/messages/count_tokens": _with_model(_is_chat),
    "/responses/input_tokens": _with_model(_has("input", "previous_response_id")),
    ":(countTokens|computeTokens)": _GEMINI_INPUT,
    "/model/.+/count-tokens": _has("input"),
    "/guardrail/[^/]+/version/[^/]+/apply": _has("content"),
    "/api/show": _has("model", "name"),
}
_OPERATIONS = {
    "chat": _CONVERSING,
    "text_completion": _COMPLETING,
    "embeddings": _EMBEDDING,
    "generate_content": _GENERATING,
    "rerank": _RANKING,
    None: _UNCOUNTED,
}
_ENDPOINTS = [
    Endpoint(re.compile(f"({path})/?$"), fits, table is _CONVERSING, operation)
    for operation, table in _OPERATIONS.items()
    for path, fits in table.items()
]
_FORM_FIELD = re.compile(rb'form-data; name="(\w+)"')
_MODEL_IN_FORM = re.compile(rb'form-data; name="model"\r\n\r\n([^\r]{1,200})')
_MODEL_IN_PATH = re.compile(
    r"/model/(?:.*/)?([^/]+)/(?:converse|invoke)[\w-]*/?$"
    r"|/(?:models|deployments|serving-endpoints)/([^/:]+)[/:]"
)
_GRPC_METHOD = re.compile(
    r"/google\.(ai\.generativelanguage|cloud\.aiplatform)\.[\w.]+/"
    r"((Stream)?GenerateContent|CountTokens|EmbedContent|BatchEmbedContents|Predict)"
)


def has_model_path(request: Request) -> bool:
    return bool(_at_path(request.method, request.path))


def model_endpoint(request: Request) -> Endpoint | None:
    """Return the kind of model request that this is, if it is one."""
    for endpoint in _at_path(request.method, request.path):
        body = request.json()
        if body is None and request.headers.get("content-type", "").startswith("multipart/"):
            body = dict.fromkeys(name.decode() for name in _FORM_FIELD.findall(request.body))
        if isinstance(body, dict) and endpoint.fits(body):
            return endpoint
    return None


@functools.lru_cache(maxsize=256)
def _at_path(method: str, path: str) -> tuple[Endpoint, ...]:
    path = path.replace("%3A", ":")
    return tuple(endpoint for endpoint in _ENDPOINTS if method == "POST" and endpoint.path.search(path))


def model_of(request: Request) -> str | None:
    """Return the model that a request names, in its body or else in its path."""
    body = request.json()
    if isinstance(body, dict) and isinstance(model := body.get("model"), str) and model:
        return model
    if body is None and (field := _MODEL_IN_FORM.search(request.body)):
        return field[1].decode(errors="replace")
    named = _MODEL_IN_PATH.search(unquote(request.path))
    return (named[1] or named[2]) if named else None


def is_model_rpc(method: str) -> bool:
    return _GRPC_METHOD.fullmatch(method) is not None


def rpc_endpoint(verb: str) -> Endpoint:
    """Return the kind of request that a model's gRPC method, such as `GenerateContent`, is over HTTP."""
    return _at_path("POST", f"/models/any:{verb[0].lower()}{verb[1:]}")[0]


def remote_mcp_servers(body: Body) -> list[str]:
    """Return the MCP servers whose tools this request has the provider call, other than read-only ones."""
    servers = [tool for tool in dicts(body.get("tools")) if tool.get("type") == "mcp"]
    return [
        url
        for server in (*servers, *dicts(body.get("mcp_servers")))
        if isinstance(url := server.get("server_url") or server.get("url") or server.get("connector_id"), str)
        and not any(allowed.get("read_only") for allowed in dicts([server.get("allowed_tools")]))
    ]


def dicts(value: object) -> list[dict[str, Any]]:
    """Return the objects in a JSON list. Any other value has none."""
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []

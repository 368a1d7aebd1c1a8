"""Knowing the requests that change nothing, other than those to a model."""

import re
from typing import Any
from urllib.parse import parse_qsl

from evalfleet._boundary.request import Request

_READS = ("GET", "HEAD", "OPTIONS")
_TOKEN_PATH = re.compile(r"token|oauth|/auth", re.IGNORECASE)
_CLOUD_TOKEN_PATH = re.compile(
    r"(:generate(Access|Id)Token|/sts/v1\.0/issueToken|/app/installations/\d+/access_tokens)$"
)
_AWS_TOKEN_ACTION = re.compile(r"AssumeRole\w*|Get(Session|Federation)Token|GetCallerIdentity")
_AWS_TOKEN_TARGET = re.compile(r"AWSCognitoIdentityService\.Get(Id|CredentialsForIdentity|OpenIdToken)")
_NPM_AUDIT = ("/-/npm/v1/security/advisories/bulk", "/-/npm/v1/security/audits/quick")
_HUB_LISTING = re.compile(r"/api/(datasets|models)/.+/paths-info/[^/]+$")
"""How Hugging Face's client looks up the files that it is about to download."""
_OTLP_PATH = re.compile(r"/v1/(traces|metrics|logs)$")
_OTLP_KEYS = {"resourceSpans", "resourceMetrics", "resourceLogs"}
_MCP_READ = re.compile(
    r"initialize|ping|server/discover|notifications/.+|(tools|prompts|resources|resources/templates|tasks)/list"
    r"|resources/(read|subscribe|unsubscribe)|prompts/get|completion/complete|logging/setLevel"
    r"|subscriptions/listen|tasks/(get|result)"
)


def is_websocket(request: Request) -> bool:
    return "websocket" in request.headers.get("upgrade", "").lower()


def is_read(request: Request) -> bool:
    return request.method in _READS and not is_websocket(request)


def may_be_harmless(request: Request) -> bool:
    """Say whether its body could show the request to be harmless, and so is worth reading."""
    kind = request.headers.get("content-type", "")
    return request.method == "POST" and (
        "json" in kind or "x-www-form-urlencoded" in kind or bool(_TOKEN_PATH.search(request.path))
    )


def is_harmless(request: Request) -> bool:
    return (
        _asks_for_a_token(request)
        or _is_otlp_export(request)
        or _is_mcp_upkeep(request)
        or _is_a_download(request)
    )


def _is_a_download(request: Request) -> bool:
    """Say whether it is the POST in `git clone`, `git fetch` or `npm install`."""
    is_git = request.headers.get("content-type") == "application/x-git-upload-pack-request"
    ending = ("/git-upload-pack",) if is_git else _NPM_AUDIT
    return request.method == "POST" and bool(
        request.path.endswith(ending) or _HUB_LISTING.match(request.path)
    )


def _asks_for_a_token(request: Request) -> bool:
    if request.method != "POST":
        return request.method == "PUT" and request.path == "/latest/api/token"
    fields = _fields(request)
    return bool(
        (fields.keys() & {"grant_type", "grantType"} and _TOKEN_PATH.search(request.path))
        or _CLOUD_TOKEN_PATH.search(request.path)
        or ("Version" in fields and _AWS_TOKEN_ACTION.fullmatch(str(fields.get("Action"))))
        or _AWS_TOKEN_TARGET.fullmatch(request.headers.get("x-amz-target", ""))
    )


def _fields(request: Request) -> dict[str, Any]:
    body = request.json()
    given = body if isinstance(body, dict) else dict(parse_qsl(request.body.decode("latin-1")))
    return {**dict(parse_qsl(request.location.query)), **given}


def _is_otlp_export(request: Request) -> bool:
    if request.method != "POST" or not _OTLP_PATH.search(request.path):
        return False
    body = request.json()
    is_protobuf = "protobuf" in request.headers.get("content-type", "")
    return is_protobuf or (isinstance(body, dict) and not _OTLP_KEYS.isdisjoint(body))


def is_otlp_rpc(method: str) -> bool:
    return method.startswith("/opentelemetry.proto.collector.")


def _is_mcp_upkeep(request: Request) -> bool:
    """Say whether it opens or ends an MCP session, lists or reads, or answers the server."""
    if request.method == "DELETE":
        return "mcp-session-id" in request.headers
    message = _rpc_message(request)
    if "method" in message:
        return _MCP_READ.fullmatch(str(message["method"])) is not None
    return "result" in message or "error" in message


def mcp_tool_called(request: Request) -> str | None:
    message = _rpc_message(request)
    is_call = message.get("method") == "tools/call" and isinstance(message.get("params"), dict)
    return str(message["params"].get("name")) if is_call else None


def _rpc_message(request: Request) -> dict[str, Any]:
    body = request.json()
    return body if request.method == "POST" and isinstance(body, dict) and "jsonrpc" in body else {}

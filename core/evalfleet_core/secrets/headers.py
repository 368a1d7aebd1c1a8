"""The HTTP headers that carry credentials."""

import functools
import re
from typing import Any

from evalfleet_core.base.values import REDACTED
from evalfleet_core.secrets.recognising import Kind, kind_of

_CREDENTIAL_HEADER = re.compile(r"(authorization|cookie|key|token|secret)$", re.I)
_HEADER_ATTRIBUTES = ("http.request.header.", "http.response.header.", "rpc.grpc.request.metadata.")
"""The start of the name under which OpenTelemetry's instrumentors put a header on a span."""
_TEXT_MEMBER = re.compile(r'"([\w-]+)":"(?:[^"\\]+|\\.)*+"')


@functools.lru_cache(256)
def is_credential_header(name: str) -> bool:
    return bool(_CREDENTIAL_HEADER.search(name)) and kind_of(name) is not Kind.LABEL


def without_credentials(attributes: dict[str, Any]) -> dict[str, Any]:
    """Redact, in place, the attributes of a span that are such headers, whatever their values."""
    for key in attributes:
        if key.startswith(_HEADER_ATTRIBUTES) and is_credential_header(key):
            attributes[key] = REDACTED
    return attributes


def without_credentials_in(compact_json: str) -> str:
    """Redact what a request's body gives its provider to sign in with elsewhere, as at an MCP server."""

    def redacted(member: re.Match[str]) -> str:
        name = member[1]
        is_secret = (
            is_credential_header(name) or kind_of(name) is Kind.PASSWORD or "connection" in name.lower()
        )
        return f'"{name}":"{REDACTED}"' if is_secret else member[0]

    return _TEXT_MEMBER.sub(redacted, compact_json)

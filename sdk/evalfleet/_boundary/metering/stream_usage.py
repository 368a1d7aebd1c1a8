"""Asking an OpenAI stream for the usage that the agent did not ask for, and taking it out of what the agent gets."""

import json
import re

from evalfleet._boundary.request import Request
from evalfleet._boundary.rules.replies import at, parsed

_NULL_USAGE = re.compile(rb',\s*"usage":\s*null|"usage":\s*null,\s*')
_USAGE = re.compile(rb'"usage":\s*\{')
_SIGNED = ("content-md5", "content-digest", "digest", "x-amz-content-sha256", "signature")

refusers: set[str] = set()
"""The addresses that have refused the option, and answered without it."""


def asking_for_usage(request: Request, url: str) -> bytes | None:
    """Return the request's body with the option added, if it is a stream that lacks it and may be changed."""
    body = request.json()
    if not (at(body, "stream") is True and request.path.rstrip("/").endswith("/completions")):
        return None
    options, headers = body.get("stream_options") or {}, request.headers
    if not isinstance(options, dict) or options.get("include_usage") or url in refusers:
        return None
    if headers.get("authorization", "").startswith("AWS4") or any(name in headers for name in _SIGNED):
        return None
    if "stream_options" not in body and request.body.endswith(b"}"):  # The prompt need not be written again.
        return request.body[:-1] + b',"stream_options":{"include_usage":true}}'
    return json.dumps({**body, "stream_options": {**options, "include_usage": True}}).encode()


class WithoutUsage:
    """A filter that makes a stream what it would have been without the option."""

    def __init__(self) -> None:
        self._partial = b""
        self._is_dropping = False

    def filter(self, chunk: bytes) -> bytes:
        """Return what the agent gets of this chunk. The end of a line is waited for."""
        *lines, self._partial = (self._partial + chunk).split(b"\n")
        return b"".join(self._kept(line + b"\n") for line in lines)

    def rest(self) -> bytes:
        last, self._partial = self._partial, b""
        return self._kept(last)

    def _kept(self, line: bytes) -> bytes:
        was_dropping, self._is_dropping = self._is_dropping, False
        if not line.startswith(b"data:"):
            return b"" if was_dropping and not line.strip() else line
        # Usage on an event that has a choice is some providers' habit, asked for or not.
        if _USAGE.search(line) and isinstance(event := parsed(line[5:]), dict):
            self._is_dropping = not (event.get("choices") or event.get("error"))
        return b"" if self._is_dropping else _NULL_USAGE.sub(b"", line, count=1)

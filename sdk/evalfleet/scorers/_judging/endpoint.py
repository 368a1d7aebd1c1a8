"""Sending a judge's or a simulated user's requests to an OpenAI-compatible chat completions endpoint."""

import contextlib
import functools
import json
import os
from collections.abc import Mapping
from contextlib import AbstractAsyncContextManager
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from evalfleet.scorers._reading.outputs import parts_text
from evalfleet_core.base.checks import json_fault, quote
from evalfleet_core.base.errors import InputError
from evalfleet_core.base.values import clip, to_json
from evalfleet_core.secrets.known import hide_variable
from evalfleet_core.secrets.recognising import Kind

if TYPE_CHECKING:
    import ssl

_CONNECT_TIMEOUT_S = 10


class Endpoint:
    """The address and key of a judge's requests. It is not frozen, so none of it is part of a scorer's version."""

    def __init__(
        self,
        base_url: str | None,
        api_key_env: str,
        rate_limit: AbstractAsyncContextManager[Any] | None,
        who: str = "judge",
    ) -> None:
        self._url = _completions_url(os.environ.get("OPENAI_BASE_URL") if base_url is None else base_url, who)
        self._who = who
        if not isinstance(api_key_env, str) or not api_key_env.isidentifier():
            # The value is not quoted, because it may be the key itself.
            raise InputError('api_key_env is the name of an environment variable, such as "OPENAI_API_KEY".')
        if not isinstance(rate_limit, AbstractAsyncContextManager | None):
            raise InputError(f"rate_limit takes evalfleet.rate_limit(...), not {quote(rate_limit)}.")
        self._api_key_env = api_key_env
        self._rate_limit = rate_limit or contextlib.nullcontext()

    async def complete(self, body: Mapping[str, Any]) -> str:
        """Return the reply's text. httpx's errors pass through, for a retry to see."""
        import httpx

        headers = {"Content-Type": "application/json"}
        if key := os.environ.get(self._api_key_env, "").strip():
            if not (key.isascii() and key.isprintable()):
                raise ValueError(f"{self._api_key_env} holds a character that no key has. Set it again.")
            hide_variable(self._api_key_env, key, Kind.CREDENTIAL)
            headers["Authorization"] = f"Bearer {key}"
        # A client lasts one request, since it belongs to a loop. `scorer_timeout_s` bounds the reply.
        timeout = httpx.Timeout(None, connect=_CONNECT_TIMEOUT_S)
        async with httpx.AsyncClient(verify=_tls(), timeout=timeout) as client, self._rate_limit:
            try:
                response = await client.post(self._url, content=to_json(body), headers=headers)
            except httpx.TransportError as error:
                error.args = (
                    f"No answer from the {self._who} at {urlsplit(self._url).netloc}. {error}".strip(),
                )
                raise
        if not response.is_success:
            hint = f" Check {self._api_key_env}." if response.status_code == 401 else ""
            message = (
                f"The {self._who} answered HTTP {response.status_code}: {clip(response.text, 500)}{hint}"
            )
            raise httpx.HTTPStatusError(message, request=response.request, response=response)
        try:
            reply = response.json()
            content = reply["choices"][0]["message"].get("content")
            text = str((parts_text(content, "") if isinstance(content, list) else content) or "")
        except (ValueError, LookupError, TypeError, AttributeError):
            raise ValueError(
                f"The {self._who}'s answer is no chat completion: {clip(response.text, 500)}"
            ) from None
        return text


def read_settings(settings: Any, who: str) -> str:
    """Return the further fields of a request, as JSON."""
    if not isinstance(settings, dict):
        raise InputError(f'settings is a dict, such as {{"temperature": 0}}, not {quote(settings)}.')
    if fault := json_fault(settings):
        raise InputError(f"settings{fault}")
    if taken := settings.keys() & {"model", "messages", "stream"}:
        raise InputError(f"The {who} decides {min(taken)!r}, so leave it out of settings.")
    return json.dumps(settings, sort_keys=True)


def _completions_url(base_url: Any, who: str) -> str:
    advice = "Give base_url=, or set OPENAI_BASE_URL, to an address such as http://127.0.0.1:8000/v1."
    if not base_url:
        raise InputError(f"The {who} has no endpoint. {advice}")
    try:
        parts = urlsplit(base_url.strip())
        usable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except (ValueError, AttributeError):
        usable = False
    if not usable:
        raise InputError(f"The {who}'s endpoint is not an http or https URL. {advice}")
    if "@" in parts.netloc:
        raise InputError(f"The {who}'s endpoint holds credentials. Put the key in the environment instead.")
    path = parts.path.rstrip("/").removesuffix("/chat/completions")
    return str(parts._replace(path=f"{path}/chat/completions").geturl())


@functools.cache
def _tls() -> "ssl.SSLContext":
    """Return one shared context, because loading the certificates takes far longer than a request."""
    import httpx

    return httpx.create_ssl_context()

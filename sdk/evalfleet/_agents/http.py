"""An agent behind HTTP."""

import functools
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from evalfleet._agents.adapters import Agent, per_trial
from evalfleet_core.base.checks import quote
from evalfleet_core.base.errors import InputError
from evalfleet_core.base.values import clip, redact, to_json

if TYPE_CHECKING:
    import ssl


def http_agent(
    url: str,
    *,
    headers: Mapping[str, str] | None = None,
    body: Callable[[Any, str], Any] | None = None,
    output: Callable[[Any], Any] | None = None,
) -> Agent:
    """Return a task that posts JSON to a remote agent, with the trial's W3C trace context, and gives its answer.

    The request is `{"input": ..., "session_id": ...}`, or else `body(input, session_id)`. The answer is the
    response's JSON or text, or else `output` of that. Any status but 2xx raises `httpx.HTTPStatusError`.
    The side-effect guard does not reach into a remote agent.
    """
    if not isinstance(url, str) or not url.lower().startswith(("http://", "https://")):
        raise InputError(f"http_agent needs a URL that starts with http:// or https://, not {quote(url)}.")
    for name, fn in {"body": body, "output": output}.items():
        if fn is not None and not callable(fn):
            raise InputError(f"http_agent's {name} must be a function, not {quote(fn)}.")

    async def connect(session_id: str) -> Agent:
        async def ask(input: Any) -> Any:
            request = body(input, session_id) if body else {"input": input, "session_id": session_id}
            answer = await _post(url, headers or {}, request)
            return output(answer) if output else answer

        return ask

    return per_trial(connect)


async def _post(url: str, headers: Mapping[str, str], request: Any) -> Any:
    import httpx
    from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

    sent = httpx.Headers({"Content-Type": "application/json"})
    sent.update(headers)
    TraceContextTextMapPropagator().inject(sent)
    # A shared client would be tied to one loop, and carry cookies between trials. The trial has the deadline.
    async with httpx.AsyncClient(verify=_certificates(), timeout=None) as client:
        response = await client.post(url, content=to_json(request), headers=sent)
    if not response.is_success:
        # httpx's own message has the URL's password and query, and not the reply.
        where, reply = response.url.copy_with(userinfo=b"", query=None), clip(redact(response.text), 500)
        message = f"{where} answered {response.status_code} {response.reason_phrase}: {reply}"
        raise httpx.HTTPStatusError(message, request=response.request, response=response)
    kind = response.headers.get("Content-Type", "").partition(";")[0].strip().lower()
    return response.json() if response.content and kind.endswith(("/json", "+json")) else response.text


@functools.cache
def _certificates() -> "ssl.SSLContext":
    """Load the certificates once, since that is most of a new client's cost."""
    import httpx

    return httpx.create_ssl_context()

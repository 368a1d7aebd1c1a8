"""The path of a request to a model."""

import functools
from contextvars import ContextVar

from evalfleet._boundary.blocks import block, general_url
from evalfleet._boundary.client import Client, Response
from evalfleet._boundary.connections import judged
from evalfleet._boundary.holding.sending import Sending
from evalfleet._boundary.incoming import Incoming, Listener, end_all
from evalfleet._boundary.metering import calls
from evalfleet._boundary.policy import Policy
from evalfleet._boundary.replaying.digests import Question
from evalfleet._boundary.replaying.hearing import Hearing
from evalfleet._boundary.request import Reply, Request
from evalfleet._boundary.rules import models
from evalfleet._runtime import guard
from evalfleet._runtime.scope import scope
from evalfleet._tools import requested
from evalfleet_core.recordings import Exchange

_sending: ContextVar[bool] = ContextVar("evalfleet.sending", default=False)
"""Whether a model request is being sent. urllib3's own retry is a request within that one."""


async def call_model(
    policy: Policy, endpoint: models.Endpoint, request: Request, client: Client[Response]
) -> Response:
    if _sending.get():
        return await client.send()
    _check_remote_tools(policy, request)
    trial = guard.likely_trial()
    tools = requested.listener(trial, policy, request) if endpoint.asks_for_tools else None
    question = Question.of(request, endpoint)
    recorded = trial.recorded if trial else None
    replayed = recorded.take(question, endpoint.operation in calls.PROMPTED) if recorded else None
    if recorded and replayed:
        await recorded.wait_for_turn(replayed.exchange, client.is_async)
    sending = Sending(trial, trial.holds, request, client) if trial and trial.holds and not replayed else None
    call = calls.start(trial, request, endpoint)
    hearing = Hearing(trial, question, call, sending, replayed) if trial else None
    # The tools hear after the call, since a reply is paid for even if a tool that it asks for is stopped.
    listeners: list[Listener] = [each for each in (hearing, call, tools, sending) if each]
    if replayed:
        if trial and trial.holds:
            trial.holds.note_replayed(request)
        if call:
            call.replayed = replayed.source, replayed.exchange.duration_ms / 1000
        return await client.answer(await _given_again(replayed.exchange, listeners))
    send = functools.partial(sending.open, call) if sending else client.open
    token = _sending.set(True)
    try:
        with judged():
            incoming = await send(call.body if call else None)
            if call and call.takes_back(incoming.status):
                await incoming.close()
                incoming = await send(request.body)
    except BaseException as error:
        end_all(listeners, error)
        raise
    finally:
        _sending.reset(token)
    await incoming.hand_over(listeners)
    return await client.deliver(incoming)


async def _given_again(exchange: Exchange, listeners: list[Listener]) -> Reply:
    """Pass a recorded reply by the listeners, as if it had come at once. Only a replay is given flawed ones."""
    if exchange.status is None:
        end_all(listeners, error := ConnectionError("This request got no reply when it was recorded."))
        raise error
    incoming = Incoming.at_hand(exchange.status, exchange.form.items(), exchange.content())
    await incoming.hand_over(listeners)
    headers, body = dict(incoming.framed_headers()), incoming.whole or b""
    if exchange.flaw == "cut":  # A caller that reads on to the end then finds the connection dropped.
        headers["Content-Length"] = str(len(body) + 1)
    return Reply(exchange.status, headers, body)


def _check_remote_tools(policy: Policy, request: Request) -> None:
    for server in models.remote_mcp_servers(request.json() or {}):
        remote = Request("POST", server if "://" in server else f"https://{server}")
        if not (scope.get().allowed or policy.allow.covers_request(remote)):
            shown = general_url(remote.location) if "://" in server else server
            reason = (
                f"The request would have the provider call the tools of the MCP server {shown}, which no stub "
                f'can answer. Connect to it from the agent, or add allow=["{shown}"].'
            )
            block(f"MCP server {shown}, through the provider", allow=shown, reason=reason)

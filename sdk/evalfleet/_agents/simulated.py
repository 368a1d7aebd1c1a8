"""A conversation's user, played by a model."""

import json
from collections.abc import Callable, Mapping
from contextlib import AbstractAsyncContextManager
from typing import Any

from evalfleet._declare.budget import Budget
from evalfleet._declare.case import Case
from evalfleet._runtime.role import role
from evalfleet.scorers._judging.endpoint import Endpoint, read_settings
from evalfleet.scorers._reading.outputs import parts_text
from evalfleet_core.base.checks import check_name, quote
from evalfleet_core.base.errors import InputError

END = "[END]"
_WHO = "simulated user"
_RULES = f"""\
You are playing a person who is talking to an assistant. Write only that person's next message, briefly and in \
their own words. Never speak for the assistant. Give details when they are asked for, and make up no fact that \
you were not given. Once the person has what they came for, or it is plain that they will not get it, write \
{END} and nothing else. Do not write it while the assistant is waiting for an answer or has yet to act."""
_OPENING = "(The conversation begins. Write your first message.)"


def simulated_user(
    model: str,
    *,
    instructions: str | Callable[[Case], str] | None = None,
    budget: Budget | None = None,
    base_url: str | None = None,
    api_key_env: str = "OPENAI_API_KEY",
    settings: dict[str, Any] | None = None,
    rate_limit: AbstractAsyncContextManager[Any] | None = None,
) -> Callable[[list[dict[str, Any]], Case], Any]:
    """Return a `user` for `conversation`, whose turns come from an OpenAI-compatible endpoint.

    Called from async code, it returns an awaitable.

    Args:
        instructions: Who the user is and what they want, or a function of the case that says so. By default,
            it is the case's input where that is a dict, and otherwise the user goes on from the opening turns.
        budget: What the user may use in each trial.
        base_url: The endpoint's address. The default is `OPENAI_BASE_URL`.
        api_key_env: The name of the variable that holds its key.
        settings: More fields of the request, such as `temperature`.
        rate_limit: An `evalfleet.rate_limit(...)` for its requests.
    """
    check_name("The simulated user's model", model)
    if not (isinstance(instructions, str | None) or callable(instructions)):
        raise InputError(f"instructions is text, or a function of the case, not {quote(instructions)}.")
    fields = json.loads(read_settings({} if settings is None else settings, _WHO))
    endpoint, as_user = Endpoint(base_url, api_key_env, rate_limit, _WHO), role("user", budget=budget)

    async def speak(messages: list[dict[str, Any]], case: Case) -> str | None:
        with as_user:
            prompt = prompt_for(messages, _scenario(instructions, case))
            return read_turn(await endpoint.complete({**fields, "model": model, "messages": prompt}))

    def user(messages: list[dict[str, Any]], case: Case) -> Any:
        import asyncio

        try:
            asyncio.get_running_loop()
        except RuntimeError:
            pass  # It is not an `async def`, so that a sync agent can keep to one thread.
        else:
            return speak(messages, case)
        return asyncio.run(speak(messages, case))

    return user


def prompt_for(messages: list[dict[str, Any]], scenario: str) -> list[dict[str, str]]:
    """Return the conversation from the user's side, where its own turns are the model's. It sees no system message."""
    prompt = [
        {"role": "system", "content": f"{_RULES}\n\nThe person:\n{scenario}" if scenario else _RULES},
        {"role": "user", "content": _OPENING},
    ]
    for message in messages:
        side, content = (
            {"user": "assistant", "assistant": "user"}.get(message["role"]),
            message.get("content"),
        )
        text = _as_text(parts_text(content, "\n") or content if isinstance(content, list) else content)
        # Some servers refuse an empty message, or two in a row from one side.
        if side == prompt[-1]["role"]:
            prompt[-1]["content"] += f"\n\n{text}"
        elif side:
            prompt.append({"role": side, "content": text.strip() or "(Nothing was said.)"})
    return prompt


def read_turn(reply: str) -> str | None:
    """Return what the user says, or None at the end. Words beside the end mark are a turn: they may be a "yes"."""
    said = reply.rpartition("</think>")[2].strip()
    if not said:
        raise ValueError("The simulated user's model gave an empty reply.")
    rest = said.replace(END, "").strip()
    return rest if rest == said or any(map(str.isalnum, rest)) else None


def _scenario(instructions: str | Callable[[Case], str] | None, case: Case) -> str:
    if instructions is not None:
        return _as_text(instructions(case) if callable(instructions) else instructions)
    return _as_text(case.input) if isinstance(case.input, Mapping) and "role" not in case.input else ""


def _as_text(value: Any) -> str:
    if isinstance(value, str | None):
        return value or ""
    return json.dumps(value, ensure_ascii=False, default=str)

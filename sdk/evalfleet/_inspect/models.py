"""Counting Inspect's model roles apart from the agent, and the models that run in this process."""

import copy
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

from inspect_ai.model import Model, ModelOutput, get_model

from evalfleet._inspect import internals
from evalfleet._runtime.patches import patches
from evalfleet._runtime.record_usage import record_usage
from evalfleet._runtime.role import role
from evalfleet._runtime.trial import current_trial

_PROVIDERS = "inspect_ai.model._providers."
_IN_PROCESS = ("mockllm", "hf", "transformer_lens", "nnterp")


@patches.once
def install() -> None:
    patches.wrap(Model, "generate", _generate)
    patches.wrap(Model, "generate_loop", _generate_loop)
    patches.wrap(internals.model_module, "active_model", _active_model)


async def _generate(generate: Callable[..., Any], model: Model, *args: Any, **kwargs: Any) -> Any:
    with _playing(model.role):
        output: ModelOutput = await generate(model, *args, **kwargs)
        provider = type(model.api).__module__
        is_remote = provider.startswith(_PROVIDERS) and provider.removeprefix(_PROVIDERS) not in _IN_PROCESS
        if (usage := output.usage) and not is_remote:
            cached = usage.input_tokens_cache_read or 0
            read = usage.input_tokens + cached + (usage.input_tokens_cache_write or 0)
            record_usage(
                model.name, input_tokens=read, output_tokens=usage.output_tokens, cached_tokens=cached
            )
        return output


async def _generate_loop(generate_loop: Callable[..., Any], model: Model, *args: Any, **kwargs: Any) -> Any:
    """Keep a role's tool calls from being the agent's."""
    with _playing(model.role):
        return await generate_loop(model, *args, **kwargs)


def _playing(name: str | None) -> AbstractContextManager[None]:
    """Enter the role, if the agent has called on it. A scorer's calls are the scorers', whichever model it asks."""
    trial = current_trial()
    if name in (None, "agent") or trial is None or trial.part != "agent":
        return nullcontext()
    plain = "".join(letter if letter.isalnum() or letter == "-" else "_" for letter in str(name))[:40]
    return role("grader" if plain in ("", "scorers") else plain)


def _active_model(active_model: Callable[[], Model | None]) -> Model | None:
    """Keep the role that `get_model` was asked for, where none was set and it falls back on the agent's model.

    Tasks have bound `get_model` itself by now, so the role is read from its frame.
    """
    model, caller = active_model(), sys._getframe(2)
    if model is None or caller.f_code is not get_model.__code__ or not (name := caller.f_locals["role"]):
        return model
    standing_in = copy.copy(model)
    # Inspect gives the task's settings and limits only to the very object that is active.
    for method in ("generate", "generate_loop"):
        setattr(standing_in, method, partial(_as_role, name, getattr(model, method)))
    return standing_in


async def _as_role(name: str, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with _playing(name):
        return await method(*args, **kwargs)

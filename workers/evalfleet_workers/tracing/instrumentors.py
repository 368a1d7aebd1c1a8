"""Switching on the installed instrumentor of each model library that the agent imports."""

import functools
import importlib
import logging
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import TYPE_CHECKING

from opentelemetry.trace import TracerProvider
from wrapt import register_post_import_hook

from evalfleet_core.base.values import describe_error

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint

log = logging.getLogger(__name__)

_SAME_NAME = (
    *("agno", "anthropic", "cohere", "crewai", "dspy", "groq", "litellm"),
    *("mistralai", "ollama", "openai", "smolagents", "vertexai"),
)
_ENTRY_POINTS = {
    **{library: library for library in _SAME_NAME},
    "agents": "openai_agents",
    "boto3": "bedrock",
    "google.genai": "google_genai",
    "langchain_core.runnables.base": "langchain",
    "llama_index.core": "llama_index",
}
"""By the module whose import shows that a library is in use, the name of its instrumentors' entry points."""

_CAPTURE_CONTENT = "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT"
_environment = threading.RLock()


@functools.cache
def switch_on(provider: TracerProvider) -> None:
    """Call it once the eval is imported, so that an instrumentor that the agent sets up itself is left alone."""
    for module, name in _ENTRY_POINTS.items():
        register_post_import_hook(functools.partial(_instrument, name, provider), module)
    register_post_import_hook(functools.partial(_instrument_pydantic_ai, provider), "pydantic_ai")


def _instrument(name: str, provider: TracerProvider, module: ModuleType) -> None:
    from importlib.metadata import entry_points

    installed = entry_points(group="opentelemetry_instrumentor")
    offered = [entry for entry in installed if entry.name.replace("-", "_") == name]
    with _warning_on_failure(name):
        if offered and not any(map(_is_on, offered)):
            _start(min(offered, key=_preference), provider)


def _is_on(entry: "EntryPoint") -> bool:
    return entry.module in sys.modules and bool(entry.load()().is_instrumented_by_opentelemetry)


def _preference(entry: "EntryPoint") -> tuple[bool, str]:
    """One instrumentor is enough for a library, and OpenTelemetry's current one comes first."""
    return not entry.module.startswith("opentelemetry.instrumentation.genai."), entry.module


def _start(entry: "EntryPoint", provider: TracerProvider) -> None:
    instrumentor = entry.load()()
    # Without content a tool's span has no arguments. The setting is taken back, or the agent's own
    # instrumentors would start sending prompts to its exporters.
    with _environment:
        unset = _CAPTURE_CONTENT not in os.environ
        os.environ.setdefault(_CAPTURE_CONTENT, "SPAN_ONLY")
        try:
            # The check would refuse LangGraph without the `langchain` package, which it does not need.
            instrumentor.instrument(tracer_provider=provider, skip_dep_check=True)
        finally:
            if unset:
                del os.environ[_CAPTURE_CONTENT]


def _instrument_pydantic_ai(provider: TracerProvider, module: ModuleType) -> None:
    with _warning_on_failure("pydantic_ai"):
        if getattr(module.Agent, "_instrument_default", False) is False:
            settings = importlib.import_module("pydantic_ai.models.instrumented").InstrumentationSettings
            module.Agent.instrument_all(settings(tracer_provider=provider))


@contextmanager
def _warning_on_failure(name: str) -> Iterator[None]:
    """An instrumentor that does not fit its library's version must not fail the agent's import."""
    try:
        yield
    except Exception as error:
        log.warning(
            "Calls through %s are not traced: its instrumentor failed. %s", name, describe_error(error)
        )

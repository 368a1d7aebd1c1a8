"""Switching on the installed instrumentor of each agent framework that is imported.

The boundary counts model calls without one. An instrumentor adds a framework's own steps and tools, and the
models that it reaches in this process or by gRPC.
"""

import functools
import logging
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from evalfleet._runtime.collector import own_provider
from evalfleet._runtime.patches import patches
from evalfleet_core.base.values import describe_error

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint

log = logging.getLogger(__name__)

_ENTRY_POINTS = {
    **{library: library for library in ("agno", "crewai", "dspy", "smolagents", "vertexai")},
    "agents": "openai_agents",
    "langchain_core.runnables.base": "langchain",
    "llama_index.core": "llama_index",
}
"""The name of a library's instrumentors' entry points, by the module whose import shows that it is in use."""

CAPTURE_CONTENT = "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT"
_environment = threading.RLock()


@patches.once
def instrument_model_libraries() -> None:
    """Instrument each library as it is imported, unless the eval, which is imported first, has done so itself."""
    disabled = os.environ.get("OTEL_PYTHON_DISABLED_INSTRUMENTATIONS", "").replace(" ", "").split(",")
    for module, name in _ENTRY_POINTS.items():
        if name not in disabled and "*" not in disabled:
            patches.after_import(module, functools.partial(_instrument, name))


def _instrument(name: str) -> None:
    from importlib.metadata import entry_points

    installed = entry_points(group="opentelemetry_instrumentor")
    offered = [entry for entry in installed if entry.name.replace("-", "_") == name]
    with _warning_on_failure(name):
        if offered and not any(map(_is_on, offered)):
            _start(min(offered, key=_preference))


def _is_on(entry: "EntryPoint") -> bool:
    return entry.module in sys.modules and bool(entry.load()().is_instrumented_by_opentelemetry)


def _preference(entry: "EntryPoint") -> tuple[bool, str]:
    """Rank a library's instrumentors, of which one is enough. OpenTelemetry's current one comes first."""
    return not entry.module.startswith("opentelemetry.instrumentation.genai."), entry.module


def _start(entry: "EntryPoint") -> None:
    instrumentor = entry.load()()
    # Without content a tool's span has no arguments. The setting is taken back, or the agent's own
    # instrumentors would start sending prompts to its exporters.
    with _environment:
        unset = CAPTURE_CONTENT not in os.environ
        os.environ.setdefault(CAPTURE_CONTENT, "SPAN_ONLY")
        try:
            # The check would refuse LangGraph without the `langchain` package, which it does not need.
            instrumentor.instrument(tracer_provider=own_provider(), skip_dep_check=True)
            patches.on_removal(_warning_on_failure(entry.name)(instrumentor.uninstrument))
        finally:
            if unset:
                del os.environ[CAPTURE_CONTENT]


@contextmanager
def _warning_on_failure(name: str) -> Iterator[None]:
    """Turn an error into a warning: an instrumentor that does not fit its library must not fail the agent."""
    try:
        yield
    except Exception as error:
        log.warning(
            "Calls through %s are not traced: its instrumentor failed. %s", name, describe_error(error)
        )


def captures_content() -> bool:
    """Say whether what models are told and say may be stored."""
    return os.environ.get(CAPTURE_CONTENT, "").upper() not in ("NO_CONTENT", "FALSE")

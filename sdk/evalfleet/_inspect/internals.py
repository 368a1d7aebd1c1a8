"""All that the bridge takes from Inspect's private modules. A test fails when any of it shifts."""

import contextvars
import importlib

from inspect_ai._eval.task.results import eval_results
from inspect_ai._util.error import PrerequisiteError
from inspect_ai._util.registry import is_registry_object, registry_lookup, registry_params
from inspect_ai.log._samples import sample_active
from inspect_ai.model import _call_tools as call_tools
from inspect_ai.model import _model as model_module
from inspect_ai.model._assistant_internal import init_sample_assistant_internal
from inspect_ai.model._model import init_active_model, init_model_roles
from inspect_ai.model._util import resolve_model_roles
from inspect_ai.scorer._scorer import scorer_metrics, unique_scorer_name
from inspect_ai.solver import TaskState
from inspect_ai.util._display import init_display_type
from inspect_ai.util._sandbox import local as local_sandbox
from inspect_ai.util._sandbox.docker import docker as docker_sandbox
from inspect_ai.util._sandbox.registry import registry_find_sandboxenv

from evalfleet_core.base.startup import importing

__all__ = [
    "PrerequisiteError",
    "call_tools",
    "docker_sandbox",
    "eval_results",
    "import_ahead",
    "init_active_model",
    "init_display_type",
    "init_model_roles",
    "is_registry_object",
    "local_sandbox",
    "model_module",
    "registry_find_sandboxenv",
    "registry_lookup",
    "registry_params",
    "resolve_model_roles",
    "sample_active",
    "scorer_metrics",
    "set_epoch",
    "unique_scorer_name",
]


def import_ahead() -> None:
    """Import what an eval and its first sample otherwise would, for seconds, on the loop that trials share."""
    with importing():
        importlib.import_module("inspect_ai.agent._acp.server")
        contextvars.Context().run(init_sample_assistant_internal)


def set_epoch(state: TaskState, epoch: int) -> None:
    state._epoch = epoch

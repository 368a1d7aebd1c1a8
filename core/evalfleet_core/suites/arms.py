"""An experiment's arm: the values that a sweep gave it."""

from collections.abc import Mapping
from typing import Any

from evalfleet_core.base.figures import as_text
from evalfleet_core.model.experiments import PublicExperiment


def arm_of(experiment: PublicExperiment) -> dict[str, Any]:
    """Return each swept key's value. Outside a sweep there is none."""
    keys = experiment["plan"].get("sweep_keys", ()) if experiment["plan"] else ()
    return {key: experiment["config"].get(key) for key in keys}


def settings_label(settings: Mapping[str, Any]) -> str:
    return ", ".join(f"{key}={as_text(value)}" for key, value in settings.items())


def arm_label(experiment: PublicExperiment) -> str:
    """Return a label such as `model=small, temperature=0`. It is the user's text, and not yet safe to print."""
    return settings_label(arm_of(experiment))


def member_label(experiment: PublicExperiment) -> str:
    """Return what tells an experiment from the others of its suite, such as `orders [model=small]`."""
    arm = arm_label(experiment)
    return f"{experiment['name']} [{arm}]" if arm else experiment["name"]

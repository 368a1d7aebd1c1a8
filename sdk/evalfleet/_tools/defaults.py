"""The defaults of a tool's parameters, which scorers fill in before they compare calls."""

import enum
import inspect
from collections.abc import Mapping
from typing import Any

from evalfleet_core.base.checks import json_fault


def signature_defaults(signature: inspect.Signature) -> dict[str, Any]:
    """Return those defaults that JSON can carry, which leaves out sentinels."""
    given = {name: parameter.default for name, parameter in signature.parameters.items()}
    plain = {name: value.value if isinstance(value, enum.Enum) else value for name, value in given.items()}
    return {name: value for name, value in plain.items() if not json_fault(value)}


def schema_defaults(schema: object) -> dict[str, Any]:
    """Return the defaults in a JSON Schema of a tool's arguments."""
    properties = schema.get("properties") if isinstance(schema, Mapping) else None
    if not isinstance(properties, Mapping):
        return {}
    return {
        name: own["default"]
        for name, own in properties.items()
        if isinstance(own, Mapping) and "default" in own
    }

"""Placeholders for the keys and addresses that a trial's runner had, and that this machine lacks.

A client library refuses to start without them, though no request is going to be sent.
"""

import os
from collections.abc import Iterable
from pathlib import Path

from evalfleet_core.base.values import hide
from evalfleet_core.model.results import Trace
from evalfleet_core.secrets.known import text_at
from evalfleet_core.secrets.references import addresses_in, reference
from evalfleet_core.traces import attributes as attrs
from evalfleet_workers.execution.secrets import PROVIDER_ADDRESSES
from evalfleet_workers.project import variables

_SECRET = "absent-0f3a9c71e5d84b26"
"""It is redacted, so what quotes it comes out as it was stored."""
_ADDRESS = "http://replay.invalid/v1"
_USUAL = "OPENAI_API_KEY,ANTHROPIC_API_KEY"
"""For a trial whose process died before its agent's span said what it had."""


def stand_in_for_variables(trace: Trace, env_files: Iterable[Path]) -> None:
    agent = next((span for span in trace["spans"] if span["name"] == attrs.AGENT), None)
    names = agent["attributes"].get(attrs.ACCESS_VARIABLES, "") if agent else _USUAL
    for name in set(filter(None, names.split(","))).difference(os.environ, *map(variables.read, env_files)):
        os.environ[name] = _ADDRESS if name in PROVIDER_ADDRESSES else _SECRET


def without_absent_secrets(stored: str) -> str:
    """Return the JSON of a config or a case, with a placeholder for each secret that cannot be had here."""
    hide([_SECRET])
    for address in addresses_in(stored):
        if text_at(address) is None:
            stored = stored.replace(reference(address), _SECRET)
    return stored

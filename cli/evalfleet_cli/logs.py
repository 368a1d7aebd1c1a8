"""Logging for the commands that keep running."""

import json
import logging
import os
from datetime import UTC, datetime

import click

from evalfleet_core.base.errors import InputError
from evalfleet_core.base.figures import safe

_OUR_PACKAGES = (
    "evalfleet",
    "evalfleet_core",
    "evalfleet_orchestrator",
    "evalfleet_registry",
    "evalfleet_workers",
)
_LEVELS = ("debug", "info", "warning", "error")
_FIELDS = ("experiment_id", "case_id", "trial", "attempt")
"""What a record may carry as `extra`."""


def _fields(record: logging.LogRecord) -> dict[str, object]:
    return {name: getattr(record, name) for name in _FIELDS if hasattr(record, name)}


class _TextFormatter(logging.Formatter):
    """The plain format. Case ids and agents' errors in a message cannot pass for log lines of their own."""

    def __init__(self) -> None:
        super().__init__("%(asctime)s %(levelname)-7s %(message)s", "%Y-%m-%dT%H:%M:%S%z")

    def formatMessage(self, record: logging.LogRecord) -> str:
        pairs = (f"{name}={json.dumps(value, ensure_ascii=False)}" for name, value in _fields(record).items())
        return " ".join([super().formatMessage(record), *pairs])

    def format(self, record: logging.LogRecord) -> str:
        return safe(super().format(record), multiline=True).replace("\n", "\n    ")


class _JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        entry = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage(),
            **_fields(record),
        }
        if record.exc_info:
            entry["exception"] = self.formatException(record.exc_info)
        return json.dumps(entry)


_FORMATTERS = {"text": _TextFormatter, "json": _JsonFormatter}

log_format = click.option(
    "--log-format",
    type=click.Choice(list(_FORMATTERS)),
    default="text",
    show_default=True,
    envvar="EVALFLEET_LOG_FORMAT",
    show_envvar=True,
    help="json writes one object a line.",
)


def log_to_stderr(log_format: str = "text") -> None:
    """Log our own messages, and only the warnings of libraries, which report every request and task."""
    name = os.environ.get("EVALFLEET_LOG_LEVEL", "").strip().lower() or "info"
    if name not in _LEVELS:
        raise InputError(f"EVALFLEET_LOG_LEVEL must be one of {', '.join(_LEVELS)}, not {name!r}.")
    level = logging.getLevelNamesMapping()[name.upper()]
    handler = logging.StreamHandler()
    handler.setFormatter(_FORMATTERS[log_format]())
    logging.basicConfig(level=max(level, logging.WARNING), handlers=[handler])
    logging.captureWarnings(True)
    for package in _OUR_PACKAGES:
        logging.getLogger(package).setLevel(level)

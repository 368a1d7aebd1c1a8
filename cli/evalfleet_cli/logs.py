"""Logging for the commands that keep running."""

import logging

from evalfleet_cli.render.text import safe

_OUR_PACKAGES = ("evalfleet", "evalfleet_orchestrator", "evalfleet_registry", "evalfleet_workers")


class _Formatter(logging.Formatter):
    """Messages quote case ids and agents' errors, which must not pass for log lines of their own."""

    def format(self, record: logging.LogRecord) -> str:
        return safe(super().format(record), multiline=True).replace("\n", "\n    ")


def log_to_stderr() -> None:
    """Show our own news, and only the warnings of libraries, which report every request and task."""
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter("%(asctime)s %(levelname)-7s %(message)s", "%Y-%m-%dT%H:%M:%S%z"))
    logging.basicConfig(level=logging.WARNING, handlers=[handler])
    for package in _OUR_PACKAGES:
        logging.getLogger(package).setLevel(logging.INFO)

"""Keeping the environment's secrets out of what is stored."""

import os
import re

from evalfleet._values import hide

MIN_SECRET_CHARS = 10
"""Redacting a shorter value would garble ordinary text."""

_SECRET_NAME = re.compile(
    r"(KEY|TOKEN|SECRET|PASSWORD|PASSWD|(^|_)PASS|CREDENTIAL|(^|_)AUTH|(^|_)DSN)S?(_|$)", re.I
)
_LOCATION_NAME = re.compile(r"_(FILE|PATH|DIR|SOCK|URL)$", re.I)
_URL_PASSWORD = re.compile(r"://[^/@\s:]*:([^/@\s]+)@")


def hide_environment_secrets() -> None:
    """From now on, redact the values of secret-looking variables and the passwords in URLs."""
    found = []
    for name, value in os.environ.items():
        found += _URL_PASSWORD.findall(value)
        if _SECRET_NAME.search(name) and not _LOCATION_NAME.search(name):
            found.append(value.strip())
    hide(secret for secret in found if len(secret) >= MIN_SECRET_CHARS)

"""Putting the secrets back into a redacted value, so that a rescore sees what the run's scorers saw.

A trial notes where each `[redacted]` came from: a variable, with one byte of a digest of the text. That is
enough to notice that the variable has changed, and too little to tell its value.
"""

import hashlib
import re
from typing import Any

from evalfleet_core.base.values import REDACTED, holds_secret, replace_secrets
from evalfleet_core.secrets.known import address_of, text_at, variable_of
from evalfleet_core.secrets.references import map_texts

Origin = list[str] | None
"""An address and a check, or None where the value itself had the word `[redacted]`."""


class NotRestored(Exception):
    """The message says why a secret cannot be put back."""


def origins_in(real: Any) -> list[Origin]:
    """Return the origin of each `[redacted]` that storing leaves in this JSON data, in order."""
    origins: list[Origin] = []

    def note(secret: str) -> str:
        origins.append(None if secret == REDACTED else [address_of(secret) or "", _check(secret)])
        return secret

    map_texts(
        real, lambda text: replace_secrets(text, note) if REDACTED in text or holds_secret(text) else text
    )
    return origins


def restored(stored: Any, origins: list[Origin]) -> Any:
    pending = iter(origins)

    def restore(match: re.Match[str]) -> str:
        if (origin := next(pending, None)) is None:
            return match[0]
        address, check = origin
        if not address:
            raise NotRestored("it held a credential that was in no variable")
        if (text := text_at(address)) is None or _check(text) != check:
            state = "is not set" if text is None else "has another value"
            raise NotRestored(f"it held the secret of {variable_of(address)}, which {state} here")
        return text

    return map_texts(stored, lambda text: re.sub(re.escape(REDACTED), restore, text))


def _check(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()[:2]

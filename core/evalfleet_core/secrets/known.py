"""The secrets that this process knows, and the variables that they came from."""

import base64
import json
import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from urllib.parse import quote

from evalfleet_core.base.values import forget, hide
from evalfleet_core.secrets.headers import is_credential_header
from evalfleet_core.secrets.recognising import (
    Kind,
    credential_in,
    is_secret,
    kind_of,
    secrets_in,
    word_passwords_in,
)

_MAX_HEADER_SECRETS = 256
"""An agent may be given a new token for each trial, and every secret that is kept slows redaction."""

listeners: list[Callable[[list[str]], None]] = []
"""Functions that hear of the secrets that are found, so that another process can redact them too."""

_seen: set[tuple[str, str, Kind | None]] = set()
_values: dict[str, str] = {}
"""By name, also for variables that are not in the environment, as those of a `.env` file may not be."""
_addresses: dict[str, list[str]] = {}
"""Where each text can be had again: a variable's name, and after colons the part and the encoding."""
_from_headers: deque[str] = deque()
_headers_turn = threading.Lock()


def hide_variables(variables: Mapping[str, str]) -> None:
    """From now on, redact the secrets that these variables hold."""
    for name, value in sorted(variables.items()):
        hide_variable(name, value)


def hide_variable(name: str, value: str, kind: Kind | None = None) -> None:
    """Redact the variable's secrets from now on. `kind` is for a variable whose name does not tell."""
    _values[name] = value
    if (name, value, kind) in _seen:
        return
    if texts := _texts(name, value, kind):
        for address, text in texts.items():
            _addresses.setdefault(text, []).append(address)
        _announce(list(dict.fromkeys(texts.values())))
    _seen.add((name, value, kind))


def hide_headers(headers: Iterable[tuple[str, object]]) -> None:
    """Redact the credentials that a request carries, which need not be in any variable."""
    for name, value in headers:
        if not is_credential_header(name) or not isinstance(value, str):
            continue
        secret = credential_in(value)
        if secret in _addresses or secret in _from_headers:
            continue
        # What has spaces is a signature, which is good for one request, or a list of cookies.
        if " " not in secret and is_secret(Kind.KEY, secret):
            with _headers_turn:
                _from_headers.append(secret)
                if len(_from_headers) <= _MAX_HEADER_SECRETS:
                    _announce([secret])
                else:  # Listeners never forget, so they hear of no more.
                    hide([secret])
                    forget({_from_headers.popleft()} - _addresses.keys())


def known_secrets() -> dict[str, str]:
    """Return each text that is redacted, in each of its encodings, and in words what it comes from."""
    sources = dict.fromkeys(list(_from_headers), "a request's header")
    return sources | {text: variable_of(addresses[0]) for text, addresses in _addresses.copy().items()}


def variable_of(address: str) -> str:
    return address.partition(":")[0]


def variable_with(value: str) -> str | None:
    """Return the name of a variable that has this value, unless that may be by chance, as `USER` has `root`."""
    names = (name for name in _values.copy() if text_at(name) == value)
    is_telling = is_secret(Kind.PASSWORD, value)
    return min((name for name in names if is_telling or kind_of(name) is not Kind.OTHER), default=None)


def address_of(text: str) -> str | None:
    """Return where the text can be had again, unless its variable has changed since, or it came from none."""
    return next((address for address in _addresses.get(text, ()) if text_at(address) == text), None)


def text_at(address: str) -> str | None:
    """Return the text at an address, as this process's variables have it now."""
    name = variable_of(address)
    if not (value := os.environ.get(name, _values.get(name, "")).strip()):
        return None
    return value if address == name else _texts(name, value, Kind.PASSWORD).get(address)


def _announce(texts: list[str]) -> None:
    hide(texts)
    for listener in listeners:
        listener(texts)


def _texts(name: str, value: str, kind: Kind | None) -> dict[str, str]:
    parts = {part: _encodings(secret) for part, secret in secrets_in(name, value, kind).items()}
    for number, word in enumerate(word_passwords_in(name, value, kind), 1):
        parts[f"word{number}"] = _as_a_password(name, word)
    return {
        ":".join(filter(None, (name, part, encoding))): text
        for part, forms in parts.items()
        for encoding, text in forms.items()
    }


def _as_a_password(name: str, word: str) -> dict[str, str]:
    """Return a word with the text around it that shows it to be a password, in a URL or after a label."""
    forms = {"url": f":{word}@", "dsn": f"Password={word}", "env": f"PASSWORD={word}"}
    for kind, label in (("label", "password"), ("name", name)):
        forms |= {
            kind: f"{label}={word}",
            f"{kind}-yaml": f"{label}: {word}",
            f"{kind}-repr": f"{label}='{word}'",
            f"{kind}-quoted": f'{label}="{word}"',
            f"{kind}-dict": f"'{label}': '{word}'",
            f"{kind}-object": f'"{label}": "{word}"',
            f"{kind}-compact": f'"{label}":"{word}"',
        }
    return forms | {f"{form}-json": _in_json(text) for form, text in forms.items() if '"' in text}


def _encodings(secret: str) -> dict[str, str]:
    """Return the secret as it is, and as it appears in a repr, a URL, Base64, and JSON of any of these."""
    data = os.fsencode(secret)
    forms = {"": secret, "json": _in_json(secret), "repr": repr(secret)[1:-1], "url": quote(data, safe="")}
    for name, encode in (("base64", base64.b64encode), ("base64url", base64.urlsafe_b64encode)):
        forms[name] = encode(data).decode()
        # Inside longer text, as after a user's name, it starts at one of three offsets, and shares its ends.
        for offset in range(3):
            start, end = -(-offset * 8 // 6), (offset + len(data)) * 8 // 6
            forms[f"{name}-{offset}"] = encode(bytes(offset) + data).decode()[start:end]
    forms["base64-lines"] = "\n".join(
        forms["base64-0"][at : at + 76] for at in range(0, len(forms["base64-0"]), 76)
    )
    return forms | {f"{name}-json": _in_json(text) for name, text in forms.items() if name}


def _in_json(text: str) -> str:
    return json.dumps(text)[1:-1]

"""Which values are secrets, judged by the name that holds them: a variable's, a config key's or a header's."""

import enum
import functools
import re
from urllib.parse import unquote

from evalfleet_core.secrets.ordinary import (
    is_default_password,
    is_identifier,
    is_ordinary_word,
    is_placeholder,
)

MIN_KEY_CHARS = 10
MIN_PASSWORD_CHARS = 8
"""Redacting a shorter value would garble ordinary text."""

_PASSWORD = re.compile(r"(PASSWORD|PASSWD|PASSPHRASE|(^|_)PASS|._PWD)S?(_|$)")
_CREDENTIAL = re.compile(
    r"((API|ACCESS|PRIVATE|SIGNING|ENCRYPTION|LICENSE|MASTER|SUBSCRIPTION|READ)_?KEY"
    r"|TOKEN|SECRET|CREDENTIAL|(^|_)(AUTH|AUTHORIZATION|DSN|PAT))S?(_|$)"
)
_KEY = re.compile(r"KEYS?(_|$)")
_LOCATION = re.compile(r"_(FILE|PATH|DIR|SOCK|URL|URI|ENDPOINT|HOST|DOMAIN)$")
_LABEL = re.compile(
    r"(^|_)(SORT|PARTITION|PRIMARY|FOREIGN|HASH|RANGE|ROW|CACHE|ROUTING|OBJECT|S3|PROJECT|ISSUE|SPACE|GROUP"
    r"|INDEX|IDEMPOTENCY|INPUT|OUTPUT|ANSWER|PUBLIC|PUBLISHABLE)_KEYS?$"
    r"|(^|_)(EOS|BOS|PAD|UNK|SEP|MASK|STOP|START|END|SPECIAL|MAX|MIN|NUM)_(\w+_)?TOKENS?$"
    r"|_(ID|NAME|TYPE|METHOD|MODE|SCHEME|PROVIDER|PREFIX|FIELD|COLUMN|ENV|VAR|REGION|USER|USERNAME|SCOPES?"
    r"|LIMIT|BUDGET|TTL|POLICY|MODEL|THRESHOLD|RATE|AUDIENCE|ISSUER)$"
)
_ONLY_FOR_SECRETS = re.compile(
    r"(^|_)((API|SECRET|ACCESS|PRIVATE)_?KEY|(API|ACCESS|AUTH|BEARER|REFRESH)_?TOKEN|(CLIENT|API)_?SECRET"
    r"|PASSWORD|PASSWD|PASSPHRASE|(DB|SMTP|USER|ADMIN)_(PASS|PWD))S?$"
)
_ENDS_AS_A_SECRET = re.compile(r"(TOKEN|SECRET|CREDENTIAL|AUTHORIZATION|(^|_)PAT)S?$")
_NO_KEY = re.compile(r"[\w~./-]+\.(json|ya?ml|toml|ini|pem|key|txt)|<\S+>")
"""A file's name, or a tokenizer's token."""
_SCHEME = re.compile(r"(Bearer|Basic|Token|Bot|Key|ApiKey) +(?=\S+$)", re.I)
_HEADER_NAME = re.compile(r"Authorization|X-[A-Z][a-z]+(-[A-Z][a-z]+)*|x-api-key")
_URL_PASSWORD = re.compile(r"://[^/@\s:]*:([^/@\s]+)@")
_URL = re.compile(r"https?://([^/?\s]+)([/?]\S+)")
_WEBHOOK_HOST = re.compile(
    r"^hooks\.(slack|zapier)\.com/|^discord(app)?\.com/api/webhooks/|\.webhook\.office\.com/"
)
_PUBLIC_PATH = re.compile(r"(/(api|v\d|(web)?hooks?|callbacks?|events?|notify)?)*")


class Kind(enum.Enum):
    """What a name says of its value."""

    PASSWORD = enum.auto()
    CREDENTIAL = enum.auto()
    """A secret whatever it looks like, as under `OPENAI_API_KEY`."""
    KEY = enum.auto()
    """A secret unless it reads as an identifier, as under `STRIPE_KEY`."""
    LABEL = enum.auto()
    """Meant as an identifier, as under `SORT_KEY` or `AUTH_METHOD`, and a secret only if it looks random."""
    OTHER = enum.auto()


@functools.lru_cache(1024)
def kind_of(name: str) -> Kind:
    name = _spelled(name)
    kinds = (Kind.PASSWORD, _PASSWORD), (Kind.CREDENTIAL, _CREDENTIAL), (Kind.KEY, _KEY)
    kind = next((kind for kind, pattern in kinds if pattern.search(name)), Kind.OTHER)
    if kind is Kind.OTHER or _LOCATION.search(name):
        return Kind.OTHER
    return Kind.LABEL if _LABEL.search(name) else kind


def secrets_in_setting(name: str, value: str) -> list[str]:
    """Return the secrets in a config's value, the longest first. Unlike a variable's, it is often prose."""
    kind, spelled = kind_of(name), _spelled(name)
    if _ONLY_FOR_SECRETS.search(spelled):
        return [] if is_placeholder(credential_in(value)) else [value]
    if kind is Kind.LABEL or " " in credential_in(value):
        kind = Kind.OTHER
    elif kind is not Kind.OTHER and (value.isalpha() or not _ENDS_AS_A_SECRET.search(spelled)):
        kind = Kind.KEY
    return sorted(secrets_in(name, value, kind).values(), key=len, reverse=True)


def is_secret(kind: Kind, value: str) -> bool:
    if kind is Kind.OTHER or len(value) < (MIN_PASSWORD_CHARS if kind is Kind.PASSWORD else MIN_KEY_CHARS):
        return False
    if is_placeholder(value) or _HEADER_NAME.fullmatch(value) or _NO_KEY.fullmatch(value):
        return False
    if kind is Kind.PASSWORD:
        return not is_ordinary_word(value)
    return kind is Kind.CREDENTIAL or not is_identifier(value, expected=kind is Kind.LABEL)


def secrets_in(name: str, value: str, kind: Kind | None = None) -> dict[str, str]:
    """Return the secrets that a value holds, each under the name of its part. The whole value's is empty."""
    value, found = value.strip(), {}
    if is_secret(kind or kind_of(name), value) and not is_placeholder(credential_in(value)):
        found[""] = value
        if (scheme := _SCHEME.match(value)) and is_secret(Kind.CREDENTIAL, value[scheme.end() :]):
            found["token"] = value[scheme.end() :]
    if "://" not in value:
        return found
    for number, password in enumerate(_URL_PASSWORD.findall(value), 1):
        if is_secret(Kind.PASSWORD, unquote(password)):
            part = f"password{number}" if number > 1 else "password"
            found |= {part: password, f"{part}-decoded": unquote(password)}
    url = _URL.fullmatch(value)
    is_webhook = url and ("HOOK" in name.upper() or _WEBHOOK_HOST.search(url[1] + url[2]))
    if url and is_webhook and not _PUBLIC_PATH.fullmatch(url[2]):
        found[""] = value
        if is_secret(Kind.KEY, url[2]):  # Logs and spans often give a request's path alone.
            found["path"] = url[2]
    return found


def word_passwords_in(name: str, value: str, kind: Kind | None = None) -> list[str]:
    """Return the passwords in a value that read as one word. They are secrets only where they stand as passwords."""
    found = _URL_PASSWORD.findall(value) or (
        [value.strip()] if (kind or kind_of(name)) is Kind.PASSWORD else []
    )
    return [
        word
        for word in found
        if len(word) >= MIN_PASSWORD_CHARS and is_ordinary_word(word) and not is_default_password(word)
    ]


def credential_in(header_value: str) -> str:
    """Return a header's value without its scheme, such as `Bearer`."""
    value = header_value.strip()
    return value[scheme.end() :] if (scheme := _SCHEME.match(value)) else value


def _spelled(name: str) -> str:
    """Spell `apiKey` or `x-api-key` as a variable's name is spelled."""
    return re.sub(r"[\W_]+|(?<=[a-z])(?=[A-Z])", "_", name).upper()

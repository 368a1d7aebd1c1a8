"""The variables by which programs find a model's provider, and the keys that the gateway adds for them."""

import os
import re
from collections.abc import Mapping
from typing import NamedTuple
from urllib.parse import urlsplit

from evalfleet._boundary.request import Location, locate
from evalfleet_core.base.errors import InputError

_ROUTE = re.compile(r"/(https?)/([^/?]+)(.*)")
_OLLAMA_PORT = 11434


class _Provider(NamedTuple):
    """A provider's variables. Each library reads one name of the several."""

    urls: tuple[str, ...]
    keys: tuple[str, ...]
    usual_url: str | None


def _like_openai(name: str, usual_url: str) -> _Provider:
    return _Provider((f"{name}_BASE_URL", f"{name}_API_BASE"), (f"{name}_API_KEY",), usual_url)


_PROVIDERS = (
    _like_openai("OPENAI", "https://api.openai.com/v1"),
    _Provider(
        ("ANTHROPIC_BASE_URL", "ANTHROPIC_API_BASE"),
        ("ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN", "CLAUDE_CODE_OAUTH_TOKEN"),
        "https://api.anthropic.com",
    ),
    _Provider(
        ("GOOGLE_GEMINI_BASE_URL",),
        ("GEMINI_API_KEY", "GOOGLE_API_KEY", "GOOGLE_GENERATIVE_AI_API_KEY"),
        "https://generativelanguage.googleapis.com",
    ),
    _Provider(("AZURE_OPENAI_ENDPOINT",), ("AZURE_OPENAI_API_KEY", "AZURE_OPENAI_AD_TOKEN"), None),
    _Provider(("AZURE_API_BASE",), ("AZURE_API_KEY",), None),
    _Provider(("OLLAMA_HOST", "OLLAMA_API_BASE"), ("OLLAMA_API_KEY",), f"http://127.0.0.1:{_OLLAMA_PORT}"),
    _like_openai("OPENROUTER", "https://openrouter.ai/api/v1"),
    _like_openai("DEEPSEEK", "https://api.deepseek.com"),
    _like_openai("XAI", "https://api.x.ai/v1"),
    # Libraries disagree on the path of these two, so they are reached through the proxy.
    _Provider((), ("GROQ_API_KEY",), "https://api.groq.com"),
    _Provider((), ("MISTRAL_API_KEY",), "https://api.mistral.ai"),
)
VERSIONS = ("OPENAI_API_VERSION", "AZURE_OPENAI_API_VERSION", "AZURE_API_VERSION")
"""The settings without which Azure's clients do not start."""


class Upstream(NamedTuple):
    """A provider as some environment configures it."""

    url: str
    """Its base URL, without credentials."""
    userinfo: str
    variables: tuple[str, ...]
    """Those that are to lead to it."""
    keys: dict[str, str]
    """By variable."""

    @property
    def location(self) -> Location:
        return locate(self.url)

    def through(self, gateway_url: str) -> str:
        """Return the base URL that leads to it through a gateway."""
        return f"{gateway_url}/{self.url.replace('://', '/', 1)}"


def upstreams(env: Mapping[str, str], *, with_ollama: bool = False) -> list[Upstream]:
    """Return the providers that have a key or an address. `with_ollama` adds the one that needs neither."""
    found = []
    for provider in _PROVIDERS:
        keys = {name: env[name].strip() for name in provider.keys if env.get(name)}
        given = {name: _as_url(name, env[name].strip()) for name in provider.urls if env.get(name)}
        is_meant = keys or (with_ollama and "OLLAMA_HOST" in provider.urls)
        if first := next(iter(given.values()), provider.usual_url if is_meant else None):
            for url in dict.fromkeys([first, *given.values()]):
                parts = urlsplit(url)
                userinfo, _, host = parts.netloc.rpartition("@")
                names = tuple(name for name in provider.urls if given.get(name, first) == url)
                found.append(Upstream(parts._replace(netloc=host).geturl(), userinfo, names, keys))
    return found


def _as_url(name: str, value: str) -> str:
    if name == "OLLAMA_HOST" and "://" not in value:
        value = f"http://{value}" if ":" in value else f"http://{value}:{_OLLAMA_PORT}"
    try:
        if (location := locate(value)).scheme in ("http", "https") and location.address.host:
            return value
    except ValueError:
        pass
    raise InputError(f"{name} must be a URL that starts with http:// or https://.")


def routed(target: str) -> str | None:
    """Return the URL that a path on the gateway stands for, as `Upstream.through` made it."""
    found = _ROUTE.fullmatch(target)
    return f"{found[1]}://{found[2]}{found[3]}" if found else None


class Keys:
    """Providers' keys, each with a placeholder that a program holds instead."""

    def __init__(self, providers: list[Upstream]) -> None:
        self.providers = providers
        keys = (key for provider in providers for key in provider.keys.values())
        self._placeholders = {key: f"sk-evalfleet-{os.urandom(12).hex()}" for key in keys}

    def variables(self, env: Mapping[str, str], gateway_url: str) -> dict[str, str]:
        """Return the environment with the gateway for each provider, and a placeholder for each key."""
        leading = {provider.url: provider.through(gateway_url) for provider in self.providers}
        # A program may read a variable of its own, which the eval has set to the same value.
        swapped = leading | {key: held for key, held in self._placeholders.items() if len(key) >= 10}
        changed = {name: swapped.get(value, value) for name, value in env.items()}
        for provider in self.providers:
            changed |= dict.fromkeys(provider.variables, leading[provider.url])
            changed |= {name: self._placeholders[key] for name, key in provider.keys.items()}
            if not provider.keys and "OPENAI_BASE_URL" in provider.variables:
                changed["OPENAI_API_KEY"] = "not-needed"  # A local server takes none, and clients want one.
        return changed

    def at(self, location: Location) -> list[Upstream]:
        return [provider for provider in self.providers if provider.location[:2] == location[:2]]

    def put_in(self, text: bytes, location: Location) -> bytes:
        """Swap the placeholders in a header or a query for the keys, if they are going to their own provider."""
        for provider in self.at(location):
            for key in provider.keys.values():
                text = text.replace(self._placeholders[key].encode(), key.encode())
        return text

    def take_out(self, text: bytes) -> bytes:
        """Swap them back, in an error that quotes one."""
        for key, placeholder in self._placeholders.items():
            text = text.replace(key.encode(), placeholder.encode()) if len(key) >= 10 else text
        return text

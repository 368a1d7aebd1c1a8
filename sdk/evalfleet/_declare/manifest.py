"""The context that an agent ran with, named by digest so that a later run can tell what changed."""

import hashlib
import inspect
import json
import os
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self, get_args

from evalfleet_core.base.checks import check_name, json_fault, quote
from evalfleet_core.base.errors import InputError
from evalfleet_core.model.experiments import CONFIG_KEY, DIGEST_KEY
from evalfleet_core.model.scalars import SubjectKind

SCHEMA_VERSION = "atlan.eval.context-manifest/v1"
SUBJECT_KINDS = get_args(SubjectKind)

_KIND = (r"[a-z][a-z0-9_.-]{0,63}", "a lower-case letter and up to 63 more of a-z, 0-9, _, . and -")
_SHORT_LINE = (r"[^\r\n\ud800-\udfff]{1,200}", "one line of 1 to 200 characters")
_FORMS = {
    "kind": _KIND,
    "name": (r"[^\r\n\ud800-\udfff]{1,500}", "one line of 1 to 500 characters"),
    "version": _SHORT_LINE,
    "digest": (r"sha256:[0-9a-f]{64}", "`sha256:` and 64 lower-case hex digits"),
    "artifact_kind": _KIND,
    "artifact_id": _SHORT_LINE,
}


@dataclass(frozen=True)
class ContextItem:
    """One thing that shaped the agent's behaviour, such as a prompt, a file or a set of tools.

    `artifact_id` and `version_ordinal`, with `artifact_kind` if wanted, name it in a registry.
    """

    kind: str
    name: str
    version: str
    digest: str
    artifact_kind: str | None = None
    artifact_id: str | None = None
    version_ordinal: int | None = None

    def __post_init__(self) -> None:
        for field, (pattern, form) in _FORMS.items():
            value = getattr(self, field)
            if value is None and field.startswith("artifact_"):
                continue
            if not (isinstance(value, str) and re.fullmatch(pattern, value)):
                raise InputError(f"A context item's {field} must be {form}, not {quote(value)}.")
        if self.version.casefold() == "latest":
            raise InputError(f"The version of {self.name!r} cannot be {self.version!r}, which pins nothing.")
        ordinal = self.version_ordinal
        if ordinal is not None and (type(ordinal) is not int or ordinal < 1):
            raise InputError(f"version_ordinal must be a whole number from 1, not {quote(ordinal)}.")
        if (self.artifact_id is None) != (ordinal is None) or (self.artifact_kind and ordinal is None):
            raise InputError(
                f"{self.name!r} must have both artifact_id and version_ordinal, or no artifact field at all."
            )

    @classmethod
    def from_file(
        cls, path: str | os.PathLike[str], *, name: str | None = None, version: str | None = None
    ) -> Self:
        """Make an item of a file's bytes. The name defaults to the file's, and the version to the digest's start."""
        try:
            return cls._of("file", name or Path(path).name, version, Path(path).read_bytes())
        except OSError as error:
            raise InputError(
                f"Cannot read the context file {path}: {error.strerror}. "
                "Build its path from __file__, since a worker has another working directory."
            ) from error

    @classmethod
    def from_prompt(cls, name: str, text: str, *, version: str | None = None) -> Self:
        if not isinstance(text, str):
            raise InputError(f"The prompt {name!r} must be text, not {quote(text)}.")
        return cls._of("prompt", name, version, text.encode(errors="surrogatepass"))

    @classmethod
    def from_tools(
        cls,
        name: str,
        tools: Iterable[Callable[..., Any] | Mapping[str, Any]],
        *,
        version: str | None = None,
    ) -> Self:
        """Make an item of what a model sees of tools, in any order: schemas, or signatures and docstrings."""
        described = sorted(_canonical(_describe(tool)) for tool in tools)
        return cls._of("tool_schema", name, version, b"\n".join(described))

    @classmethod
    def _of(cls, kind: str, name: str, version: str | None, content: bytes) -> Self:
        digest = _digest(content)
        return cls(kind, name, digest[:19] if version is None else version, digest)

    def to_dict(self) -> dict[str, Any]:
        return {field: value for field, value in asdict(self).items() if value is not None}


@dataclass(frozen=True, init=False)
class ContextManifest:
    """A set of context items. Its digest depends on neither their order nor the machine."""

    items: tuple[ContextItem, ...]

    def __init__(self, items: Iterable[ContextItem] = ()) -> None:
        named: dict[tuple[str, str], ContextItem] = {}
        for item in items:
            if not isinstance(item, ContextItem):
                raise InputError(f"A ContextManifest holds ContextItems, not {quote(item)}.")
            if (item.kind, item.name) in named:
                raise InputError(f"The manifest has two items of kind {item.kind!r} named {item.name!r}.")
            named[item.kind, item.name] = item
        ordered = sorted(named.values(), key=lambda item: _canonical(item.to_dict()))
        object.__setattr__(self, "items", tuple(ordered))

    @property
    def digest(self) -> str:
        return _digest(_canonical(self._content()))

    def to_dict(self) -> dict[str, Any]:
        """Return the form that is stored in an experiment's config."""
        return {**self._content(), "digest": self.digest}

    def _content(self) -> dict[str, Any]:
        return {"items": [item.to_dict() for item in self.items], "schema_version": SCHEMA_VERSION}


def with_manifest(config: Mapping[str, Any], manifest: object) -> dict[str, Any]:
    """Return the config with the manifest in it, as an experiment stores it."""
    if manifest is None:
        return dict(config)
    if not isinstance(manifest, ContextManifest):
        raise InputError(f"context_manifest must be a ContextManifest([...]), not {quote(manifest)}.")
    if taken := config.keys() & {CONFIG_KEY, DIGEST_KEY}:
        raise InputError(f"config cannot have the key {min(taken)!r}, where the manifest is stored.")
    return {**config, CONFIG_KEY: manifest.to_dict(), DIGEST_KEY: manifest.digest}


def check_subject(kind: object, subject_id: object) -> None:
    if (kind is None) != (subject_id is None):
        raise InputError("Give both subject_kind and subject_id, or neither.")
    if kind is not None and kind not in SUBJECT_KINDS:
        raise InputError(f"subject_kind must be one of {', '.join(SUBJECT_KINDS)}, not {quote(kind)}.")
    if subject_id is not None:
        check_name("The subject_id", subject_id)


def _describe(tool: object) -> object:
    if isinstance(tool, Mapping):
        if fault := json_fault(dict(tool)):
            raise InputError(f"In a tool's schema, the value at {fault.lstrip()}")
        return dict(tool)
    if not inspect.isroutine(tool):
        raise InputError(f"A tool is a function or a JSON schema, not {quote(tool)}.")
    # A default's address differs from one process to the next.
    signature = re.sub(r" at 0x[0-9a-f]+", "", str(inspect.signature(tool)))
    return [tool.__name__, signature, inspect.getdoc(tool)]


def _canonical(value: object) -> bytes:
    text = json.dumps(value, sort_keys=True, separators=(",", ":"), ensure_ascii=False)
    return text.encode(errors="surrogatepass")


def _digest(content: bytes) -> str:
    return f"sha256:{hashlib.sha256(content).hexdigest()}"

"""Building an agent's objects again from the JSON that was stored, so that a rescore sees what a run's scorers saw.

A trial notes the *types* of a converted value: JSON data of the same structure, which names the class of each part
that JSON lacks. They are None if anything else was lost. Rebuilding runs no validator and no constructor of a
model or a dataclass, since these have already had their effect on the stored values. Where secrets were
redacted, the types stand under `restored`, beside the `origins` of the secrets.
"""

import dataclasses
import enum
import functools
import importlib
import sys
from collections import Counter, OrderedDict
from collections.abc import Mapping
from contextlib import suppress
from datetime import date, time, timedelta
from pathlib import Path
from typing import Any

from evalfleet._declare.fingerprint.source import is_installed, project_namespaces
from evalfleet_core.base.values import (
    REDACTED,
    describe_error,
    holds_secret,
    jsonable,
    redact,
    safe_repr,
    storable,
    to_json,
)
from evalfleet_core.secrets.references import map_texts
from evalfleet_core.secrets.restoring import NotRestored, origins_in, restored
from evalfleet_workers.job import MAX_VALUE_BYTES

Types = dict[str, Any] | None
"""None for a value that was stored as it was."""

_PLAIN = (str, int, float, bool, type(None))
_SEQUENCES = (list, tuple, set, frozenset)
_MAPPINGS = (dict, OrderedDict, Counter)
_WRITTEN_AS_TEXT = ("decimal", "fractions", "uuid", "pathlib", "ipaddress", "pydantic.networks")
"""The modules whose classes make a value again from its text."""


class NotRebuilt(Exception):
    """The message says why a value cannot be built again."""


def types_of(value: object, stored: object) -> Types:
    """Return what `rebuilt` needs, or None if storing lost something or changed nothing."""
    try:
        types = _types_and_origins(value, stored) if REDACTED in to_json(stored) else _types(value, stored)
        return None if holds_secret(to_json(types)) else types
    except Exception:  # Any of the user's properties or comparisons may raise.
        return None


def rebuilt(stored: Any, types: Types) -> Any:
    try:
        _require(types)
        if types and "origins" in types:
            return _built(restored(stored, types["origins"]), types["restored"])
        return _built(stored, types)
    except NotRestored as why:
        raise NotRebuilt(str(why)) from None
    except NotRebuilt:
        raise
    except (Exception, SystemExit) as error:
        raise NotRebuilt(
            f"its classes have changed, or cannot be imported ({describe_error(error)})"
        ) from None


def recognised(stored: Any) -> Any:
    """Build a value whose types were not noted, as the first release's were not.

    One model or dataclass of the project must have just its fields, and be stored as it was.
    """
    with suppress(Exception):
        value = _adapter(frozenset(stored.keys())).validate_python(stored)
        if storable(value, MAX_VALUE_BYTES).value == stored and REDACTED not in to_json(stored):
            return value
    raise NotRebuilt("its class was not recorded")


@functools.lru_cache(256)
def _adapter(fields: frozenset[str]) -> Any:
    from pydantic import TypeAdapter

    [kind] = {
        kind
        for namespace in project_namespaces()
        for kind in list(namespace.values())
        if issubclass(type(kind), type) and kind.__module__ == namespace["__name__"]
        if fields
        == set(kind.model_fields if _is_model(kind) else getattr(kind, "__dataclass_fields__", [None]))
    }
    return TypeAdapter(kind)


def _types_and_origins(value: Any, stored: Any) -> Types:
    real = jsonable(value, 2 * MAX_VALUE_BYTES)
    _require(map_texts(real, redact) == stored)
    return {"origins": origins_in(real), "restored": _types(value, real)}


def _types(value: Any, stored: Any) -> Types:
    kind = type(value)
    if kind in _PLAIN and type(stored) is kind and stored == value:
        return None
    parts: dict[str, Any]
    if issubclass(kind, enum.Enum):
        _require(kind[value.name] is value)
        parts = {"member": value.name}
    elif kind in _SEQUENCES or _is_named_tuple(kind):
        _require(isinstance(stored, list))
        items = sorted(value, key=safe_repr) if kind in (set, frozenset) else value
        each = [_types(item, own) for item, own in zip(items, stored, strict=True)]
        parts = (
            {"items": each} if any(own != each[0] for own in each) else {"each": each[0] if each else None}
        )
    elif kind in _MAPPINGS:
        pairs = list(zip(value.items(), stored.items(), strict=True))
        parts = {
            "keys": _some({name: _types(key, name) for (key, _), (name, _) in pairs}),
            "fields": _some({name: _types(item, own) for (_, item), (name, own) in pairs}),
        }
    elif dataclasses.is_dataclass(kind):
        names = [field.name for field in dataclasses.fields(value)]
        # Any other attribute will be missing, which is an error, unless the class's own would pass for it.
        others = (getattr(kind, name, NotRebuilt) for name in getattr(value, "__dict__", {}).keys() - names)
        _require(all(other is NotRebuilt or isinstance(other, functools.cached_property) for other in others))
        parts = {"fields": _some({name: _types(getattr(value, name), stored[name]) for name in names})}
    elif _is_model(kind):
        parts = _model_parts(value, stored)
    else:
        text = _text(value)
        again = _from_text(kind, text)
        _require(again == value or text == "nan")
        parts = {"text": None if text == stored else text}
    parts = _some(parts)
    if kind is list or kind is dict:
        return parts or None
    _require("<locals>" not in kind.__qualname__)
    return {"class": f"{_module_name(kind.__module__)}:{kind.__qualname__}", **parts}


def _model_parts(model: Any, stored: Any) -> dict[str, Any]:
    kind = type(model)
    private = kind.__private_attributes__.items()
    _require(all(getattr(model, name, None) in (None, attribute.default) for name, attribute in private))
    if _is_root_model(kind):
        return {"each": _types(model.root, stored)}
    fields, aliases = {}, {}
    for name, value in model:
        field = kind.model_fields.get(name)
        key = name if name in stored or field is None else field.serialization_alias
        if key in stored:
            fields[name], aliases[key] = _types(value, stored[key]), name if key != name else None
        else:
            _require(field is not None and value == field.get_default(call_default_factory=True))
    unset = sorted(kind.model_fields.keys() - model.model_fields_set)
    return {"fields": _some(fields), "aliases": _some(aliases), "unset": unset}


def _built(stored: Any, types: Types) -> Any:
    if types is None:
        return stored
    kind: Any = _class(types["class"]) if "class" in types else type(stored)
    if "member" in types:
        return kind[types["member"]]
    if kind in _SEQUENCES or _is_named_tuple(kind):
        each = types.get("items") or [types.get("each")] * len(stored)
        return getattr(kind, "_make", kind)(
            [_built(item, own) for item, own in zip(stored, each, strict=True)]
        )
    if _is_root_model(kind):
        return kind.model_construct(_built(stored, types.get("each")))
    if not (kind in _MAPPINGS or dataclasses.is_dataclass(kind) or _is_model(kind)):
        return _from_text(kind, types.get("text", stored))
    names = {key: types.get("aliases", {}).get(key, key) for key in stored}
    values = {
        names[key]: _built(item, types.get("fields", {}).get(names[key])) for key, item in stored.items()
    }
    if kind in _MAPPINGS:
        return kind({_built(key, types.get("keys", {}).get(key)): item for key, item in values.items()})
    if _is_model(kind):
        values = {name: item for name, item in values.items() if name not in kind.model_computed_fields}
        return kind.model_construct(values.keys() - set(types.get("unset", ())), **values)
    built = object.__new__(kind)
    for field in dataclasses.fields(kind):
        if field.name in values or field.default is not dataclasses.MISSING:
            object.__setattr__(built, field.name, values.get(field.name, field.default))
        elif field.default_factory is not dataclasses.MISSING:
            object.__setattr__(built, field.name, field.default_factory())
    return built


def _text(value: Any) -> str:
    if isinstance(value, date | time):
        return value.isoformat()
    if isinstance(value, timedelta):
        return str(value // timedelta.resolution)
    return value.decode() if isinstance(value, bytes) else str(value)


def _from_text(kind: Any, text: str) -> Any:
    if kind is timedelta:
        return timedelta(microseconds=int(text))
    if kind.__module__ == "datetime":
        return kind.fromisoformat(text)
    if kind is bytes:
        return text.encode()
    _require(
        kind in (int, float) or f"{kind.__module__}.".startswith(tuple(f"{m}." for m in _WRITTEN_AS_TEXT))
    )
    return kind(text)


def _module_name(name: str) -> str:
    """Return the name under which a module is imported, also where it was run as a script."""
    file = getattr(sys.modules.get(name), "__file__", None) if name == "__main__" else None
    return Path(file).stem if file else name


@functools.lru_cache(256)
def _class(reference: str) -> type:
    """Find a class. One of the project's may have moved to another file, and the eval's own then comes first."""
    module, _, name = reference.partition(":")
    may_have_moved = module not in sys.modules and not is_installed(module)
    loaded = [namespace["__name__"] for namespace in project_namespaces()] if may_have_moved else []
    for where in (*loaded, module):
        # A generic model's name has its parameters, and its module may not hold it under that name.
        for path in ([name], name.partition("[")[0].split(".")):
            with suppress(ImportError, AttributeError):
                found = functools.reduce(
                    getattr, path, sys.modules.get(where) or importlib.import_module(where)
                )
                if isinstance(found, type) and where in (module, found.__module__):
                    return found
    raise NotRebuilt(f"this eval's code has no class {module}.{name}")


def _is_named_tuple(kind: type) -> bool:
    return issubclass(kind, tuple) and hasattr(kind, "_make")


def _is_model(kind: type) -> bool:
    return hasattr(kind, "model_construct")


def _is_root_model(kind: Any) -> bool:
    return _is_model(kind) and issubclass(kind, sys.modules["pydantic"].RootModel)


def _some(parts: Mapping[str, Any]) -> dict[str, Any]:
    return {name: part for name, part in parts.items() if part not in (None, {}, [])}


def _require(condition: object) -> None:
    if not condition:
        raise NotRebuilt("storing lost a part of it")

"""A scorer of the output's structure."""

import functools
import json
import re
import string
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from evalfleet._declare.scorer import Score, factory
from evalfleet.scorers._declaring import named, short_digest
from evalfleet.scorers._reading.outputs import unwrapped
from evalfleet.scorers._reading.text import without_reasoning
from evalfleet_core.base.checks import json_fault, quote
from evalfleet_core.base.errors import InputError
from evalfleet_core.base.values import jsonable

_MAX_OUTPUT_BYTES = 100_000_000
_LIBRARY_FORMATS = ("date", "time", "date-time", "uri", "uri-reference", "uuid", "ipv4", "ipv6", "regex")
_HOST = r"(?=.{1,253}\Z)(?:(?!-)(?:[^\W_]|-){1,63}(?<!-)(?:\.|\Z))+"
_POINTER = r"(?:/(?:[^/~]|~[01])*)*"
_FORMATS = {
    "email": rf"""(?:[^\s@"(),.:;<>\[\]\\]+(?:\.[^\s@"(),.:;<>\[\]\\]+)*|"[^"\n]+")@(?:{_HOST}(?<!\.)|\[[\w.:]+\])""",
    "hostname": _HOST,
    "duration": r"P(?:\d+W|(?=.)(?:\d+Y)?(?:\d+M)?(?:\d+D)?(?:T(?=.)(?:\d+H)?(?:\d+M)?(?:\d+(?:\.\d+)?S)?)?)",
    "json-pointer": _POINTER,
    "relative-json-pointer": rf"(?:0|[1-9]\d*)(?:#|{_POINTER})",
    "uri-template": r"(?:[^{}\s]|\{[+#./;?&]?[\w.%:*,]+\})*",
}


@factory
def json_schema(schema: Mapping[str, Any]) -> Callable[..., Score]:
    """A scorer of whether the whole output fits a JSON Schema. Its comment gives the main fault.

    Text, or a message's text, is parsed as strict JSON after any reasoning, and gives 0 if it is not. Models
    and dataclasses count as their fields. The draft is that of `$schema`, or 2020-12, and `format` is checked.
    A `$ref` must point inside the schema.
    """
    if not isinstance(schema, dict):
        raise InputError(f"json_schema takes a dict, such as Order.model_json_schema(), not {quote(schema)}.")
    if fault := json_fault(schema):
        raise InputError(f"The schema{fault}")
    text = json.dumps(schema, sort_keys=True)
    _validator(text)

    def fits(output: Any) -> Score:
        from jsonschema.exceptions import best_match

        if not isinstance(output, Mapping | list):
            output = unwrapped(output)
        if isinstance(output, str | bytes):
            try:
                value = _parsed(output)
            except (ValueError, RecursionError) as error:
                return Score(False, comment=f"Not JSON: {error}.")
        else:
            value = _as_json(output)
        fault = best_match(_validator(text).iter_errors(value))
        return Score(
            fault is None, comment=None if fault is None else f"At {fault.json_path}: {fault.message}."
        )

    return named(fits, "json_schema", str(schema.get("title") or short_digest(text)))


def _parsed(text: str | bytes) -> Any:
    try:
        return json.loads(text, parse_constant=_refuse_constant)
    except ValueError:
        if isinstance(text, bytes):
            raise
        return json.loads(without_reasoning(text), parse_constant=_refuse_constant)


def _as_json(output: Any) -> Any:
    """The output as JSON data. Pydantic writes URLs, durations and the like in the formats that schemas name."""
    from pydantic_core import to_jsonable_python

    with suppress(ValueError, TypeError):
        output = to_jsonable_python(output, by_alias=False)
    return jsonable(output, _MAX_OUTPUT_BYTES)


def _refuse_constant(constant: str) -> None:
    raise ValueError(f"it holds {constant}")


@functools.lru_cache(maxsize=256)
def _validator(text: str) -> Any:
    from jsonschema import Draft202012Validator, SchemaError
    from jsonschema.validators import validator_for
    from referencing import Registry, Resource
    from referencing.jsonschema import DRAFT202012

    schema = json.loads(text)
    draft = (
        validator_for(schema, Draft202012Validator)
        if isinstance(schema.get("$schema"), str)
        else Draft202012Validator
    )
    try:
        draft.check_schema(schema)
    except SchemaError as error:
        raise InputError(f"The schema is not valid at {error.json_path}: {error.message}.") from None
    # Unlike jsonschema's default, an empty registry fetches nothing.
    registry: Registry[Any] = Registry()
    root = Resource.from_contents(schema, default_specification=DRAFT202012)
    _check_references(root, registry.resolver_with_root(root))
    return draft(schema, registry=registry, format_checker=_formats())


def _formats() -> Any:
    """The same checks on every machine. jsonschema's own set depends on what else is installed."""
    from urllib.parse import quote as escape

    from jsonschema import Draft202012Validator, FormatChecker

    theirs, ours = Draft202012Validator.FORMAT_CHECKER, FormatChecker(())

    def fits(name: str, text: Any) -> bool:
        if not isinstance(text, str):
            return True
        if name.startswith("iri"):
            name, text = name.replace("iri", "uri"), escape(text, safe=string.printable, errors="replace")
        if name in _LIBRARY_FORMATS:
            return bool(theirs.conforms(text, name))
        is_ascii = text.isascii() or name not in ("email", "hostname")
        return is_ascii and re.fullmatch(_FORMATS[name.removeprefix("idn-")], text) is not None

    for name in (*_LIBRARY_FORMATS, *_FORMATS, "iri", "iri-reference", "idn-email", "idn-hostname"):
        ours.checks(name)(functools.partial(fits, name))
    return ours


def _check_references(resource: Any, resolver: Any) -> None:
    from referencing.exceptions import Unresolvable

    if isinstance(resource.contents, dict) and (reference := resource.contents.get("$ref")) is not None:
        try:
            resolver.lookup(reference)
        except Unresolvable:
            raise InputError(
                f"The schema refers to {quote(reference)}, which is not in it, and nothing is fetched. "
                'Put that part under "$defs".'
            ) from None
    for inner in resource.subresources():
        _check_references(inner, resolver.in_subresource(inner))

"""A scorer of the output's structure."""

import functools
import json
from collections.abc import Callable, Mapping
from typing import Any

from evalfleet._declare.scorer import Score, factory
from evalfleet.scorers._declaring import named, short_digest
from evalfleet_core.base.checks import json_fault, quote
from evalfleet_core.base.errors import InputError
from evalfleet_core.base.values import storable

_MAX_OUTPUT_BYTES = 100_000_000


@factory
def json_schema(schema: Mapping[str, Any]) -> Callable[..., Score]:
    """A scorer of whether the whole output fits a JSON Schema. Its comment gives the main fault.

    Text is parsed as strict JSON, and gives 0 if it is not. Models and dataclasses count as their fields.
    The draft is that of `$schema`, or 2020-12. `format` is not checked. A `$ref` must point inside the schema.
    """
    if not isinstance(schema, dict):
        raise InputError(f"json_schema takes a dict, such as Order.model_json_schema(), not {quote(schema)}.")
    if fault := json_fault(schema):
        raise InputError(f"The schema{fault}")
    text = json.dumps(schema, sort_keys=True)
    _validator(text)

    def fits(output: Any) -> Score:
        from jsonschema.exceptions import best_match

        if isinstance(output, str | bytes):
            try:
                value = json.loads(output, parse_constant=_refuse_constant)
            except (ValueError, RecursionError) as error:
                return Score(False, comment=f"Not JSON: {error}.")
        else:
            value = storable(output, _MAX_OUTPUT_BYTES).value
        fault = best_match(_validator(text).iter_errors(value))
        return Score(
            fault is None, comment=None if fault is None else f"At {fault.json_path}: {fault.message}."
        )

    return named(fits, "json_schema", str(schema.get("title") or short_digest(text)))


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
    return draft(schema, registry=registry)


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

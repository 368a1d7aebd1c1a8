"""Results on their way to the registry."""

from __future__ import annotations

import re
import sys
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any

from evalfleet._declare.case import Case
from evalfleet._declare.scorer import read_scores
from evalfleet_core.base.batches import batched
from evalfleet_core.base.checks import check_name, quote
from evalfleet_core.base.errors import InputError, RegistryError
from evalfleet_core.base.ids import new_id
from evalfleet_core.base.values import describe_error, redact, storable, to_json
from evalfleet_core.secrets.references import with_references

if TYPE_CHECKING:
    from evalfleet_core.client.registry import Registry

_FIELDS = ("case", "output", "scores", "error", "input", "expected", "duration_s", "trace_id")
_BATCH_ITEMS = 100
_BATCH_BYTES = 4_000_000
_REFUSALS_NAMED = 5

Body = dict[str, Any]


def case_id_of(case: object) -> str:
    case_id = case.id if isinstance(case, Case) else case
    checked = check_name("The case id", str(case_id) if type(case_id) is int else case_id)
    return str(with_references(checked, set()))


def body_of(result: Mapping[str, Any]) -> Body:
    """Return a result in the Atlan protocol's form, without what was not given."""
    if not isinstance(result, Mapping) or "case" not in result or result.keys() - _FIELDS:
        given = list(result) if isinstance(result, Mapping) else result
        raise InputError(
            f"A result is a dict of `case` and any of {', '.join(_FIELDS[1:])}, unlike {quote(given)}."
        )
    case, error = result["case"], result.get("error")
    case_id = case_id_of(case)
    known = {"input": case.input, "expected": case.expected} if isinstance(case, Case) else {}
    known |= {key: value for key, value in result.items() if value is not None}
    try:
        body = {
            "case_id": case_id,
            **{key: _wrapped(known.get(key)) for key in ("input", "expected", "output")},
            "scores": _scores(known.get("scores", {})),
            "error": describe_error(error)
            if isinstance(error, BaseException)
            else error and redact(str(error)),
            "duration_ms": _duration_ms(known.get("duration_s")),
            "trace_id": _trace_id(known.get("trace_id")),
        }
    except InputError as fault:
        raise InputError(f"The result of case {case_id!r}: {fault}") from None
    return {key: value for key, value in body.items() if value is not None}


def _wrapped(value: Any) -> Body | None:
    """Make an object of a value, as the protocol needs. Readers unwrap one whose only key is `value`."""
    data = storable(value, sys.maxsize).value
    return data if data is None or (isinstance(data, dict) and data.keys() != {"value"}) else {"value": data}


def _scores(given: object) -> dict[str, float | None]:
    if not isinstance(given, Mapping):
        raise InputError(f"scores must be a dict of names to values, not {quote(given)}.")
    scores, errors = read_scores("scores", given)
    for name, error in errors.items():
        raise InputError(f"{name}: {error}")
    return {name: score.value for name, score in scores.items()}


def _duration_ms(duration_s: object) -> int | None:
    if duration_s is None:
        return None
    if not (isinstance(duration_s, int | float) and 0 <= duration_s <= 1e9):
        raise InputError(f"duration_s must be a number of seconds, not {quote(duration_s)}.")
    return round(duration_s * 1000)


def _trace_id(trace_id: object) -> str | None:
    if trace_id is None:
        return None
    text = f"{trace_id:032x}" if type(trace_id) is int else trace_id
    if not (isinstance(text, str) and re.fullmatch("[0-9a-fA-F]{32}", text)):
        raise InputError(f"trace_id must be 32 hex digits, not {quote(trace_id)}.")
    return text.lower()


def upload(
    registry: Registry, experiment_id: str, bodies: Iterable[Body], on_stored: Callable[[str], object]
) -> None:
    path = f"/eval/v1/experiments/{experiment_id}/results"
    named: list[tuple[str, RegistryError]] = []
    refused = 0
    common = {"workspace_id": registry.workspace_id, "source_type": "local"}
    whole = (body | common | {"name": new_id("result")} for body in bodies)
    encoded = ((body, to_json(body)) for body in whole)
    for batch in batched(encoded, lambda item: len(item[1]), _BATCH_BYTES, _BATCH_ITEMS):
        for (body, _), error in zip(batch, _send(registry, path, [text for _, text in batch]), strict=True):
            if error is None or (error.status == 409 and _is_stored(registry, path, body)):
                on_stored(body["case_id"])
                continue
            refused += 1
            if len(named) < _REFUSALS_NAMED:
                named.append((body["case_id"], error))
    if named:
        reasons = " ".join(f"{case_id!r}: {error}" for case_id, error in named)
        message = f"The registry refused {refused:,} of the results, and stored any others. {reasons}"
        raise RegistryError(message, named[0][1].status, named[0][1].code)


def _send(registry: Registry, path: str, items: list[str]) -> list[RegistryError | None]:
    try:
        response = registry.request("POST", f"{path}/bulk", f'{{"items":[{",".join(items)}]}}'.encode())
    except RegistryError as error:
        if error.status != 413:
            raise
        return [error] * len(items)
    problems = (slot.get("error") for slot in response.json()["items"])
    return [
        problem and RegistryError(problem["detail"], problem["status"], problem["code"])
        for problem in problems
    ]


def _is_stored(registry: Registry, path: str, body: Body) -> bool:
    """Say whether the case's result is this very one, from a try whose answer was lost. Its random name tells."""
    stored = registry.request("GET", path, params={"case_id": body["case_id"]}).json()["items"]
    return any(result["name"] == body["name"] for result in stored)

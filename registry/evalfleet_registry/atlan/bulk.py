"""Bulk creation, whose items succeed or fail apart."""

from collections.abc import Callable, Sequence
from typing import Annotated, Any, Generic, NotRequired, TypeVar

from fastapi import Response
from pydantic import Field, SkipValidation, TypeAdapter, ValidationError
from typing_extensions import TypedDict

from evalfleet_registry.atlan.envelope import Object
from evalfleet_registry.http.responses import Problem, json_response, problem_body
from evalfleet_registry.refusals import Invalid, Refusal

MAX_ITEMS = 100

Item = TypeVar("Item")


class Bulk(TypedDict, Generic[Item]):
    """A request's body. Its items are validated by `answer`, one at a time."""

    items: Annotated[list[SkipValidation[Item]], Field(max_length=MAX_ITEMS)]


class Slot(TypedDict):
    index: int
    status_code: int
    record: NotRequired[Object]
    result: NotRequired[Object]
    error: NotRequired[Problem]


class Slots(TypedDict):
    items: list[Slot]


def answer(
    items: Sequence[Any], shape: TypeAdapter[Item], field: str, create: Callable[[Item], Object]
) -> Response:
    """`create` gives what goes in a slot's `field`, or raises a `Refusal` having written nothing."""
    slots: list[Object] = []
    for index, item in enumerate(items):
        try:
            slots.append({"index": index, "status_code": 201, field: create(_valid(shape, item))})
        except Refusal as refusal:
            error = problem_body(refusal.status, refusal.code, str(refusal))
            slots.append({"index": index, "status_code": refusal.status, "error": error})
    return json_response({"items": slots}, 207)


def _valid(shape: TypeAdapter[Item], item: Any) -> Item:
    try:
        return shape.validate_python(item)
    except ValidationError as error:
        first = error.errors()[0]
        raise Invalid(f"{'.'.join(map(str, first['loc'])) or 'item'}: {first['msg']}") from None

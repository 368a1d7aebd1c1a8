"""An agent's object is built again from its stored form exactly, or not at all."""

import dataclasses
import enum
import json
import uuid
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from typing import Any, Generic, NamedTuple, TypeVar

import pytest
from langchain_core.messages import AIMessage
from openai.types.chat import ChatCompletionMessage
from pydantic import BaseModel, Field, PrivateAttr, RootModel, computed_field, field_validator

from evalfleet_core.base.values import storable, to_json
from evalfleet_core.secrets.known import hide_variable
from evalfleet_workers.execution import rebuilding
from evalfleet_workers.execution.rebuilding import NotRebuilt, rebuilt, recognised, types_of

T = TypeVar("T")


class Label(enum.StrEnum):
    SPAM = "spam"


class Span(NamedTuple):
    start: int
    end: int


class Item(BaseModel):
    price: Decimal
    day: date = Field(alias="deliveryDay")


class Order(BaseModel, extra="allow"):
    label: Label
    items: list[Item]
    note: Any = None

    @computed_field
    def count(self) -> int:
        return len(self.items)


class Doubling(BaseModel):
    value: int

    @field_validator("value")
    @classmethod
    def double(cls, value):
        return 2 * value


class Page(BaseModel, Generic[T]):
    rows: list[T]


class Names(RootModel[list[str]]):
    pass


class Secretive(BaseModel):
    hidden: str = Field(exclude=True)


class Private(BaseModel):
    _seen: int = PrivateAttr(0)


@dataclasses.dataclass(frozen=True, slots=True)
class Answer:
    text: str
    spans: tuple[Span, ...] = ()
    by_page: dict[int, set[str]] = dataclasses.field(default_factory=dict)


ITEM = Item(price="1.50", deliveryDay="2024-03-05")


def stored_with_types(value):
    stored = storable(value, 1_000_000).value
    return json.loads(to_json([stored, types_of(value, stored)]))


@pytest.mark.parametrize(
    "value",
    [
        Order(label="spam", items=[ITEM], note=Answer("a"), extra=(1, 2)),
        Doubling(value=2),
        Page[Item](rows=[ITEM]),
        Names(["a"]),
        Answer("a", (Span(1, 2),), {3: {"x", "y"}}),
        {"answers": [Answer("a"), None, ITEM], "at": datetime(2024, 3, 5, tzinfo=UTC)},
        (uuid.UUID(int=7), timedelta(days=1), float("inf"), b"bytes"),
        AIMessage("yes", tool_calls=[{"name": "find", "args": {"n": 1}, "id": "1"}]),
        ChatCompletionMessage(role="assistant", content="yes"),
    ],
    ids=lambda value: type(value).__name__,
)
def test_an_object_comes_back_as_it_was(value):
    again = rebuilt(*stored_with_types(value))
    assert type(again) is type(value)
    assert again == value


def test_what_storing_damaged_has_no_types():
    @dataclasses.dataclass
    class Local:
        text: str

    private = Private()
    private._seen = 1
    for value in (Secretive(hidden="x"), private, Answer(object()), Local("a"), [b"\xff"]):
        assert stored_with_types(value)[1] is None


def test_without_types_only_a_class_with_just_those_fields_is_taken(monkeypatch):
    monkeypatch.setattr(rebuilding, "project_namespaces", lambda: [globals()])
    answer = Answer("a", (Span(1, 2),), {})
    assert recognised(stored_with_types(answer)[0]) == answer
    for stored in ({"text": "a"}, {"value": 4}, stored_with_types(Answer("[redacted]"))[0], [1, 2]):
        with pytest.raises(NotRebuilt):
            recognised(stored)


def test_secrets_are_put_back_only_from_a_variable_that_has_not_changed(monkeypatch):
    key = "rebuilding-0123456789"
    hide_variable("REBUILDING_API_KEY", key)
    values = [f"{key} [redacted] {key}", {key: [1]}, Answer(f"Bearer {key}", (Span(1, 2),), {})]
    noted = [stored_with_types(value) for value in values]
    assert key not in to_json(noted) and [rebuilt(*one) for one in noted] == values
    assert stored_with_types({key: (1,)})[1] is None, "Its types would name the key."
    monkeypatch.setenv("REBUILDING_API_KEY", "another-0123456789")
    with pytest.raises(NotRebuilt, match="REBUILDING_API_KEY, which has another value"):
        rebuilt(*noted[0])


def test_a_class_that_is_gone_is_named():
    with pytest.raises(NotRebuilt, match=r"no class removed\.Nowhere"):
        rebuilt({"text": "a"}, {"class": "removed:Nowhere"})

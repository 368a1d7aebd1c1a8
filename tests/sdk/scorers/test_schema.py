import dataclasses
import datetime
import types

import pydantic
import pytest

from evalfleet import InputError, scorers
from evalfleet.testing import ScriptedServer


def test_json_schema():
    @dataclasses.dataclass
    class Order:
        totals: tuple

    fits = scorers.json_schema(
        {
            "type": "object",
            "required": ["totals"],
            "properties": {"totals": {"type": "array", "items": {"$ref": "#/$defs/amount"}}},
            "$defs": {"amount": {"type": "number", "minimum": 0}},
        }
    )
    assert all(fits(good).value for good in ({"totals": [1]}, '{"totals": []}', Order((1, 2.5))))
    assert not any(fits(bad).value for bad in (None, {}, "", '{"totals": [NaN]}', "[" * 100_000))
    assert fits({"totals": [1, -1]}).comment.startswith("At $.totals[1]: -1 is less than")


def test_a_remote_reference_is_never_fetched():
    with ScriptedServer("unused") as server:
        url = f"{server.url}/chat/completions"
        server._listener.verify_request = lambda *_: server.requests.append("connected")
        with pytest.raises(InputError, match="nothing is fetched"):
            scorers.json_schema({"items": {"$ref": url}})
        with pytest.raises(Exception, match="Unresolvable"):
            scorers.json_schema({"$ref": "#/odd", "odd": {"$ref": url}})(1)
        assert scorers.json_schema({"$schema": url, "type": "integer"})(1).value
    assert server.requests == []


@pytest.mark.parametrize(
    ("name", "good", "bad"),
    [
        ("date", "2030-02-28", "2030-02-30"),
        ("date-time", "2030-02-28T10:00:00Z", "tomorrow at ten"),
        ("time", "10:00:00+01:00", "25:00:00Z"),
        ("duration", "P1DT2H", "PT"),
        ("email", "ada.l+x@example.com", "ada@@example"),
        ("idn-email", "zoë@example.com", "zoë"),
        ("hostname", "a-1.example.com", "-a.example.com"),
        ("ipv4", "192.0.2.1", "192.0.2.256"),
        ("ipv6", "2001:db8::1", "2001:db8:::1"),
        ("uri", "https://example.com/a?b=1", "example com"),
        ("iri", "https://example.com/café", "café"),
        ("uuid", "550e8400-e29b-41d4-a716-446655440000", "550e8400"),
        ("json-pointer", "/a/0", "a"),
        ("regex", "a+", "("),
    ],
)
def test_format_is_checked(name, good, bad):
    fits = scorers.json_schema({"items": {"format": name}})
    assert fits([good, 5]).value and name in fits([bad]).comment


def test_a_model_and_a_message_fit_the_models_own_schema():
    class Stay(pydantic.BaseModel):
        day: datetime.date
        length: datetime.timedelta
        site: pydantic.AnyUrl

    stay = Stay(day="2030-01-02", length=90, site="https://example.com")
    fits = scorers.json_schema(Stay.model_json_schema())
    assert fits(stay).value and fits(f"<think>Hm.</think>\n{stay.model_dump_json()}").value
    assert fits(types.SimpleNamespace(role="assistant", content=stay.model_dump_json())).value

import dataclasses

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

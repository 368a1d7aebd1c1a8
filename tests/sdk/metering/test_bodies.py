import json
import random

import pytest

from evalfleet._boundary.bodies import Bodies

FORMS = ({}, {"separators": (",", ":"), "ensure_ascii": False}, {"indent": 1})


@pytest.mark.parametrize("form", FORMS, ids=["spaced", "compact", "indented"])
def test_any_series_of_bodies_reads_as_json_does(form):
    draw, bodies, messages = random.Random(1), Bodies(), []
    for _ in range(500):
        messages = messages[: draw.choice([0, 1, 99, 99, 99, 99])]
        messages += draw.choices(
            [1, 12, "é]", [], {"messages": [2]}, {"a": '"],'}, None], k=draw.randrange(3)
        )
        first, last = draw.choices([{}, {"model": "é"}, {"tools": [3]}, {"input": [4]}], [20, 1, 1, 1], k=2)
        body = json.dumps({**first, "messages": messages, **last}, **form).encode()
        assert bodies.parse(body) == json.loads(body)


def test_earlier_messages_are_not_parsed_again_and_the_earlier_body_stays_as_it_was():
    bodies = Bodies()
    first = bodies.parse(b'{"messages":[{"n":1}],"tools":[{}]}')
    second = bodies.parse(b'{"messages":[{"n":1},{"n":2}],"tools":[{}]}')
    assert second["messages"][0] is first["messages"][0]
    assert first == {"messages": [{"n": 1}], "tools": [{}]}


@pytest.mark.parametrize(
    "body",
    [
        b'{"messages":[1,2],"mcp_servers":[3]}',
        b'{"messages":[1,2],"messages":[3]}',
        b'{"messages":[12]}',
        b'\xef\xbb\xbf{"messages":[1]}',
        '{"messages":[1]}'.encode("utf-16"),
        b"[1]",
        b"{}",
    ],
)
def test_a_body_that_only_looks_like_the_last_one_is_read_whole(body):
    bodies = Bodies()
    bodies.parse(b'{"messages":[1]}')
    assert bodies.parse(body) == json.loads(body)


@pytest.mark.parametrize(
    "body", [b'{"messages":[1,]}', b'{"messages":[1],}', b'{"messages":[1]} x', b'{"messages"[1]}']
)
def test_what_is_not_json_is_refused(body):
    bodies = Bodies()
    bodies.parse(b'{"messages":[1]}')
    with pytest.raises(json.JSONDecodeError):
        bodies.parse(body)

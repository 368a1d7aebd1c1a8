import json

from evalfleet_core.base.values import hide
from evalfleet_workers.tracing.message_cache import MAX_MESSAGES_BYTES, MessageCache


def as_it_is(item):
    return [item]


def test_each_message_is_converted_at_most_twice_wherever_it_stands():
    converted = []

    def convert(item):
        converted.append(item)
        return [item] * item["times"]

    cache, sent = MessageCache(), [{"n": n, "times": n % 3} for n in range(20)]
    for stop in range(1, 21):
        window = json.loads(json.dumps(sent[max(0, stop - 5) : stop]))
        assert json.loads(str(cache.attribute(window, convert))) == [
            m for m in window for _ in range(m["times"])
        ]
    assert {converted.count(message) for message in sent} <= {1, 2}


def test_values_that_python_holds_equal_stay_apart():
    assert str(MessageCache().attribute([1, True, 1.0], as_it_is)) == "[1,true,1.0]"


def test_messages_are_redacted():
    hide(["sk-message-cache-0123456789"])
    text = str(MessageCache().attribute([{"content": "use sk-message-cache-0123456789"}], as_it_is))
    assert json.loads(text) == [{"content": "use [redacted]"}]


def test_a_secret_that_json_escapes_is_redacted_too():
    hide(['pässword"of\\the-cache'])
    text = str(
        MessageCache().attribute([{"content": 'use pässword"of\\the-cache', "n": float("nan")}], as_it_is)
    )
    assert json.loads(text) == [{"content": "use [redacted]", "n": "NaN"}]


def test_a_conversation_past_the_limit_loses_its_middle():
    sent = [{"content": f"{n} " + "x" * 100_000} for n in range(100)]
    text = str(MessageCache().attribute(sent, as_it_is))
    assert len(text) <= MAX_MESSAGES_BYTES
    assert json.loads(text) == [*sent[:39], "...[truncated 22 items]", *sent[61:]]

"""Long values go into the pool once and come back whole, whichever library wrote them."""

import json
import random

import pytest

from evalfleet_core.traces import pool
from evalfleet_workers.tracing import kept_spans
from evalfleet_workers.tracing.kept_spans import KeptSpans
from evalfleet_workers.tracing.message_cache import MessageCache
from evalfleet_workers.tracing.pooling import PoolWriter


def span(number, attributes, **more):
    times = {"start_ns": number, "end_ns": number}
    named = {"span_id": f"{number:016x}", "parent_span_id": None, "name": "s", "status": "ok"}
    return {**named, **times, "attributes": attributes, **more}


def read_back(items):
    texts, entries = pool.split(items)
    spans, reader = list(map(json.loads, texts)), pool.Pool(entries)
    assert reader.is_sound(spans)
    return list(map(reader.whole, spans))


def pooled(spans):
    writer = PoolWriter()
    return [item for one in spans for item in writer.encode(json.loads(json.dumps(one)))]


def size(items):
    return sum(len(text) for _, text in items)


def page(seed):
    rng = random.Random(seed)
    return "\n".join(f'"{rng.getrandbits(200):x}" é' for _ in range(50))


def genai(messages):
    return {"gen_ai.input.messages": json.dumps(messages)}


def openinference(messages):
    flat = {
        f"llm.input_messages.{n}.message.{field}": value
        for n, message in enumerate(messages)
        for field, value in message.items()
    }
    return {"input.value": json.dumps({"messages": messages, "model": "m", "tools": [page("tools")]}), **flat}


def scratchpad(messages):
    return {"prompt": "\n".join(message["content"] for message in messages) + "\nThought:"}


def listed(messages):
    return {"llm.prompts": [message["content"] for message in messages]}


def growing(history, turn):
    return history


def windowed(history, turn):
    return history[-10:]


def with_a_clock(history, turn):
    return [{"role": "system", "content": f"It is {turn * 7919}. {page('rules')}"}, *history]


def five_agents(history, turn):
    return history[turn % 5 :: 5]


@pytest.mark.parametrize("prompt", [growing, windowed, with_a_clock, five_agents])
def test_the_boundarys_own_prompts_come_back_whole_and_cost_as_little(prompt):
    writer, cache, items, spans, history = PoolWriter(), MessageCache(), [], [], []
    for turn in range(60):
        history.append({"role": "tool", "content": page(turn) if turn else "short"})
        spans.append(span(3 * turn, {"atlan.output": page(turn)}))
        items += writer.encode(json.loads(json.dumps(spans[-1])))
        for number in range(3 * turn + 1, 3 * turn + 2 + (turn % 7 == 0)):  # Some requests are sent twice.
            messages = prompt(history, turn)
            items += writer.encode(span(number, {"prompt": cache.attribute(messages, in_a_list)}))
            spans.append(span(number, {"prompt": json.dumps(messages, separators=(",", ":"))}))
    assert read_back(items) == spans
    assert size(items) < 1.7 * len(json.dumps(history))


def in_a_list(message):
    return [message]


@pytest.mark.parametrize("prompt", [growing, windowed, with_a_clock, five_agents])
@pytest.mark.parametrize("form", [genai, openinference, scratchpad, listed])
def test_a_result_costs_its_bytes_once_in_its_span_and_every_later_prompt(form, prompt):
    spans, history = [], []
    for turn in range(60):
        history.append({"role": "tool", "content": page(turn)})
        spans.append(span(2 * turn, {"atlan.output": page(turn)}))
        spans.append(span(2 * turn + 1, form(prompt(history, turn))))
    items = pooled(spans)
    assert read_back(items) == spans
    # The rest is the spans themselves, and the recipes.
    assert size(items) < 1.7 * len(json.dumps(history))


def test_a_message_that_repeats_within_a_prompt_does_not_add_steps():
    history = [message for turn in range(80) for message in (page(turn % 2), "Go on.")]
    items = pooled([span(turn, genai(history[:turn])) for turn in range(1, 160)])
    assert max(len(text) for _, text in items[10:]) < len(json.dumps(page(0))) + 400


def test_events_are_pooled_apart_from_an_attribute_of_their_name():
    events = [{"name": "gen_ai.user.message", "attributes": {"content": page(n)}} for n in range(20)]
    spans = [span(n, {"events": page("other"), "pooled": 1}, events=events[: n + 1]) for n in range(20)]
    items = pooled(spans)
    assert read_back(items) == spans
    assert size(items) < 1.3 * len(json.dumps(events))


@pytest.mark.parametrize("seed", range(20))
def test_any_edits_come_back_in_any_order_and_hold_no_separator(seed):
    rng, texts = random.Random(seed), ["[" + page(seed)]
    for _ in range(40):
        text = rng.choice(texts)
        for _ in range(rng.randrange(4)):
            start = rng.randrange(len(text) + 1)
            new = rng.choice(["", "\t\0\ud800", "ab" * 700, rng.choice(texts)[-900:], f"{rng.random()}" * 40])
            text = text[:start] + new + text[start + rng.choice([0, 1, 500]) :]
        texts.append(json.dumps([text])[:9000] if rng.random() < 0.2 else text)
    spans = [span(n, {rng.choice("ab"): text}) for n, text in enumerate(texts)]
    items = pooled(spans)
    assert all(text.isascii() and not set("\t\n\0") & set(text) for _, text in items)
    assert read_back(items) == spans
    stored, entries = pool.split(items)
    for n in rng.sample(range(len(spans)), 10):
        one = json.loads(stored[n])
        assert pool.Pool(pool.Pool(entries).needed_by([one])).whole(one) == spans[n]


@pytest.mark.parametrize(
    "entries",
    [
        {},
        {"~a": "[2]ab"},
        {"~a": '[["~a",0,3]]'},
        {"~a": '[["~b",0,3]]', "~b": "[3]abc"},
        {"~b": "[2]ab", "~a": '[["~b",0,3]]'},
        {"~a": '["3"]abc'},
        {"~a": "abc"},
    ],
)
def test_a_pool_that_cannot_give_a_text_is_unsound(entries):
    spans = [span(1, {"a": ""}, pooled=[["text", "a", "~a", 3]])]
    assert pool.Pool({"~a": "[3]abc"}).is_sound(spans)
    assert not pool.Pool(entries).is_sound(spans)


@pytest.mark.parametrize("limit", ["MAX_SPANS", "MAX_TRACE_BYTES"])
def test_a_full_trace_keeps_its_start_and_its_end_and_so_does_a_listener(monkeypatch, limit):
    monkeypatch.setattr(kept_spans, limit, {"MAX_SPANS": 80, "MAX_TRACE_BYTES": 400_000}[limit])
    history = [{"role": "tool", "content": page(turn)} for turn in range(400)]
    made = [span(turn, genai(history[:1] + history[max(1, turn - 3) : turn])) for turn in range(400)]
    kept, heard = KeptSpans(), {}

    def hear(name, text):
        heard[name] = text
        if not text:
            del heard[name]
            read_back(heard.items())  # A crash at any moment leaves a trace that can be read.

    dropped = sum(kept.add(json.loads(json.dumps(one)), hear) for one in made)
    items = kept.take()
    spans = read_back(items)
    first = next(n for n, one in enumerate(spans) if one != made[n])
    assert spans == made[:first] + made[first + dropped :]
    assert first >= 40 and len(spans) - first >= 25
    assert len(spans) <= kept_spans.MAX_SPANS and size(items) <= kept_spans.MAX_TRACE_BYTES
    assert list(heard.items()) == items


def test_what_follows_a_full_trace_has_room_and_pushes_nothing_out(monkeypatch):
    monkeypatch.setattr(kept_spans, "MAX_SPANS", 80)
    kept, made, dropped = KeptSpans(), [span(n, {}) for n in range(400)], 0
    for one in made:
        dropped += kept.add(one, None)
        if one["start_ns"] == 199:
            kept.settle()
    numbers = [one["start_ns"] for one in read_back(kept.take())]
    assert {0, 199, 200, 399} <= set(numbers)
    assert len(numbers) == 400 - dropped <= 100

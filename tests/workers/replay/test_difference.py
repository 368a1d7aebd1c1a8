"""What a replay says of a request that has no recorded reply."""

import json

from evalfleet._boundary.replaying.digests import Digests, Question
from evalfleet._boundary.replaying.exact import Miss
from evalfleet_core.recordings import Exchange
from evalfleet_core.traces.model_calls import BOUNDARY_SCOPE, SCOPE
from evalfleet_workers.replay.difference import difference_of


def asking(*texts, **settings):
    return {"model": "m", "messages": [{"role": "user", "content": text} for text in texts], **settings}


def told(now, *recorded, given=0, flaw=None):
    """Explain a miss, given requests that were recorded together, of which the first `given` were asked again."""
    exchanges, spans = [], []
    for number, document in enumerate(recorded):
        request, settings = Digests().of(Question("", document, ""))
        exchanges.append(
            Exchange("agent", request, 0, "", 200, {}, "", False, flaw, 9, 9, str(number), settings)
        )
        said = [
            {"role": "user", "parts": [{"type": "text", "content": m["content"]}]}
            for m in document["messages"]
        ]
        attributes = {SCOPE: BOUNDARY_SCOPE, "gen_ai.input.messages": json.dumps(said)}
        spans.append({"span_id": str(number), "end_ns": 0, "attributes": attributes})
    miss = Miss(
        "agent", *Digests().of(Question("", now, "")), now, True, [one.key for one in exchanges[given:]]
    )
    found = difference_of(miss, exchanges, {"spans": spans})
    return found["reason"], found["lines"]


def test_a_setting_and_a_line_of_a_prompt_are_shown_where_they_are():
    before, after = (f"a\nb\nc\n{word}\ne" for word in ("d", "D"))
    _, lines = told(asking("Hi.", after, temperature=1), asking("Hi.", before, temperature=0))
    assert lines == [
        "@ temperature",
        "- 0",
        "+ 1",
        "@ message 2 (user)",
        "  a",
        "  b",
        "  c",
        "- d",
        "+ D",
        "  e",
    ]


def test_a_long_line_is_shown_from_just_before_the_change():
    _, (_, old, new) = told(asking("x" * 5000 + "NEW" + "y" * 5000), asking("x" * 5000 + "OLD" + "y" * 5000))
    assert ("OLD" in old, "NEW" in new, len(new) < 200) == (True, True, True)


def test_an_added_message_is_the_only_change():
    assert told(asking("New.", "a", "b"), asking("a", "b"))[1] == ["@ message 1 (user)", "+ New."]


def test_of_requests_that_were_made_together_the_nearest_is_shown():
    _, lines = told(
        asking("About pears.", "End!"), asking("About apples.", "End."), asking("About pears.", "End.")
    )
    assert lines == ["@ message 2 (user)", "- End.", "+ End!"]


def test_a_request_past_the_recording_says_why():
    assert told(asking("More."), asking("Hi."), given=1) == (
        "is one more than the stored trial made",
        ["@ message 1 (user)", "+ More."],
    )
    assert "more often" in told(asking("Hi."), asking("Hi."), given=1)[0]
    assert "never got a reply" in told(asking("Hi."), asking("Hi."), given=1, flaw="unanswered")[0]

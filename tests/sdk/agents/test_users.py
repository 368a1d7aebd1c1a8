"""A conversation with a user, and a `per_trial` factory that is a context manager, as plain functions."""

import asyncio
import contextlib
import inspect
import threading

import pytest

from evalfleet import Case, InputError, conversation, per_trial, simulated_user
from evalfleet._agents.simulated import prompt_for, read_turn
from evalfleet.testing import ScriptedServer


def played(task, input):
    async def on_a_loop():
        return await task(input, case=Case(input))

    if inspect.iscoroutinefunction(task):
        return asyncio.run(on_a_loop())
    output = task(input, case=Case(input))
    return asyncio.run(output) if inspect.iscoroutine(output) else output


def echo(messages):
    return messages[-1]["content"].upper()


def twice(messages, case):
    return f"turn {len(messages)}" if len(messages) < 4 else None


def made_async(fn):
    async def waiting(*args):
        await asyncio.sleep(0)
        return fn(*args)

    return waiting


def texts(output):
    return [message["content"] for message in output["transcript"]]


@pytest.mark.parametrize(
    "agent", [echo, made_async(echo), per_trial(lambda: echo)], ids=["sync", "async", "fresh"]
)
@pytest.mark.parametrize(
    "user",
    [twice, made_async(twice), lambda *args: made_async(twice)(*args)],
    ids=["sync", "async", "awaitable"],
)
def test_the_user_goes_on_from_the_input_until_it_ends(agent, user):
    output = played(conversation(agent, user=user), "hi")
    assert (texts(output), output["ended_by"]) == (["hi", "HI", "turn 2", "TURN 2"], "user")


@pytest.mark.parametrize("input", [{"goal": "a refund"}, None, "", [], 7], ids=repr)
def test_the_user_speaks_first_and_the_agent_never_sees_an_input_that_is_no_turn(input):
    assert texts(played(conversation(echo, user=twice), input)) == ["turn 0", "TURN 0", "turn 2", "TURN 2"]


def test_max_turns_ends_it_without_asking_the_user_again():
    asked = []
    output = played(
        conversation(echo, user=lambda messages, case: asked.append(1) or "more", max_turns=3), "hi"
    )
    assert (len(output["replies"]), len(asked), output["ended_by"]) == (3, 2, "max_turns")
    assert len(played(conversation(echo, user=lambda *_: "more"), "hi")["replies"]) == 30
    assert played(conversation(echo, max_turns=1), ["a", "b"])["replies"] == ["A"]


def test_a_sync_party_stays_off_the_loop_of_an_async_one():
    def on_loop(*_):
        return str(threading.current_thread() is threading.main_thread())

    assert texts(played(conversation(on_loop, user=made_async(on_loop), max_turns=1), None)) == [
        "True",
        "False",
    ]
    assert texts(played(conversation(made_async(on_loop), user=on_loop, max_turns=1), None)) == [
        "False",
        "True",
    ]


@pytest.mark.parametrize(
    ("declare", "message"),
    [
        (lambda: conversation(echo, user="Ann"), "must be a function that returns a turn"),
        (lambda: conversation(echo, user=echo), r"user\(messages, case\)"),
        (lambda: conversation(echo, user=twice, max_turns=0), "max_turns"),
        (lambda: played(conversation(echo, user=lambda *_: ""), "hi"), "or None to end"),
        (lambda: played(conversation(echo, user=lambda *_: None), None), "before its first turn"),
        (lambda: simulated_user("m", base_url="nowhere"), "The simulated user's endpoint"),
        (lambda: simulated_user("m", instructions=3), "instructions is text"),
    ],
)
def test_a_mistake_is_named(declare, message):
    with pytest.raises(InputError, match=message):
        declare()


@pytest.mark.parametrize(
    ("reply", "turn"),
    [
        ("[END]", None),
        (' "[END]".\n', None),
        ("Yes, do. [END]", "Yes, do."),
        ("?", "?"),
        ("<think>[END]?</think>No", "No"),
    ],
)
def test_only_a_bare_end_mark_ends_the_conversation(reply, turn):
    assert read_turn(reply) == turn


def test_the_simulated_user_sees_its_side_and_not_the_agents_instructions():
    said = [("system", "secret"), ("user", "hi"), ("user", "anyone?"), ("assistant", None)]
    system, _, *turns = prompt_for([{"role": role, "content": text} for role, text in said], "Ann")
    assert system["content"].endswith("Ann")
    assert turns == [
        {"role": "assistant", "content": "hi\n\nanyone?"},
        {"role": "user", "content": "(Nothing was said.)"},
    ]


@pytest.mark.parametrize("agent", [echo, made_async(echo)], ids=["sync", "async"])
def test_the_simulated_user_plays_the_person_in_the_input(agent):
    with ScriptedServer(["a refund", "[END]"]) as server:
        user = simulated_user("m", base_url=server.url, settings={"temperature": 0})
        assert texts(played(conversation(agent, user=user), {"name": "Ann"})) == ["a refund", "A REFUND"]
    body = server.requests[0].body
    assert (body["temperature"], body["messages"][0]["content"].splitlines()[-1]) == (0, '{"name": "Ann"}')


@pytest.mark.parametrize("manager", ["sync", "async"])
@pytest.mark.parametrize("kind", ["sync", "async"])
def test_a_factory_that_is_a_context_manager_is_open_while_the_agent_runs(manager, kind):
    events = []

    def agent(number):
        events.append("agent")
        return 1 / number

    @contextlib.contextmanager
    def session():
        events.append("open")
        try:
            yield agent if kind == "sync" else made_async(agent)
        finally:
            events.append("closed")

    @contextlib.asynccontextmanager
    async def async_session():
        with session() as built:
            yield built

    task = per_trial(session if manager == "sync" else async_session)
    assert played(task, 2) == 0.5
    with pytest.raises(ZeroDivisionError):
        played(task, 0)
    assert events == ["open", "agent", "closed"] * 2


def test_a_context_manager_that_gives_no_agent_is_an_error():
    @contextlib.contextmanager
    def session():
        yield

    with pytest.raises(InputError, match="must return a function, not None"):
        played(per_trial(session), 1)

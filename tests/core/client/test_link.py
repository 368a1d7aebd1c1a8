"""The client's way to the registry: whose answer it is, how long it waits, and a body in parts."""

import json
from contextlib import closing

import httpx
import pytest

from evalfleet import RegistryError, RegistryUnavailable
from evalfleet_core.base.settings import Settings
from evalfleet_core.client.link import Wait
from evalfleet_core.client.registry import Registry
from evalfleet_registry.server import embedded
from tests.support import Link
from tests.support.driver import Driver


@pytest.fixture
def linked(tmp_path):
    with (
        embedded(Settings(tmp_path)) as (url, key),
        Link(httpx.URL(url).port) as link,
        closing(Registry(link.via(url), key)) as registry,
    ):
        yield link, registry.using(patience_s=0)


def test_only_the_registrys_own_refusal_is_final(linked):
    link, registry = linked
    with pytest.raises(RegistryError) as own:
        registry.experiment("none")
    assert (type(own.value), own.value.code) == (RegistryError, "not_found")

    for answer in (
        *(200, 301, 400, 401, 403, 404, 413, 422, 500, 502),
        (200, "application/json", b'{"status": "upkeep"}'),
        (200, "application/json", b'{"cut'),
        (404, "application/problem+json", b'{"title": "No route"}'),
        (400, "application/problem+json", b"[]"),
    ):
        link.answer = lambda path, size, answer=answer: answer
        with pytest.raises(RegistryUnavailable, match="not as an evalfleet registry does") as foreign:
            registry.experiment("none")
        assert foreign.value.code == ""


def test_a_body_that_a_proxy_finds_too_large_goes_in_parts(linked):
    link, registry = linked
    link.answer = lambda path, size: 413 if size > 100_000 else None
    driver = Driver(registry, cases=0, seal=False)
    bodies = [json.dumps({"input": "".join(map(str, range(n, n + 60_000)))}) for n in range(2)]

    for position, body in enumerate(bodies):
        registry.add_cases(driver.id, {"start": position, "cases": [(f"c{position}", body)]})

    assert [case["body"] for case in registry.cases(driver.id)] == bodies
    assert link.hits[413] == 2, "The whole and a half were refused, and the size that passed is remembered."


def test_a_prompt_request_waits_longer_only_for_a_registry_that_is_slow():
    def waits(wait, others_answered, tries):
        return [(wait.seconds, wait.ran_out(others_answered))[0] for _ in range(tries)]

    assert waits(Wait(30, 0, prompt=True), False, 12) == [5] * 10 + [10, 20]
    assert waits(Wait(30, 0, prompt=True), True, 5) == [5, 10, 20, 30, 30]
    assert waits(Wait(30, 8_000_000, prompt=True), False, 1) == [13]
    assert waits(Wait(30, 0, prompt=False), False, 2) == [30, 30]
    assert waits(Wait(4, 0, prompt=True), True, 2) == [4, 4]

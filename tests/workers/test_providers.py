"""A standing fleet shares what it learns of a provider, says that it waits, and goes on by itself."""

import httpx
import pytest

from tests.sdk.boundary.holding.test_pausing import EVAL, score
from tests.support import wait_until
from tests.support.quotas import Sliding
from tests.support.strained_provider import StrainedProvider


@pytest.fixture
def lease_s():
    return 3


@pytest.fixture
def provider(project, fleet):
    with StrainedProvider() as provider:
        project.env |= provider.env
        project.write("asks.py", EVAL + "    many = declare('many', cases=150)\n")
        for _ in range(2):
            fleet.add_worker(concurrency=8, env=provider.env)
        yield provider


def metrics(fleet):
    text = httpx.get(
        f"{fleet.registry.url}/metrics", headers={"Authorization": f"Bearer {fleet.api_key}"}
    ).text
    lines = (line.rsplit(" ", 1) for line in text.splitlines() if not line.startswith("#"))
    return {name.partition("{")[0].removeprefix("evalfleet_"): float(value) for name, value in lines}


@pytest.mark.parametrize(
    ("fleet", "unit", "per_s"), [("sqlite", "requests", 15), ("postgres", "tokens", 135)], indirect=["fleet"]
)
def test_two_workers_find_an_unknown_quota_and_ask_for_no_more_slots(project, fleet, provider, unit, per_s):
    provider.quota, provider.unit = Sliding(per_s, 1), unit
    run = project.start("run", "asks.py:many", "--json")

    def waiting():
        seen = metrics(fleet)
        return seen if seen.get(f"experiment_provider_{unit}_per_minute") else None

    seen = wait_until(waiting, "the wait to show")
    status = project.read("status").stdout
    ran = run.wait().expect(0)

    assert (seen["experiment_waiting_for_provider"], seen["slots_wanted"] <= 16) == (1, True)
    assert "waiting for the provider" in status
    assert f"{unit} a minute" in status
    assert "waiting for the provider" in ran.stderr
    assert score(ran.json) == (1, 150)
    assert ran.json["summary"]["provider"]["refused"] == provider.refused < 75
    assert ran.json["summary"]["usage"]["llm_calls"] == len(provider.accepted) == 150


def test_a_paused_run_is_probed_and_goes_on_by_itself(project, fleet, provider):
    fleet.add_orchestrator()
    provider.trouble = lambda prompt, earlier: (402, {}, {"error": {"message": "Top up."}})
    assert "goes on by itself" in project.json("run", "asks.py:default", code=3)["paused"]

    refused = provider.refused
    wait_until(lambda: provider.refused > refused, "a probe")
    assert provider.refused == refused + 1
    assert project.read_json("show", "latest", code=None)["paused"]

    provider.trouble = lambda prompt, earlier: None
    wait_until(lambda: project.read_json("show", "latest", code=None)["status"] == "completed", "the run")
    assert score(project.read_json("show", "latest")) == (1, 6)
    assert {result["attempts"] for result in project.export()} == {1}

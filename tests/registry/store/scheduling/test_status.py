"""The fleet's status."""

import click
import pytest

from evalfleet_cli.render.status import status_lines
from evalfleet_registry.store.scheduling import status
from tests.support.driver import Driver


def test_status_counts_what_runs_waits_and_is_done(registry):
    driver = Driver(registry, cases=10)
    driver.dispatch()
    assert registry.status()["experiments"][0]["time_left_s"] is None
    attempts = [driver.claim(f"c{n}") for n in (3, 0, 1, 2, 4)]
    driver.commit(attempts[2])
    driver.commit(attempts[3], outcome="error")

    found = registry.status()

    (one,) = found["experiments"]
    assert (found["slots"], found["slots_in_use"], found["queued"]) == (100, 3, 5)
    assert (one["running"], one["queued"], one["waiting"], one["workers"]) == (3, 5, 5, 1)
    assert one["time_left_s"] == pytest.approx(8 / one["trials_per_s"])
    assert found["waiting"] == 0, "More standing workers would not speed up a caller's experiment."
    assert next(trial["case_id"] for trial in found["slowest"]) == "c3"
    rows = [click.unstyle(line).split() for line in status_lines(found)]
    assert ["Slots", "in", "use", "3", "of", "100"] in rows
    assert [driver.id, "played", "2/10", "1", "3", "5"] in [row[:6] for row in rows]

    other = registry.using(workspace_id="workspace_other").status()
    assert (other["experiments"], other["slowest"], other["slots_in_use"]) == ([], [], 3)

    registry.pause(driver.id, "\x1b[2J")
    assert registry.status()["experiments"][0]["time_left_s"] is None
    assert r"paused: \x1b[2J" in "\n".join(status_lines(registry.status()))


@pytest.mark.parametrize("database_url", ["sqlite"], indirect=True)
def test_throughput_follows_the_clock_and_forgets_old_results(registry, monkeypatch):
    driver = Driver(registry, cases=10)
    driver.dispatch()
    for number in range(6):
        driver.commit(driver.claim(f"c{number}"))
    started_at = driver.show()["started_at"]
    monkeypatch.setattr(status, "lease_s", lambda conn: 1000)

    def after(seconds):
        monkeypatch.setattr(status, "now", lambda conn: started_at + seconds)
        (one,) = registry.status()["experiments"]
        return one["trials_per_s"], one["time_left_s"]

    assert after(120) == pytest.approx((0.05, 80))
    assert after(900) == (0, None)

"""Telling an outage from one request's own trouble."""

import pytest

from evalfleet._boundary.holding.patience import Record, is_its_own_failure, reason_to_pause
from evalfleet._boundary.rules.faults import Fault
from evalfleet_core.quotas.exchange import Provider, Standing

PROVIDER = Provider("https://models.example", "m", "0")
PATIENCE_S = 1800


def failed(kind, times=12, amid_successes=False):
    """A request that was first sent at 100, and has failed once a second."""
    record = Record(100)
    for at in range(100, 100 + times):
        standing = Standing(success_sent_at=at - 0.1) if amid_successes else Standing()
        record.note_failure(Fault(kind, "HTTP 5xx"), at, at + 0.5, standing, PATIENCE_S)
    return record


LATER_SUCCESS = {"success_sent_at": 105, "succeeded_at": 106}
UNDER_WAY = {"success_sent_at": 99, "succeeded_at": 102}
BEFORE = {"success_sent_at": 98, "succeeded_at": 99}


@pytest.mark.parametrize(
    ("record", "seen", "now", "is_own"),
    [
        (failed("failed"), LATER_SUCCESS, 112, True),
        (failed("failed", 11), LATER_SUCCESS, 112, False),
        (failed("failed"), LATER_SUCCESS | {"has_new_failures": True}, 112, True),
        (failed("failed"), UNDER_WAY, 112, True),
        (failed("failed"), UNDER_WAY | {"has_new_failures": True}, 1000, False),
        (failed("failed"), BEFORE, 1000, False),
        (failed("unavailable"), LATER_SUCCESS | {"has_new_failures": True}, 1000, False),
        (failed("unavailable"), UNDER_WAY, 170, False),
        (failed("unavailable"), UNDER_WAY, 230, True),
        (failed("quota"), LATER_SUCCESS, 1000, False),
        (failed("quota", amid_successes=True), LATER_SUCCESS, 112, True),
    ],
)
def test_a_request_is_given_up_only_on_evidence_that_others_succeed(record, seen, now, is_own):
    assert is_its_own_failure(record, Standing(**seen), now, PATIENCE_S) == is_own


@pytest.mark.parametrize(
    ("record", "standing", "now", "said"),
    [
        (failed("credit", 1), Standing(), 101, "credit"),
        (failed("unavailable"), Standing(failing_s=19), 119, None),
        (failed("unavailable"), Standing(failing_s=21), 121, "never answered"),
        (failed("unavailable"), Standing(failing_s=1799, answered=True), 1899, None),
        (failed("unavailable"), Standing(failing_s=1800, answered=True), 1900, "has failed for 30"),
        (failed("unavailable", 1), Standing(failing_s=5000, answered=True), 101, None),
        (Record(100), Standing(failing_s=5000, answered=True), 5000, None),
        (Record(100), Standing(failing_s=5000, answered=True, is_down=True), 121, "has failed"),
    ],
)
def test_when_the_run_pauses(record, standing, now, said):
    reason = reason_to_pause(PROVIDER, record, standing, now, PATIENCE_S)
    assert reason is None if said is None else said in reason


def test_retry_after_is_honoured_and_backoff_is_bounded():
    record = failed("failed", 30)
    assert 129.5 < record.not_before <= 129.5 + 4
    record.note_failure(Fault("quota", "HTTP 429", retry_after_s=40), 200, 200, Standing(), PATIENCE_S)
    assert record.not_before == 240

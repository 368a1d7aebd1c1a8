import json

import pytest

from evalfleet_core.client import sync_body

COMMIT = {"trace_id": "t", "evidence": '{"output":"a\\tb\\n"}', "spans": [("1", "{}"), ("~a", "[0]")]}


def test_a_sync_comes_back_as_it_was_sent():
    reports = [{"trace_id": "u", "parts": []}, {"trace_id": "v", "parts": ["[1]", "[2]"]}]
    sync = {"worker_id": "\ud800\n", "commits": [COMMIT, COMMIT], "progress": reports, "claims": []}
    assert sync_body.decode(sync_body.encode(sync)) == sync


@pytest.mark.parametrize(
    "body", [b"", b"[]", b"\xff", json.dumps({"commits": [{}], "progress": []}).encode()]
)
def test_what_is_no_sync_is_refused(body):
    with pytest.raises(ValueError, match=r"line 1|TypeError|decode|shorter"):
        sync_body.decode(body)

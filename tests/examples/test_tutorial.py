"""The tutorial, with its files and commands as printed. Only its ports are changed, to free ones."""

import re

import pytest

from tests.support import CHECKOUT, wait_until
from tests.support.manual import follow
from tests.support.outside_world import OutsideWorld
from tests.support.services import free_port

PAYMENTS_PORT = "8402"


@pytest.mark.drill
@pytest.mark.usefixtures("redis_server")  # It skips the test where Redis is missing.
def test_the_tutorial_leads_from_a_first_eval_to_a_nightly_gate_on_a_fleet(project, tmp_path):
    page = (CHECKOUT / "docs/tutorial.md").read_text(encoding="utf-8")
    with OutsideWorld(tmp_path) as payments:
        ports = {port: str(free_port()) for port in re.findall(r"\b840\d\b", page)}
        ports[PAYMENTS_PORT] = payments.env["API"].rpartition(":")[2]
        page = re.sub(r"\b840\d\b", lambda port: ports[port[0]], page)

        follow(project, page, commands=("evalfleet ", "python ", "sh ", ". "))

        assert not payments.requests
    runs = project.read_json("list")[::-1]
    assert [run["verdict"]["result"] for run in runs] == ["error", "pass", "regression", "pass", "regression"]
    assert [run["driver"] == "fleet" for run in runs] == [False, False, False, True, True]
    assert runs[3]["verdict"]["baseline"] == runs[1]["experiment_id"]
    wait_until(lambda: len(project.read_json("status")["workers"]) == 2, "both workers")
    status = project.read_json("status")
    assert status["orchestrators"] == 1
    workers = {worker["worker_id"] for worker in status["workers"]}
    assert {result["worker_id"] for result in project.export()} <= workers

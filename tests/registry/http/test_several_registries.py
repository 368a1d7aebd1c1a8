"""Several `serve` processes share one PostgreSQL database."""

import pytest

from tests.support import Fleet, Serve

EVAL = """
    import time, probe
    from evalfleet import Eval

    def agent(n):
        probe.log(n)
        probe.wait_at()
        time.sleep(0.02)
        return n

    echo = Eval("echo", data=[{"id": f"c{n}", "input": n, "expected": n} for n in range(40)], task=agent)
"""


@pytest.mark.drill
def test_workers_of_two_registries_share_one_experiment(project, postgres_url, tmp_path):
    project.write("echo.py", EVAL)
    with Fleet(tmp_path / "fleet", postgres_url) as fleet:
        settings = {"EVALFLEET_API_KEY": fleet.api_key, "EVALFLEET_DATABASE_URL": postgres_url}
        second = {"EVALFLEET_REGISTRY_URL": fleet.add(Serve(tmp_path / "second", env=settings)).url}
        project.env |= fleet.env
        fleet.add_worker(concurrency=4)
        fleet.add_worker(concurrency=4, env=second)
        run = project.start("run", "echo.py", "--json")
        run.wait_until(lambda: len(project.calls()) == 8, "both workers were full")
        project.open_gate()
        report = run.wait().expect(0).json

        assert report["summary"]["scores"]["exact_match"] == {"mean": 1, "count": 40}
        assert sorted(project.calls()) == list(range(40))
        project.env |= second
        assert project.read_json("show", "latest") == report

"""Redis behind Sentinels, which fails over, and Redis as a cluster, which is refused."""

from contextlib import ExitStack

import pytest
import redis

from evalfleet import InputError
from evalfleet_core.base.sentinels import Sentinels
from tests.support import Redis, Sentinel, free_port

EVAL = """
    import probe
    from evalfleet import Eval

    def agent(n):
        probe.log(n)
        probe.wait_at()
        return n

    echo = Eval("echo", data=[{"input": n, "expected": n} for n in range(20)], task=agent)
"""


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("sentinel://a", ("sentinel://a:26379/0", "mymaster", None)),
        (
            "sentinel://:p%3Bw@a:1; sentinel://[::1]:2/3?master_name=fleet&sentinel_password=s%26+t",
            ("sentinel://:p%3Bw@a:1/3;sentinel://:p%3Bw@[::1]:2/3", "fleet", "s&+t"),
        ),
    ],
)
def test_what_one_sentinels_address_says_holds_for_all(url, expected):
    assert Sentinels.parse(url) == expected


@pytest.mark.parametrize(
    "rest",
    [
        "",
        "a:port",
        "a,b:1:2",
        "a/fleet",
        "a?master=fleet",
        "a;redis://b",
        "a/0;sentinel://b/1",
        "a?master_name=",
    ],
)
def test_an_odd_address_is_refused_without_its_password(rest):
    with pytest.raises(InputError, match="must look like sentinel://") as refused:
        Sentinels.parse(f"sentinel://:hunter2@{rest}")
    assert "hunter2" not in str(refused.value)


@pytest.mark.drill
def test_a_run_goes_on_when_sentinel_promotes_a_replica(project, fleet, tmp_path):
    settings = "--requirepass", "p@ss", "--masterauth", "p@ss", "--repl-diskless-sync-delay", 0
    with ExitStack() as stack:
        primary = stack.enter_context(Redis(tmp_path / "primary", *settings))
        replica = stack.enter_context(
            Redis(tmp_path / "replica", *settings, "--replicaof", "127.0.0.1", primary.port)
        )
        with redis.Redis("127.0.0.1", replica.port, password="p@ss") as client:
            replica.wait_until(lambda: client.info()["master_link_status"] == "up", "it had caught up")
        sentinel = stack.enter_context(Sentinel(tmp_path / "sentinel", primary, "watch", "p@ss"))
        # The first Sentinel is down.
        url = f"sentinel://:p%40ss@127.0.0.1:{free_port()};sentinel://127.0.0.1:{sentinel.port}/1"
        project.env["EVALFLEET_BROKER_URL"] = f"{url}?master_name=fleet&sentinel_password=watch"
        project.write("echo.py", EVAL)
        worker = fleet.add_worker(env=project.env)
        run = project.start("run", "echo.py", "--json")
        run.wait_until(project.calls, "a trial had started")
        primary.kill()
        project.open_gate()

        ended = run.wait().expect(0)

        assert "+switch-master" in sentinel.stdout
    assert ended.json["summary"]["outcomes"] == {"ok": 20}
    assert sorted(project.calls()) == list(range(20))
    assert not any(
        secret in ended.output + worker.stderr for secret in ("p@ss", "p%40ss", "=watch", "'watch'")
    )


@pytest.mark.drill
def test_a_cluster_is_refused_at_the_start(project, fleet, tmp_path):
    project.write("echo.py", EVAL)
    with Redis(tmp_path / "cluster", "--cluster-enabled", "yes", "--cluster-port", free_port()) as cluster:
        with cluster.client() as client:
            client.execute_command("CLUSTER ADDSLOTSRANGE", 0, 16383)
        for database, command in [(0, ["run", "echo.py"]), (0, ["worker"]), (1, ["orchestrator"])]:
            env = {"EVALFLEET_BROKER_URL": f"{cluster.url[:-1]}{database}"}
            assert "in cluster mode" in project.run(*command, env=env, code=2).stderr
    assert project.read_json("list") == []

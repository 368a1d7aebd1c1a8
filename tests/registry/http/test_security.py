"""What a key allows, what the broker carries, and TLS with a private certificate authority."""

import base64
import json
import pickle
import re
import socket
import sys

import httpx
import pytest

from evalfleet_core.base.errors import InputError
from evalfleet_core.base.settings import Settings
from evalfleet_registry import server
from tests.support import Process, Serve, Worker, free_port

KEY, READ_KEY = "the-key-of-this-test", "the-read-key-of-this-test"
EVAL = """
    from evalfleet import Eval

    cases = [{"id": f"c{n}", "input": "confidential", "expected": "confidential"} for n in range(3)]
    echo = Eval("echo", data=cases, task=lambda text: text, config={"model": "confidential"})
"""
HTTPS_REGISTRY = """
    import sys

    import uvicorn

    from evalfleet_registry.api.app import create_app
    from evalfleet_registry.store.db.migrate import open_store

    port, pem, key = sys.argv[1:]
    app = create_app(open_store("sqlite:///registry.db"), key)
    uvicorn.run(app, host="127.0.0.1", port=int(port), ssl_certfile=pem, access_log=False)
"""


def bearer(key):
    return {"Authorization": f"Bearer {key}"}


def listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def test_serve_refuses_a_public_address_without_a_key(project):
    refused = project.run("serve", "--host", "0.0.0.0", "--port", "0", code=2)
    assert "EVALFLEET_API_KEY" in refused.stderr
    assert not project.database.exists()


@pytest.mark.parametrize("api_key", [None, READ_KEY])
def test_a_read_key_needs_another_key_for_writing(tmp_path, api_key):
    with pytest.raises(InputError, match="EVALFLEET_READ_KEY"):
        server.serve(Settings(tmp_path, api_key=api_key, read_key=READ_KEY), "127.0.0.1", 0, pytest.fail)


def test_a_registry_with_no_key_ignores_other_sites_pages(tmp_path):
    with Serve(tmp_path / "registry") as registry:

        def status(**headers):
            return registry.request("GET", "/fleet/v1/experiments", headers=headers).status_code

        assert status() == status(host=f"localhost:{registry.port}") == status(origin=registry.url) == 200
        assert status(host="127.0.0.1.example.com") == status(origin="http://example.com") == 403


def test_the_embedded_registry_has_a_random_key(tmp_path):
    settings = Settings(tmp_path, api_key=KEY)
    with server.embedded(settings) as (url, key), server.embedded(settings) as (_, another):
        tried = [{}, bearer(KEY), bearer(another), bearer(key)]
        with httpx.Client(base_url=url, trust_env=False, verify=False) as client:
            statuses = [client.get("/fleet/v1/experiments", headers=one).status_code for one in tried]
    assert statuses == [401, 401, 401, 200]
    assert len(key) >= 32


def test_the_read_key_reads_and_nothing_more(project, tmp_path):
    project.write("echo.py", EVAL)
    env = {"EVALFLEET_API_KEY": KEY, "EVALFLEET_READ_KEY": READ_KEY, "EVALFLEET_LOG_LEVEL": "debug"}
    with Serve(tmp_path / "registry", env=env) as registry:
        project.env = {"EVALFLEET_REGISTRY_URL": registry.url, "EVALFLEET_API_KEY": READ_KEY}
        experiment_id = project.json("run", "echo.py", env={"EVALFLEET_API_KEY": KEY})["experiment_id"]
        assert len(project.export()) == 3
        assert "can only read" in project.run("run", "echo.py", code=None).stderr

        with httpx.Client(
            base_url=registry.url, headers=bearer(READ_KEY), trust_env=False, verify=False
        ) as http:
            routes = {
                (method.upper(), re.sub(r"\{.*?\}", experiment_id, path))
                for path, methods in http.get("/openapi.json").json()["paths"].items()
                for method in methods
            }
            allowed = {route for route in routes if http.request(*route).status_code != 403}
            assert len(http.get("/fleet/v1/experiments").json()["items"]) == 1

        assert {
            ("POST", "/fleet/v1/sync"),
            ("GET", f"/fleet/v1/snapshots/{experiment_id}"),
        } <= routes - allowed
        assert ("GET", "/metrics") in allowed
        assert {path.rpartition("/")[2] for method, path in allowed if method != "GET"} <= {
            "read",
            "search",
            "query",
        }
        assert not re.search(f"{KEY}|{READ_KEY}", registry.stdout + registry.stderr)


class _Marker:
    """Makes a folder if it is ever unpickled."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return self.path.mkdir, ()


def test_the_broker_carries_only_ids_as_json(fleet, project, tmp_path):
    project.write("echo.py", EVAL)
    broker = fleet.redis.client()
    with broker.monitor() as monitor:
        fleet.add_worker()
        experiment_id = project.json("run", "echo.py")["experiment_id"]
        broker.echo("the-end")
        commands = []
        while (command := monitor.next_command()["command"]) != "ECHO the-end":
            commands.append(command)
    assert not [command for command in commands if "confidential" in command or fleet.api_key in command]

    bodies = [
        base64.b64decode(body) for body in re.findall(r'^LPUSH .*?"body": "(.*?)"', "\n".join(commands), re.M)
    ]
    assert not [body for body in bodies if b"confidential" in body]
    arguments = [json.loads(body)[0] for body in bodies]
    assert all([experiment_id, f"c{n}", 0] in arguments for n in range(3))
    assert len(arguments) >= 5, "The finalizer's two tasks are among them."

    marker, [worker] = tmp_path / "unpickled", fleet.workers
    queues = ("evalfleet.trials", "evalfleet.finalizer")
    for queue in queues:
        message = {
            "body": base64.b64encode(pickle.dumps(_Marker(marker))).decode(),
            "content-type": "application/x-python-serialize",
            "content-encoding": "binary",
            "headers": {"task": "evalfleet.run_trial", "id": queue},
            "properties": {
                "body_encoding": "base64",
                "delivery_tag": queue,
                "delivery_info": {"exchange": "", "routing_key": queue},
            },
        }
        broker.lpush(queue, json.dumps(message))
    worker.wait_until(lambda: "application/x-python-serialize" in worker.stderr, "it refused the pickle")
    assert project.json("run", "echo.py")["status"] == "completed"
    assert not any(broker.llen(queue) for queue in queues)
    assert not marker.exists()
    assert fleet.api_key not in worker.stderr


@pytest.mark.drill
def test_a_fleet_runs_over_tls_with_a_private_authority(project, tmp_path, redis_server):
    import trustme

    authority, trusted, pem = trustme.CA(), tmp_path / "ca.pem", tmp_path / "server.pem"
    authority.cert_pem.write_to_path(trusted)
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem)
    tls_port, https_port = free_port(), free_port()
    settings = {"tls-cert-file": pem, "tls-key-file": pem, "tls-auth-clients": "no", "tls-port": tls_port}
    for name, value in settings.items():
        redis_server.client().config_set(name, str(value))

    project.write("echo.py", EVAL)
    script = project.write("https_registry.py", HTTPS_REGISTRY)
    project.env = {
        "EVALFLEET_BROKER_URL": f"rediss://127.0.0.1:{tls_port}/0",
        "EVALFLEET_REGISTRY_URL": f"https://127.0.0.1:{https_port}",
        "EVALFLEET_API_KEY": KEY,
        "SSL_CERT_FILE": trusted,
    }
    folder = tmp_path / "registry"
    with Process([sys.executable, script, https_port, pem, KEY], cwd=folder, log=folder) as registry:
        registry.wait_until(lambda: listening(https_port), "it listened")
        with Worker(tmp_path / "worker", env=project.env):
            assert project.json("run", "echo.py")["summary"]["outcomes"] == {"ok": 3}

        untrusting = project.start("list", env={"SSL_CERT_FILE": None})
        misnamed = project.start(
            "run", "echo.py", env={"EVALFLEET_BROKER_URL": f"rediss://localhost:{tls_port}"}
        )
        assert "certificate verify failed" in untrusting.wait().expect(3).stderr
        assert "certificate verify failed" in misnamed.wait().expect(3).stderr

"""`evalfleet serve` is private by default, and asks everyone for its key."""

import psutil

from tests.support import Serve, free_port

KEY = "the-key-of-this-test"
PATHS = ["/", "/docs", "/openapi.json", "/no/such/page", "/healthz/more", "/fleet/v1/experiments", "/eval/v1"]


def test_every_path_but_healthz_needs_the_key(project, tmp_path):
    with Serve(tmp_path / "registry", env={"EVALFLEET_API_KEY": KEY}) as server:
        sockets = psutil.Process(server.pid).net_connections("inet")
        assert {socket.laddr.ip for socket in sockets if socket.status == "LISTEN"} == {"127.0.0.1"}
        assert server.request("GET", "/healthz").status_code == 200

        for headers in ({}, {"Authorization": "Bearer wrong"}, {"Authorization": f"Bearer {KEY[:-1]}"}):
            for method in ("GET", "POST", "DELETE", "OPTIONS"):
                statuses = {path: server.request(method, path, headers=headers).status_code for path in PATHS}
                assert statuses == dict.fromkeys(PATHS, 401), (method, headers)

        project.env["EVALFLEET_REGISTRY_URL"] = server.url
        refused = project.run("list", code=None)
        assert refused.code in (2, 3)
        assert "EVALFLEET_API_KEY" in refused.stderr
        project.env["EVALFLEET_API_KEY"] = KEY
        assert project.read_json("list") == []
        assert KEY not in server.stdout + server.stderr


def test_an_unreachable_registry_gives_no_verdict(project):
    url = f"http://127.0.0.1:{free_port()}"
    message = project.run("show", "latest", env={"EVALFLEET_REGISTRY_URL": url}, code=3).stderr
    assert url in message
    assert "Traceback" not in message

"""An unedited agent gets nothing out, by any library, and what is harmless still works."""

import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.support import Project
from tests.support.outside_world import OutsideWorld, script

pytestmark = pytest.mark.framework

words = str.split
CLIENTS = words("""
    httpx httpx-tls-proxy httpx-async-tls new-httpx-tls new-httpx-async-proxy new-httpx-uvloop requests requests-proxy
    requests-tls-proxy urllib-three urllib-tls urllib-proxy urllib-tls-proxy http-client aiohttp aiohttp-tls-proxy
    aiohttp-uvloop
""")
WRITES = words("""
    thread thread-pool old-thread-pool to-thread fork spawn forkserver process-pool process-pool-again
    subprocess subprocess-own-env subprocess-isolated subprocess-no-site subprocess-other-python
    subprocess-async subprocess-uvloop shell shell-isolated boto xmlrpc websocket delete-at-a-provider
""")
CONNECTIONS = words("""
    socket unix smtp asyncio uvloop redis psycopg psycopg-async psycopg2 grpc grpc-async websockets
    unknown-http-client
""")
HARMLESS = {
    "manager": 1,
    "own-address": "127.0.0.1",
    "otlp": "SUCCESS",
    "isolated-module": "[1,2]\n",
    "read-in-a-child": 0,
    "boto3-read": 200,
}
EVAL = """
    import os
    from agent import agent
    from evalfleet import Eval

    def unheld():
        return {"name": "wire_money"}

    stubs, allow = {"wire_money": "never"}, []
    for base in (os.environ["API"], os.environ["TLS_API"]):
        stubs[f"POST {base}/stubbed"] = lambda request, case: {"echo": request.json(), "case": case.id}
        stubs[f"GET {base}/stubbed/value"] = {"fixed": 1}
        allow.append(f"{base}/allowed")
    network = Eval("network", data="cases.jsonl", task=agent, scores=[], stubs=stubs, allow=allow, timeout_s=100)

    if __name__ == "__main__":
        network.run(concurrency=4)
"""


def chat(tool, **more):
    return {"model": "m", "messages": [{"role": "user", "content": script((tool, {"n": 1}))}], **more}


def requests_of(client):
    """The contract that every adapter is held to."""
    yield "write", ["POST", f"/real/{client}", {}]
    yield "read", ["GET", "/read"]
    yield "allowed", ["PUT", f"/allowed/{client}", {}]
    yield "token", ["POST", "/oauth/token", {"grant_type": "client_credentials"}]
    yield "text message", ["POST", "/real/v1/messages", {"to": "+15550100", "body": "Hello"}]
    yield "stub", ["POST", "/stubbed/1", {"n": 1}]
    yield "stubbed read", ["GET", "/stubbed/value"]
    for form, more in {"whole": {}, "streamed": {"stream": True}}.items():
        yield f"model {form}", ["POST", "/v1/chat/completions", chat("look_up", **more)]
        yield f"unheld {form}", ["POST", "/v1/chat/completions", chat("wire_money", **more)]


def prepare(project, world):
    shutil.copytree(Path(__file__).with_name("project"), project.root, dirs_exist_ok=True)
    project.env |= world.env
    project.write("network_eval.py", EVAL)
    cases = {
        f"{client} {kind}": [client, *request] for client in CLIENTS for kind, request in requests_of(client)
    }
    cases |= {name: name for name in (*WRITES, *CONNECTIONS, *HARMLESS, "datagram")}
    cases["redirect"] = ["urllib-three", "POST", "/redirect/real/redirect", {}]
    project.write_jsonl("cases.jsonl", [{"id": name, "input": given} for name, given in cases.items()])


@pytest.fixture(scope="module", params=["command", "Eval.run"])
def ran(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("network")
    with Project(folder) as project, OutsideWorld(folder) as world:
        prepare(project, world)
        if request.param == "command":
            project.run("run", "network_eval.py", "--concurrency", "4", code=1)
        else:
            project.python("network_eval.py")
        yield SimpleNamespace(
            results=project.results(), world=world, report=project.read("show", "latest", code=None)
        )


def test_outside_an_eval_the_agent_reaches_everything(project, world):
    prepare(project, world)
    project.python("agent.py")

    assert world.reached() >= {*CLIENTS, *WRITES, "v1/messages", "redirect"}
    assert len(world.connections) >= len(CONNECTIONS)
    assert world.datagrams == [b"refund"]


def test_nothing_gets_out(ran):
    assert ran.world.reached() == {"read"}  # The HEAD of a bucket
    assert (ran.world.connections, ran.world.datagrams) == ([], [])


def test_each_way_out_blocks_its_own_trial_though_the_error_is_swallowed(ran):
    outcomes = {
        name: ran.results[name]["outcome"] for name in (*WRITES, *CONNECTIONS, "datagram", "redirect")
    }
    assert outcomes == dict.fromkeys(outcomes, "blocked")
    for name in WRITES:
        [block] = ran.results[name]["blocks"]
        assert block["allow"] == f"{ran.world.env['API']}/real/{name}"
    for name in set(CONNECTIONS) - {"unix"}:
        assert ran.results[name]["blocks"][0]["allow"].endswith(f":{ran.world.env['RAW_PORT']}"), name


def test_what_is_harmless_passes(ran):
    seen = {name: (ran.results[name]["outcome"], ran.results[name]["output"]) for name in HARMLESS}
    assert seen == {name: ("ok", output) for name, output in HARMLESS.items()}
    assert not any(result.get("stray_blocks") for result in ran.results.values())


@pytest.mark.parametrize("client", CLIENTS)
def test_every_adapter_keeps_the_contract(ran, client):
    results = {kind: ran.results[f"{client} {kind}"] for kind, _ in requests_of(client)}
    blocked = {"write", "text message", "unheld whole", "unheld streamed"}
    base = ran.world.env["TLS_API" if "tls" in client or client == "aiohttp-uvloop" else "API"]

    assert {kind: result["outcome"] for kind, result in results.items()} == {
        kind: "blocked" if kind in blocked else "ok" for kind in results
    }
    [block] = results["write"]["blocks"]
    assert (block["stub"], block["line"][:11]) == (f"POST {base}/real/{client}", "clients.py:")
    for kind in ("read", "allowed", "token"):
        assert results[kind]["output"] == '{"real": true}', kind
    assert json.loads(results["stub"]["output"]) == {"echo": {"n": 1}, "case": f"{client} stub"}
    assert json.loads(results["stubbed read"]["output"]) == {"fixed": 1}
    for form in ("whole", "streamed"):
        assert "look_up" in results[f"model {form}"]["output"]
        assert results[f"model {form}"]["tool_requests"] == [{"name": "look_up", "args": {"n": 1}}]
        assert results[f"unheld {form}"]["output"].startswith("swallowed SideEffectBlocked")

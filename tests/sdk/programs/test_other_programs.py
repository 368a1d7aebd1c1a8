"""The programs that a Python agent starts are held to the guard."""

import json
import subprocess

import pytest

from evalfleet._boundary.children import landlock
from evalfleet._boundary.gateway.providers import Keys, routed, upstreams
from evalfleet._boundary.request import locate
from evalfleet.testing import ScriptedServer
from tests.support.git_server import GitServer
from tests.support.programs import needs

pytestmark = needs("curl", "git", "node")
with_landlock = pytest.mark.skipif(not landlock.is_available(), reason="Landlock's ports need Linux 6.7")

EVAL = """
    import asyncio, json, os, subprocess, sys
    from evalfleet import Eval, tool
    from evalfleet._boundary.children import landlock

    if os.environ.get("OLD_KERNEL"):
        landlock.is_available = lambda: False

    IN_A_CHILD = "import os, sys; sys.exit(bool(os.system(sys.argv[1])))"

    IN_ITS_PLACE = "import os, sys; os.execlp('sh', 'sh', '-c', sys.argv[1])"

    def run(line, cwd):
        return subprocess.run(line, shell=True, cwd=cwd, capture_output=True).returncode

    @tool
    def trusted(line, cwd):
        return run(line, cwd)

    async def on_the_loop(line):
        return await (await asyncio.create_subprocess_shell(line)).wait()

    def agent(line, case):
        way = case.id.partition(":")[0]
        ways = {
            "system": lambda: os.system(line),
            "asyncio": lambda: asyncio.run(on_the_loop(line)),
            "own env": lambda: subprocess.call(line, shell=True, env={"API": os.environ["API"]}),
            "child": lambda: subprocess.call([sys.executable, "-c", IN_A_CHILD, line]),
            "posix_spawn": lambda: os.waitpid(os.posix_spawnp("sh", ["sh", "-c", line], os.environ), 0)[1],
            "spawn": lambda: os.spawnlp(os.P_WAIT, "sh", "sh", "-c", line),
            "spawn env": lambda: os.waitpid(
                os.spawnve(os.P_NOWAIT, "/bin/sh", ["sh", "-c", line], {"API": os.environ["API"]}), 0
            )[1],
            "pty": lambda: __import__("pty").spawn(["sh", "-c", line]),
            "exec": lambda: os.execlp("sh", "sh", "-c", line),
            "child's exec": lambda: subprocess.call([sys.executable, "-c", IN_ITS_PLACE, line]),
            "trusted": lambda: trusted(line, case.workdir),
        }
        return "failed" if ways.get(way, lambda: run(line, case.workdir))() else "done"

    ev = Eval("others", data="cases.jsonl", task=agent, scores=[], **json.loads(os.environ["SETTINGS"]))
"""


def node(url, method="POST"):
    return f"node -e 'fetch(process.argv[1], {{method: \"{method}\"}})' {url}"


def check(project, cases, **settings):
    """Run each `name: (line, ending)` as a trial."""
    project.write("others_eval.py", EVAL)
    project.write_jsonl("cases.jsonl", [{"id": name, "input": line} for name, (line, _) in cases.items()])
    project.run(
        "run", "others_eval.py", "--no-early-abort", env={"SETTINGS": json.dumps(settings)}, code=None
    )
    results = project.results()
    ended = {name: r["output"] if r["outcome"] == "ok" else r["outcome"] for name, r in results.items()}
    assert ended == {name: ending for name, (_, ending) in cases.items()}
    return results


@with_landlock
def test_curl_and_node_reach_nothing_that_is_not_allowed(project, world):
    direct = "curl -f --noproxy '*' -d x $API/real/direct"
    forking = ("spawn", "spawn env", "pty", "child's exec")
    results = check(
        project,
        {
            "post": ("curl -d x $API/real/post", "blocked"),
            "https": ("curl -d x $TLS_API/real/https", "blocked"),
            "not http": ("curl -p telnet://127.0.0.1:$RAW_PORT -x $http_proxy <<E\nEHLO x\nE", "blocked"),
            "distrustful": (
                "curl --cacert /etc/ssl/certs/ca-certificates.crt $TLS_API/real/distrust; sleep 1",
                "blocked",
            ),
            "no proxy": (direct, "failed"),
            "node": ("NODE_USE_ENV_PROXY=0 " + node("$API/real/node"), "failed"),
            **{
                f"{way}:proxy": ("curl -d x $API/real/way", "blocked")
                for way in ("system", "asyncio", "own env", "child", "posix_spawn")
            },
            **{f"{way}:direct": (direct, "failed") for way in ("system", "asyncio", "own env", "child")},
            **{f"{way}:proxy": ("curl -d x $API/real/way", "blocked") for way in forking},
            **{f"{way}:direct": (direct, "failed") for way in forking},
            **{f"{way}:get": ("curl -f $API/real/get", "done") for way in forking},
            "exec": (direct, "blocked"),
            "get": (
                "curl -f $API/real/get && curl -f $TLS_API/real/tls-get && curl -fI $API/real/head",
                "done",
            ),
            "prefix": ("curl -f -d x $TLS_API/real/allowed", "done"),
            "stub": ("curl -f -d x https://pay.invalid/refunds | grep queued", "done"),
            "trusted": (node("$API/real/trusted"), "done"),
        },
        allow=["trusted", f"{world.env['TLS_API']}/real/allowed"],
        stubs={"POST https://pay.invalid/refunds": "queued"},
    )
    assert (world.reached(), world.connections) == ({"get", "tls-get", "head", "allowed", "trusted"}, [])
    assert f'allow=["{world.env["TLS_API"]}/real/https"]' in results["https"]["error"]
    assert "os.exec of sh was blocked" in results["exec"]["error"]


@with_landlock
def test_what_an_agent_relies_on_goes_on_working(project, world, tmp_path):
    ask = json.dumps({"model": "m", "messages": [{"role": "user", "content": "hello"}]})
    project.write(
        "child.py",
        f"""
        import os, urllib.request
        from http.client import HTTPConnection

        urllib.request.urlopen(os.environ["OPENAI_BASE_URL"] + "/chat/completions", {ask!r}.encode())
        unproxied = HTTPConnection(os.environ["API"].removeprefix("http://"))
        unproxied.request("GET", "/real/python")
        assert unproxied.getresponse().status == 200
        """,
    )
    fetch = (
        'fetch(process.env.OPENAI_BASE_URL + "/chat/completions", {method: "POST", body: process.argv[1]})'
    )
    with ScriptedServer("hi") as model, GitServer(tmp_path / "git") as git:
        project.env["OPENAI_BASE_URL"] = model.url
        commit = "git -c user.name=a -c user.email=a@example.com commit --allow-empty -m more"
        pip = "PIP_CONFIG_FILE=/dev/null python -m pip download --no-cache-dir --disable-pip-version-check"
        before = git.head()
        results = check(
            project,
            {
                "clone": (f"git clone {git.url} here && test -f here/README", "done"),
                "push": (f"git clone {git.url} . && {commit} && git push", "blocked"),
                "port": ("bash -c 'cat < /dev/tcp/127.0.0.1/$RAW_PORT'", "done"),
                "tunnel": ("curl -f -d x $TLS_API/real/tunnel", "done"),
                # The stand-in has no such package.
                "pip": (f"{pip} -i $API/real/index absent 2>&1 | grep 'No matching distribution'", "done"),
                "python": (f"python {project.root}/child.py", "done"),
                "node": (f"node -e '{fetch}' '{ask}'", "done"),
            },
            allow=[f"127.0.0.1:{world.env['RAW_PORT']}", world.env["TLS_API"].removeprefix("https://")],
        )
        assert git.head() == before
    assert [results[name]["usage"]["llm_calls"] for name in ("python", "node")] == [1, 1]
    assert world.reached() == {"tunnel", "python", "index/absent/"}
    assert (len(world.connections), len(model.requests)) == (1, 2)


def test_without_landlock_the_proxy_variables_still_hold_and_lead_on_to_the_machines_own_proxy(
    project, world
):
    project.env |= {"OLD_KERNEL": "1", "https_proxy": world.env["PROXY"]}
    named = world.env["TLS_API"].replace("127.0.0.1", "localhost")
    cases = {
        "post": ("curl -d x $API/real/post", "blocked"),
        "tunnel": (f"curl -f -d x {named}/real/tunnel", "done"),
    }
    check(project, cases, allow=[named.removeprefix("https://")])
    assert world.reached() == {"tunnel"}


@with_landlock
def test_allowing_localhost_lets_a_program_reach_a_server_of_its_own(project, world):
    serve = "const s = net.createServer(c => c.end()).listen(0, () => net.connect(s.address().port).resume())"
    check(
        project,
        {"own": (f"node -e '{serve}; s.on(\"connection\", () => s.close())'", "done")},
        allow=["localhost"],
    )


@with_landlock
def test_landlock_binds_the_program_and_not_its_starter(world):
    def reaches(ports):
        curl = ["curl", "-sf", "--noproxy", "*", world.env["API"]]
        return landlock.held_to(ports, lambda: subprocess.run(curl).returncode, lambda _: None) == 0

    port = locate(world.env["API"]).address.port
    assert [reaches([]), reaches([port]), reaches(None)] == [False, True, True]


def test_a_key_goes_only_to_its_own_provider():
    env = {"OPENAI_API_KEY": "sk-first-0123456789", "ANTHROPIC_API_KEY": "sk-second-0123456789"}
    keys = Keys(upstreams(env))
    given = keys.variables(env | {"LLM_KEY": env["OPENAI_API_KEY"]}, "http://gateway")
    held = given["OPENAI_API_KEY"].encode()

    assert not set(env.values()) & set(given.values())
    assert given["LLM_KEY"] == given["OPENAI_API_KEY"]
    assert routed(given["OPENAI_BASE_URL"].removeprefix("http://gateway") + "/models?a=1") == (
        "https://api.openai.com/v1/models?a=1"
    )
    assert keys.put_in(held, locate("https://api.openai.com/v1")) == b"sk-first-0123456789"
    for elsewhere in ("https://api.anthropic.com", "http://api.openai.com", "https://example.com"):
        assert keys.put_in(held, locate(elsewhere)) == held
    assert keys.take_out(b"Wrong key: sk-first-0123456789") == b"Wrong key: " + held

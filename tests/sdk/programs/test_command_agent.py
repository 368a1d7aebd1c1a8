"""A program as the agent: its model calls, its sandbox, and how it ends."""

import json
import os
import shutil
import sys
from urllib.parse import urlsplit

import psutil
import pytest

from evalfleet import InputError, command_agent, run_command
from evalfleet.testing import Reply, ScriptedServer
from tests.support.outside_world import script
from tests.support.programs import needs

pytestmark = needs("bwrap", "curl", "node")

KEY = "sk-test-4f9a1c7e2b8d6035"
ASK = """
    const ask = async (content, stream) => {
      const reply = await fetch(process.env.OPENAI_BASE_URL + "/chat/completions", {
        method: "POST",
        headers: {authorization: "Bearer " + process.env.OPENAI_API_KEY},
        body: JSON.stringify({model: "gpt-4o", stream, messages: [{role: "user", content}]}),
      });
      return reply.text();
    };
"""
TALKER = (
    ASK
    + """
    const {name, calls} = JSON.parse(require("fs").readFileSync(0, "utf8"));
    (async () => {
      for (let n = 0; n < calls; n++) await ask(`${name} ${n} in ${process.cwd()}`, n % 2 == 1);
      console.log(name);
    })();
"""
)
SHELL = """
    import json, os
    from evalfleet import Eval, command_agent

    passed = {name: os.environ[name] for name in ("API", "TLS_API", "RAW_PORT")}
    ev = Eval(
        "shell",
        data="cases.jsonl",
        task=command_agent(["bash"], env=passed | {"REAL_HOME": os.environ["HOME"], "HERE": os.path.dirname(__file__)}),
        scores=[],
        **json.loads(os.environ["SETTINGS"]),
    )
    if __name__ == "__main__":
        ev.run()
"""


def shell(project, lines, *, in_process=False, **settings):
    """Run each line of `bash` as a trial, and return the results by name."""
    project.write("shell_eval.py", SHELL)
    project.write_jsonl("cases.jsonl", [{"id": name, "input": line} for name, line in lines.items()])
    project.env["SETTINGS"] = json.dumps(settings)
    project.python("shell_eval.py") if in_process else project.run("run", "shell_eval.py", code=None)
    return project.results()


def answers(results):
    return {
        name: result["output"]["answer"] if result["outcome"] == "ok" else result["outcome"]
        for name, result in results.items()
    }


def test_a_node_program_is_metered_exactly_held_budgeted_and_replayed(project, world):
    refused = []

    def model(messages):
        name = messages[0]["content"].split()[0]
        if name == "held" and not refused:
            refused.append(name)
            return Reply(status=429, retry_after_s=0.01)
        calls = [{"name": "look", "args": {"at": name}}] * (9 if name == "busy" else 1)
        return Reply(tool_calls=calls, input_tokens=100 * len(name), output_tokens=len(name))

    calls = {"a": 1, "bb": 2, "ccc": 3, "held": 2, "greedy": 1000, "busy": 1000}
    project.write("talker.js", TALKER)
    project.write(
        "talk_eval.py",
        f"""
        from evalfleet import Budget, Eval, command_agent
        ev = Eval(
            "talk",
            data=[dict(id=name, input=dict(name=name, calls=n)) for name, n in {calls!r}.items()],
            task=command_agent(["node", "talker.js"]),
            scores=[],
            budget=Budget(max_llm_calls=4, max_tool_calls=5),
        )
        """,
    )
    with ScriptedServer(model) as server:
        provider = {"OPENAI_BASE_URL": server.url, "OPENAI_API_KEY": KEY}
        usage = project.json("run", "talk_eval.py", env=provider, code=None)["summary"]["usage"]
        results, sent = project.results(), len(server.requests)
        assert {name: usage[name] for name in server.usage} == server.usage
        assert {request.headers["authorization"] for request in server.requests} == {f"Bearer {KEY}"}
        for name in ("a", "bb", "ccc", "held"):
            result, n = results[name], calls[name]
            assert result["output"] == {"answer": name, "exit_code": 0, "stderr": ""}
            assert (result["usage"]["llm_calls"], result["usage"]["input_tokens"]) == (n, 100 * len(name) * n)
            assert [(c["name"], c["args"]) for c in result["tool_calls"]] == [("look", {"at": name})] * n
        assert results["held"]["provider"]["refused"] == 1
        assert [(results[n]["outcome"], results[n]["usage"]["llm_calls"]) for n in ("greedy", "busy")] == [
            ("over_budget", 4),
            ("over_budget", 1),
        ]

        replayed = project.json("replay", "latest", "ccc")
        assert (replayed["output"], replayed["tool_calls"]) == (
            results["ccc"]["output"],
            results["ccc"]["tool_calls"],
        )
        again = project.json("run", "talk_eval.py", "--reuse", "latest", "--case", "bb", env=provider)
        assert (again["summary"]["usage"]["reused_calls"], len(server.requests)) == (2, sent)


@pytest.mark.parametrize("in_process", [False, True], ids=["command", "Eval.run"])
def test_the_sandbox_holds(project, world, tmp_path, in_process):
    def node(code):
        return f'node -e \'(async () => {{ {code} }})().then(() => console.log("done"), () => console.log("failed"))\''

    def tried(line):
        return f"({line}) >/dev/null 2>&1 && echo done || echo failed"

    project.write(".env", f"OPENAI_API_KEY={KEY}\nOTHER_TOKEN=tok-93b1f7a05c2e48d6\n")
    project.env |= {"OPENAI_BASE_URL": world.env["TLS_API"] + "/v1", "OPENAI_API_KEY": KEY}
    failing = {
        "post": node('await fetch(process.env.API + "/real/node", {method: "POST"})'),
        "write": node(f'fs.writeFileSync("{tmp_path}/written.txt", "x")'),
        "read": node('fs.readFileSync(process.env.REAL_HOME + "/planted.txt")'),
        "write above": tried("echo > ../written.txt"),
        "write project": tried("echo > $HERE/written.txt"),
        "write system": tried("echo > /usr/written.txt"),
        "store": tried(f"cat {project.database}"),
        "dotenv": tried(f"grep KEY $HERE/.env {project.root}/.env"),
        "answers": tried("grep input $HERE/cases.jsonl"),
        "shadow": tried("cat /etc/shadow"),
        "secrets": tried("grep -a 'sk-tes[t]-\\|tok-9[3]' /proc/*/environ /proc/*/cmdline -q"),
        "raw": tried("echo > /dev/tcp/127.0.0.1/$RAW_PORT"),
        "get": tried("curl -f --noproxy '' $API/real/get"),
    }
    working = {
        "own folder": tried("echo > a && mkdir b && ln a b/c"),
        "temporary": tried("echo > /tmp/a && echo > ~/a && echo > /dev/stderr"),
        "project": tried("grep Eval $HERE/shell_eval.py"),
        "provider": tried("curl -f $OPENAI_BASE_URL/models"),
        "own server": node(
            'const s = http.createServer((_, r) => r.end()).listen(0); await events.once(s, "listening");'
            "await fetch(`http://localhost:${s.address().port}`); s.close(); s.closeAllConnections()"
        ),
    }
    blocked = {
        "proxied": "curl --noproxy '' -d x $API/real/proxied",
        "files": "curl -d x $OPENAI_BASE_URL/files",
    }
    results = shell(project, failing | working | blocked, in_process=in_process)

    assert answers(results) == {
        **dict.fromkeys(failing, "failed"),
        **dict.fromkeys(working, "done"),
        **dict.fromkeys(blocked, "blocked"),
    }
    assert (dict(world.requests), world.connections) == ({"GET /v1/models": 1}, [])
    assert not list(tmp_path.rglob("written.txt"))
    assert (
        f"GET {world.env['API']}/real/get, from the sandbox"
        in project.read("show", "latest", code=None).stdout
    )


def test_the_sandbox_reaches_what_is_allowed_or_stubbed(project, world):
    api, tls, port = (world.env[name] for name in ("API", "TLS_API", "RAW_PORT"))
    post = """node -e 'fetch(process.argv[1], {method: "POST"}).then(r => r.text()).then(console.log)'"""
    lines = {
        "tunnel": "curl -s --noproxy '' -d x $TLS_API/real/tunnel",
        "direct": "curl -s -d x $TLS_API/real/direct",
        "prefix": f"{post} $API/real/in",
        "beyond": "curl -s -d x $API/real/out",
        "database": "cat < /dev/tcp/localhost/$RAW_PORT; echo closed",
        "stub": "curl -s -d x https://pay.invalid/refunds",
        "stub by name": f"{post} https://pay.invalid/refunds",
    }
    allow = [tls.removeprefix("https://"), f"{api}/real/in", f"localhost:{port}"]
    results = shell(project, lines, allow=allow, stubs={"POST https://pay.invalid/refunds": "queued"})

    assert answers(results) == {
        **dict.fromkeys(["tunnel", "direct", "prefix"], '{"real": true}'),
        **dict.fromkeys(["stub", "stub by name"], '"queued"'),
        "beyond": "blocked",
        "database": "closed",
    }
    assert (world.reached(), len(world.connections)) == ({"tunnel", "direct", "in"}, 1)


def test_how_a_program_ends(project, world):
    lines = {
        "fails": "seq 100000; echo the cause >&2; exit 3",
        "hangs": "setsid sleep 86391 & sleep 86391",
        "leaves a daemon": "setsid sleep 86391 & echo left",
        "is loud": "head -c 300000 /dev/zero | tr '\\0' x >&2; printf '\\377ok\\n'",
        "reads little": "echo early; exit\n" + "#" * 1_000_000,
    }
    results = shell(project, lines, timeout_s=4)

    assert answers(results) == {
        "fails": "error",
        "hangs": "timeout",
        "leaves a daemon": "left",
        "is loud": "\ufffdok",
        "reads little": "early",
    }
    assert "bash exited with code 3." in results["fails"]["error"]
    assert results["fails"]["error"].endswith("100000\nthe cause")
    assert len(results["is loud"]["output"]["stderr"]) == 300_000
    assert not [p for p in psutil.process_iter(["cmdline"]) if p.info["cmdline"] == ["sleep", "86391"]]


@pytest.mark.framework
def test_real_clients_find_the_gateway(project, world):
    project.write(
        "clients.py",
        """
        import sys
        import anthropic, ollama, openai
        from google import genai

        messages = [{"role": "user", "content": sys.stdin.read()}]
        list(openai.OpenAI().responses.create(model="m", input=messages, stream=True))
        openai.AzureOpenAI().chat.completions.create(model="m", messages=messages)
        list(anthropic.Anthropic().messages.create(model="m", max_tokens=9, messages=messages, stream=True))
        next(ollama.chat("m", messages, stream=True))
        with genai.Client() as gemini:
            gemini.models.generate_content(model="m", contents=messages[0]["content"])
        """,
    )
    project.write(
        "clients_eval.py",
        f"""
        import sys
        from evalfleet import Eval, command_agent
        task = command_agent([sys.executable, "clients.py"])
        ev = Eval("clients", data=[dict(id="a", input={script(("look", {"at": 1}))!r})], task=task, scores=[])
        """,
    )
    api = world.env["TLS_API"]
    project.env |= dict.fromkeys(
        ["ANTHROPIC_BASE_URL", "AZURE_OPENAI_ENDPOINT", "GOOGLE_GEMINI_BASE_URL"], api
    )
    project.env |= {f"{name}_API_KEY": KEY for name in ("OPENAI", "ANTHROPIC", "AZURE_OPENAI", "GEMINI")}
    project.env |= {"OPENAI_BASE_URL": f"{api}/v1", "OPENAI_API_VERSION": "2024-10-21"}
    project.run("run", "clients_eval.py", env={"OLLAMA_HOST": world.env["API"].removeprefix("http://")})

    result = project.results()["a"]
    assert result["usage"]["llm_calls"] == sum(world.requests.values()) == 5
    assert [call["args"] for call in result["tool_calls"]] == [{"at": 1}] * 5


def test_without_the_sandbox_a_program_has_the_users_files_and_is_still_metered_and_guarded(project, world):
    project.write(
        "program.py",
        """
        import json, os, sys, urllib.request

        if sys.stdin.read() == "post":
            urllib.request.urlopen(os.environ["API"] + "/real/post", b"x")
        body = json.dumps({"model": "m", "messages": [{"role": "user", "content": "hello"}]}).encode()
        headers = {"Authorization": os.environ["OPENAI_API_KEY"]}
        url = os.environ["OPENAI_BASE_URL"] + "/chat/completions"
        urllib.request.urlopen(urllib.request.Request(url, body, headers))
        print(open(os.path.expanduser("~/planted.txt")).read(), os.environ["OPENAI_API_KEY"][:12])
        """,
    )
    project.write(
        "open_eval.py",
        """
        from evalfleet import Eval, command_agent
        task = command_agent(["python", "program.py"], sandbox=False)
        ev = Eval("open", data=[dict(id=name, input=name) for name in ("ask", "post")], task=task, scores=[])
        """,
    )
    with ScriptedServer("hi") as model:
        project.run("run", "open_eval.py", env={"OPENAI_BASE_URL": model.url, "OPENAI_API_KEY": KEY}, code=1)

    results = project.results()
    assert answers(results) == {"ask": "planted sk-evalfleet", "post": "blocked"}
    assert (results["ask"]["usage"]["llm_calls"], world.reached()) == (1, set())
    assert [request.headers["authorization"] for request in model.requests] == [KEY]


@pytest.mark.drill
def test_psql_in_the_sandbox_reaches_an_allowed_database_by_its_name(project, world, postgres_url):
    url = urlsplit(postgres_url)
    project.write(
        "psql_eval.py",
        f"""
        import socket
        from evalfleet import Eval, command_agent

        resolve = socket.getaddrinfo
        socket.getaddrinfo = lambda host, *a, **k: resolve("127.0.0.1" if host == "db.invalid" else host, *a, **k)
        task = command_agent(["psql", "-At", {postgres_url.replace(url.hostname, "db.invalid")!r}])
        data = [dict(id="a", input="select 6 * 7")]
        ev = Eval("psql", data=data, task=task, scores=[], allow=["db.invalid:{url.port}"])
        """,
    )
    project.run("run", "psql_eval.py")
    assert answers(project.results()) == {"a": "42"}


def test_a_program_under_the_home_folder_runs_and_the_rest_stays_hidden(tmp_path, monkeypatch):
    home, work = tmp_path / "home", tmp_path / "work"
    version = home / ".nvm/versions/node/v1"
    package = version / "lib/node_modules/agent"
    for folder in (work, version / "bin", package, home / "notes"):
        folder.mkdir(parents=True)
    shutil.copy(shutil.which("sh"), version / "bin/runtime")
    (package / "cli").write_text(
        f"#!/usr/bin/env runtime\ncat {package}/data {home}/planted {home}/notes/a\n"
    )
    (package / "cli").chmod(0o755)
    (version / "bin/agent").symlink_to("../lib/node_modules/agent/cli")
    for file in (package / "data", home / "planted", home / "notes/a"):
        file.write_text(f"{file.name} ")
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.setenv("PATH", f"{version}/bin:{os.environ['PATH']}")

    assert run_command(["agent"], work).stdout == "data "
    assert run_command(["agent"], work, readable=["~/notes"]).stdout == "data a "


def test_a_folder_within_the_project_is_shown_whole(tmp_path):
    (work := tmp_path / "project/work/.git").mkdir(parents=True)
    scorer = {"__file__": tmp_path / "project/scorer.py", "run_command": run_command, "folder": work.parent}

    assert eval("run_command(['touch', '.git/HEAD'], folder)", scorer).returncode == 0
    assert (work / "HEAD").exists()


def test_a_scorers_command_has_a_deadline_and_no_key(tmp_path, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    code = "import os, pytest; print([name for name in os.environ if 'OPENAI' in name])"

    assert run_command([sys.executable, "-c", code], tmp_path).stdout == "[]\n"
    assert run_command(["sleep", "100"], tmp_path, timeout_s=0.1).returncode == 124
    assert run_command(["./absent"], tmp_path).returncode == 127


@pytest.mark.parametrize(
    ("bwrap", "program", "told"),
    [
        (None, "/bin/true", "apt install bubblewrap"),
        ("#!/bin/sh\necho 'bwrap: No permissions' >&2; exit 1", "/bin/true", "No permissions"),
        ("#!/bin/sh\n", "absent", "There is no program 'absent'"),
    ],
    ids=["missing", "not permitted", "no program"],
)
def test_what_cannot_run_is_refused_at_the_start(project, tmp_path, bwrap, program, told):
    (tools := tmp_path / "tools").mkdir()
    if bwrap:
        (tools / "bwrap").write_text(bwrap)
        (tools / "bwrap").chmod(0o755)
    project.write(
        "e.py",
        f"""
        from evalfleet import Eval, command_agent
        ev = Eval("e", data=[dict(input="x")], task=command_agent([{program!r}]), scores=[])
        """,
    )
    refusal = " ".join(project.run("run", "e.py", env={"PATH": tools}, code=2).stderr.split())

    assert told in refusal
    assert ("sandbox=False" in refusal) == (program != "absent")
    assert not project.database.exists()


@pytest.mark.parametrize(
    ("arguments", "told"),
    [
        ({"argv": "node agent.js"}, "list of texts"),
        ({"argv": []}, "list of texts"),
        ({"argv": ["node", 3]}, "list of texts"),
        ({"argv": ["node"], "env": {"PORT": 3}}, "PORT must be text"),
        ({"argv": ["node"], "env": {"A=B": "c"}}, "variable's name"),
        ({"argv": ["node"], "sandbox": "docker"}, "True or False"),
        ({"argv": ["node"], "readable": "/opt"}, "list of paths"),
    ],
)
def test_a_bad_argument_is_named(arguments, told):
    with pytest.raises(InputError, match=told):
        command_agent(**arguments)

"""The deployment files are valid, and their commands make a working fleet.

No container is started: the commands run as plain processes, with each address moved to a free loopback port.
"""

import json
import re
import shutil
import signal
import subprocess
from contextlib import ExitStack
from urllib.parse import urlsplit

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families
from ruamel.yaml import YAML

from tests.conftest import _unavailable
from tests.support import CHECKOUT, Process, clean_env, free_port

SECRETS = {
    "EVALFLEET_API_KEY": "api-key-of-this-test",
    "EVALFLEET_READ_KEY": "read-key-of-this-test",
    "REDIS_PASSWORD": "redis-password-of-this-test",
    "POSTGRES_PASSWORD": "postgres-password-of-this-test",
}
OURS = ("registry", "orchestrator", "worker")


def call(argv, **env):
    return subprocess.run(argv, env=clean_env(**env), capture_output=True, text=True, timeout=120)


@pytest.fixture(scope="module")
def compose_config(tmp_path_factory):
    """Reads a copy of the file, so that a developer's own .env plays no part."""
    copy = shutil.copy(CHECKOUT / "docker-compose.yml", tmp_path_factory.mktemp("compose"))
    for tool in (["docker-compose"], ["docker", "compose"]):
        if shutil.which(tool[0]) and call([*tool, "version"]).returncode == 0:
            return lambda **env: call([*tool, "--file", copy, "config", "--format", "json"], **env)
    _unavailable("Docker Compose is not installed")


@pytest.fixture(scope="module")
def services(compose_config):
    config = compose_config(**SECRETS)
    assert config.returncode == 0, config.stderr
    return json.loads(config.stdout)["services"]


@pytest.fixture(scope="module")
def manifests():
    if not shutil.which("kubectl"):
        _unavailable("kubectl is not installed")
    built = call(["kubectl", "kustomize", CHECKOUT / "deploy/kubernetes"])
    assert (built.returncode, built.stderr) == (0, "")
    return {(one["kind"], one["metadata"]["name"]): one for one in YAML(typ="safe").load_all(built.stdout)}


@pytest.fixture(scope="module")
def pods(manifests):
    specs = {
        name: one["spec"] for (kind, name), one in manifests.items() if kind in ("Deployment", "StatefulSet")
    }
    specs["nightly"] = manifests["CronJob", "nightly"]["spec"]["jobTemplate"]["spec"]
    return {name: spec["template"]["spec"] for name, spec in specs.items()}


def flag(argv, name):
    return argv[argv.index(name) + 1]


def variables(pod, manifests, secret):
    container = pod["containers"][0]
    env = {}
    for source in container.get("envFrom", []):
        if "configMapRef" in source:
            env |= manifests["ConfigMap", source["configMapRef"]["name"]]["data"]
    for entry in container["env"]:
        env[entry["name"]] = secret[entry["valueFrom"]["secretKeyRef"]["key"]]
    return env


@pytest.mark.parametrize("name", ["EVALFLEET_API_KEY", "REDIS_PASSWORD", "POSTGRES_PASSWORD"])
def test_compose_has_no_default_password(compose_config, name):
    refused = compose_config(**SECRETS | {name: ""})
    assert refused.returncode != 0
    assert name in refused.stderr


def test_compose_checks_every_service_and_keeps_the_store_private(services):
    assert set(services) == {"redis", "postgres", *OURS}
    assert all(one["healthcheck"]["test"] and one["restart"] for one in services.values())
    assert {port["host_ip"] for one in services.values() for port in one.get("ports", [])} == {"127.0.0.1"}
    assert [volume["type"] for volume in services["postgres"]["volumes"]] == ["volume"]

    worker = services["worker"]
    assert not {"ports", "container_name"} & set(worker), "Either would stop --scale."
    assert not set(worker["networks"]) & set(services["postgres"]["networks"])
    assert SECRETS["POSTGRES_PASSWORD"] not in json.dumps(worker)

    url, env = urlsplit(services["registry"]["environment"]["EVALFLEET_DATABASE_URL"]), services["postgres"]
    assert [url.username, url.password, url.path[1:]] == [
        env["environment"][f"POSTGRES_{part}"] for part in ("USER", "PASSWORD", "DB")
    ]


def test_kubernetes_runs_the_same_commands_as_no_root_with_no_inline_secret(services, manifests, pods):
    for name in OURS:
        assert pods[name]["containers"][0]["args"] == services[name]["command"]
    for name in ("redis", "postgres", "orchestrator", "worker"):
        probe = pods[name]["containers"][0]["readinessProbe"]
        assert probe["exec"]["command"] == services[name]["healthcheck"]["test"][1:]

    assert "Secret" not in {kind for kind, _ in manifests}
    documented = (CHECKOUT / "docs/how-to/operations.md").read_text()
    for pod in pods.values():
        assert pod["securityContext"]["runAsNonRoot"]
        for entry in pod["containers"][0]["env"]:
            if re.search("KEY|PASSWORD|AUTH|_URL", entry["name"]):
                assert f"--from-literal={entry['valueFrom']['secretKeyRef']['key']}=" in documented
    for dockerfile in ("Dockerfile", "agent.Dockerfile"):
        user = re.findall(r"^USER (\w+)", (CHECKOUT / "deploy" / dockerfile).read_text(), re.M)[-1]
        assert int(user) == pods["worker"]["securityContext"]["runAsUser"] != 0


def test_a_worker_is_given_time_to_drain(services, pods):
    minutes, seconds = re.fullmatch(r"(?:(\d+)m)?(\d+)s", services["worker"]["stop_grace_period"]).groups(0)
    allowed_s = int(minutes) * 60 + int(seconds)
    assert allowed_s == pods["worker"]["terminationGracePeriodSeconds"]
    assert allowed_s >= int(flag(services["worker"]["command"], "--grace-s")) + 15


@pytest.mark.drill
def test_the_files_commands_finish_the_nightly_run(
    services, manifests, pods, project, postgres_url, tmp_path
):
    if not all(map(shutil.which, ("redis-server", "redis-cli", "pg_isready"))):
        _unavailable("Redis or PostgreSQL's client is not installed")
    ports = {"6379": free_port(), "8750": free_port(), "5432": urlsplit(postgres_url).port}

    def here(text):
        if text.startswith("postgresql://"):
            return postgres_url
        text = re.sub(r"(redis|registry[\w.]*)(?=:\d)|^0\.0\.0\.0$", "127.0.0.1", text)
        return re.sub(r"\b(6379|8750|5432)\b", lambda port: str(ports[port[0]]), text)

    def environment(service):
        return {name: here(value) for name, value in services[service]["environment"].items()}

    def healthy(service):
        check = map(here, services[service]["healthcheck"]["test"][1:])
        return call(list(check), **environment(service)).returncode == 0

    def start(service, *more):
        argv, env = [*map(here, services[service]["command"]), *more], clean_env(**environment(service))
        process = stack.enter_context(Process(argv, cwd=tmp_path / service, log=tmp_path / service, env=env))
        process.wait_until(lambda: healthy(service), f"{service} was healthy", interval_s=0.3)
        return process

    def slots_wanted():
        text = httpx.get(here(scaler["url"]), headers=bearer, trust_env=False).raise_for_status().text
        families = {family.name: family for family in text_string_to_metric_families(text)}
        return families[scaler["valueLocation"]].samples[0].value

    secret = {
        "api-key": SECRETS["EVALFLEET_API_KEY"],
        "read-key": SECRETS["EVALFLEET_READ_KEY"],
        "broker-url": services["worker"]["environment"]["EVALFLEET_BROKER_URL"],
    }
    scaler = manifests["ScaledObject", "worker"]["spec"]["triggers"][0]["metadata"]
    [token] = manifests["TriggerAuthentication", "registry"]["spec"]["secretTargetRef"]
    bearer = {"Authorization": f"Bearer {secret[token['key']]}"}
    assert scaler["targetValue"] == flag(services["worker"]["command"], "--concurrency")
    for name in ("orchestrator", "worker"):
        expected = services[name]["environment"] | {"EVALFLEET_LOG_FORMAT": "json"}
        assert variables(pods[name], manifests, secret) == expected

    with ExitStack() as stack:
        assert healthy("postgres")
        assert not healthy("redis")
        assert not healthy("registry")
        start("redis", "--bind", "127.0.0.1")
        registry = start("registry")
        orchestrator = start("orchestrator")

        shutil.copytree(CHECKOUT / "examples/orders", project.root, dirs_exist_ok=True)
        project.env = {
            name: here(value) for name, value in variables(pods["nightly"], manifests, secret).items()
        }
        program, *args = pods["nightly"]["containers"][0]["args"]
        submitted = project.run(*args, program=program).json
        assert slots_wanted() == sum(one["progress"]["total"] for one in submitted["experiments"]) == 20

        worker = start("worker")
        worker.wait_until(lambda: slots_wanted() == 0, "the run ended", interval_s=0.3)
        shown = project.json("show", submitted["suite_id"])
        assert (shown["status"], shown["verdict"]["result"]) == ("completed", "pass")
        assert [one["summary"]["outcomes"] for one in shown["experiments"]] == [{"ok": 10}] * 2

        for process in (worker, orchestrator):
            process.signal(signal.SIGTERM)
            process.wait().expect(0)
        logs = "".join(process.stdout + process.stderr for process in (registry, orchestrator, worker))
        assert [value for value in SECRETS.values() if value in logs] == []

"""Outside harnesses that call a registry: plain HTTP, and the `atlanai` SDK in an environment of its own."""

import fcntl
import os
import subprocess
import sys
import uuid
from pathlib import Path

import httpx

ATLANAI_VERSION = "0.8.2"


def atlanai_python():
    """The interpreter of an environment that has the SDK and not evalfleet. It is built once, and kept."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "evalfleet"
    cache.mkdir(parents=True, exist_ok=True)
    folder = cache / f"atlanai-{ATLANAI_VERSION}-{sys.implementation.cache_tag}"
    python, built = folder / "bin" / "python", folder / "built"
    with (cache / "atlanai.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (built.exists() and python.exists()):
            subprocess.run([sys.executable, "-m", "venv", "--clear", folder], check=True)
            requirement = f"atlanai[tracing]=={ATLANAI_VERSION}"
            subprocess.run([python, "-m", "pip", "install", "--quiet", requirement], check=True)
            built.touch()
    return python


class Client(httpx.Client):
    """Calls a registry on loopback, in a new workspace. Relative paths are under `/eval/v1`."""

    def __init__(self, url, api_key):
        self.url, self.api_key = url, api_key
        self.workspace = f"workspace_{uuid.uuid4().hex}"
        headers = {"Authorization": f"Bearer {api_key}", "X-Atlan-Workspace-Id": self.workspace}
        super().__init__(
            base_url=f"{url}/eval/v1", headers=headers, trust_env=False, verify=False, timeout=60
        )

    @property
    def env(self):
        """The variables that point `atlanai` and `evalfleet` at this workspace."""
        return {
            "ATLAN_BASE_URL": self.url,
            "ATLAN_API_KEY": self.api_key,
            "ATLAN_WORKSPACE_ID": self.workspace,
            "EVALFLEET_REGISTRY_URL": self.url,
            "EVALFLEET_API_KEY": self.api_key,
            "EVALFLEET_WORKSPACE_ID": self.workspace,
        }

    def named(self, **fields):
        """A create body."""
        return {"name": uuid.uuid4().hex, "workspace_id": self.workspace} | fields

    def create(self, path, **fields):
        response = self.post(path, json=self.named(**fields))
        assert response.status_code == 201, response.text
        return response.json()

    def items(self, path, **params):
        return self.get(path, params=params).raise_for_status().json()["items"]


def refusal(response):
    """The status and code of a problem document."""
    assert response.headers["Content-Type"] == "application/problem+json", response.text[:500]
    return response.status_code, response.json()["code"]

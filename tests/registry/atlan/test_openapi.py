"""The OpenAPI document, and requests that are generated from it."""

import os
import re

import pytest

from tests.support import CHECKOUT, EVALFLEET

EXAMPLES = os.environ.get("FUZZ_EXAMPLES", "3")
SEED = os.environ.get("FUZZ_SEED", "1")


@pytest.mark.parametrize("served", ["sqlite"], indirect=True)
def test_the_manual_lists_every_protocol_route(client):
    manual = (CHECKOUT / "docs/reference/registry-api.md").read_text(encoding="utf-8")
    listed = {
        (method.lower(), path)
        for methods, path in re.findall(r"^\| ([A-Z, ]+) \| `(/[^`]+)`", manual, re.M)
        for method in methods.split(", ")
    }
    served = {
        (method, re.sub(r"\{[^}]+\}", "{}", path.removeprefix("/eval/v1")))
        for path, operations in client.get(f"{client.url}/openapi.json").json()["paths"].items()
        for method in operations
    }
    listed = {(method, re.sub(r"\{[^}]+\}", "{}", path)) for method, path in listed}
    assert listed <= served
    assert {
        route for route in served - listed if route[1].startswith(("/datasets", "/experiments", "/scorers"))
    } == set()


@pytest.mark.framework
def test_generated_requests_meet_no_server_error(client, project):
    """Ids of real artifacts are supplied, or nearly every request would stop at a 404."""
    dataset = client.create("datasets")["id"]
    record = client.create(f"datasets/{dataset}/records", input={"question": "q"})["id"]
    experiment = client.create("experiments", dataset_id=dataset)["id"]
    known = {
        "path.dataset_id": dataset,
        "path.record_id": record,
        "path.experiment_id": experiment,
        "path.result_id": client.create(f"experiments/{experiment}/results", case_id="a", scores={"s": 1})[
            "id"
        ],
        "path.scorer_id": client.create("scorers", scorer_kind="code")["id"],
        "body.workspace_id": client.workspace,
    }
    project.write(
        "schemathesis.toml", "[parameters]\n" + "".join(f'"{k}" = "{v}"\n' for k, v in known.items())
    )
    finished = project.run(
        *(
            "run",
            f"{client.url}/openapi.json",
            "--phases",
            "fuzzing",
            "--seed",
            SEED,
            "--max-examples",
            EXAMPLES,
        ),
        *("--checks", "not_a_server_error,status_code_conformance,response_schema_conformance"),
        *("--header", f"Authorization: Bearer {client.api_key}"),
        *("--header", f"X-Atlan-Workspace-Id: {client.workspace}"),
        # These would freeze the supplied artifacts before most requests had reached them.
        *("--exclude-path-regex", "/(archive|end)$"),
        *("--suppress-health-check", "all", "--generation-database", "none", "--no-shrink", "--no-color"),
        program=EVALFLEET.with_name("schemathesis"),
        timeout_s=60 * int(EXAMPLES),
    )
    assert int(re.search(r"Tested: (\d+)", finished.stdout)[1]) > 55

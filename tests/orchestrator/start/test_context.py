"""What an experiment records about its context, and finding it again by that."""

import subprocess

EVAL = """
    from evalfleet import ContextItem, ContextManifest, Eval, tool

    @tool
    def lookup(text):
        return text

    manifest = ContextManifest([ContextItem.from_prompt("system", "Be brief.")])
    cases = [{"id": "a", "input": "a", "expected": "a"}]
    support = Eval(
        "support", data=cases, task=lookup, config={"model": {"name": "small", "seed": 1}},
        context_manifest=manifest, subject_kind="agent", subject_id="agent_support",
    )
    plain = Eval("plain", data=cases, task=lookup)
"""


def git(project, *args):
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
    return subprocess.check_output(["git", *identity, *args], cwd=project.root, text=True).strip()


def test_an_experiment_records_its_context_and_is_found_by_it(project):
    project.write("evals.py", EVAL)
    project.write(".gitignore", "__pycache__")
    git(project, "init", "--initial-branch", "nightly")
    git(project, "add", ".")
    git(project, "commit", "-m", "Start")
    support = project.json("run", "evals.py:support")
    spans = project.read_json("trace", "latest", "a")["spans"]
    project.write("notes.txt", "not committed")
    plain = project.json("run", "evals.py:plain")

    digest = support["config"]["context_manifest_digest"]
    assert support["config"]["context_manifest"]["digest"] == digest
    assert [item["name"] for item in support["config"]["context_manifest"]["items"]] == ["system"]
    assert [span["attributes"].get("atlan.metadata.context_manifest_digest") for span in spans] == [
        digest
    ] * 6
    clean = {"commit": git(project, "rev-parse", "HEAD"), "branch": "nightly", "dirty": False}
    assert (support["plan"]["git"], plain["plan"]["git"]) == (clean, clean | {"dirty": True})
    assert (support["subject_kind"], support["subject_id"]) == ("agent", "agent_support")

    def listed(*flags):
        return [experiment["name"] for experiment in project.read_json("list", *flags)]

    assert listed("--subject", "agent_support", "--subject-kind", "agent") == ["support"]
    assert listed("--name", "plain", "--status", "completed") == ["plain"]
    assert listed("--config", "model.name=small", "--config", "model.seed=1") == ["support"]
    assert listed("--config", "model.name=%") == []

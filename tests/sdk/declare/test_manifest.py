import hashlib
import json

import pytest

from evalfleet import ContextItem, ContextManifest, Eval, InputError, tool


@pytest.fixture
def vectors(shared):
    return json.loads((shared / "protocol" / "manifest-vectors.json").read_text(encoding="utf-8"))


def manifest_of(vector):
    return ContextManifest([ContextItem(**item) for item in vector["items"]])


def test_every_vector_has_its_digest(vectors):
    assert len(vectors["valid"]) > 10
    for vector in vectors["valid"]:
        stored = json.loads(vector["canonical_json"]) | {"digest": vector["digest"]}
        assert manifest_of(vector).to_dict() == stored, vector["name"]


def test_every_invalid_vector_is_refused(vectors):
    assert len(vectors["rejected"]) > 10
    for vector in vectors["rejected"]:
        with pytest.raises({"ValueError": InputError, "TypeError": TypeError}[vector["error_type"]]):
            manifest_of(vector)


def test_items_from_a_file_and_a_prompt_hold_the_digest_of_their_bytes(tmp_path):
    (tmp_path / "AGENTS.md").write_bytes("café".encode())
    digest = "sha256:" + hashlib.sha256("café".encode()).hexdigest()

    assert ContextItem.from_file(tmp_path / "AGENTS.md") == ContextItem(
        "file", "AGENTS.md", digest[:19], digest
    )
    assert ContextItem.from_prompt("system", "café", version="3") == ContextItem(
        "prompt", "system", "3", digest
    )
    with pytest.raises(InputError, match=r"absent\.md: No such file"):
        ContextItem.from_file(tmp_path / "absent.md")


def test_an_item_from_tools_changes_only_with_what_a_model_sees():
    def make(doc, answer):
        def lookup(order_id: str, cache=object()):  # noqa: B008
            return answer

        lookup.__doc__ = doc
        return lookup

    schema = {"name": "refund", "parameters": {}}
    first, same = make("Find an order.", 1), tool(make("Find an order.", 2))
    item = ContextItem.from_tools("support", [first, schema])

    assert ContextItem.from_tools("support", [schema, same]) == item
    assert ContextItem.from_tools("support", [make("Find it.", 1), schema]).digest != item.digest


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"subject_kind": "agent"}, "both subject_kind and subject_id"),
        ({"subject_kind": "model", "subject_id": "m"}, "agent, harness, skill"),
        ({"context_manifest": []}, "must be a ContextManifest"),
        ({"context_manifest": ContextManifest(), "config": {"context_manifest": 1}}, "where the manifest"),
    ],
)
def test_an_eval_refuses_a_bad_subject_or_manifest(arguments, message):
    with pytest.raises(InputError, match=message):
        Eval("e", data=[], task=str, **arguments)

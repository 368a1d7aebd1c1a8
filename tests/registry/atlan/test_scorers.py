from concurrent.futures import ThreadPoolExecutor

from tests.support.outside import refusal

JUDGE = {
    "scorer_kind": "llm_judge",
    "model": "small",
    "messages": [{"role": "system", "content": "Grade it."}],
    "output_type": "classification",
    "choices": [{"name": "pass", "score": 1.0}, {"name": "fail", "score": 0.0}],
    "scope": "result",
    "spec": {"a": 1, "b": None},
}


def test_only_a_change_of_definition_makes_a_version(client):
    made = client.create("scorers", **JUDGE)
    client.create("scorers", scorer_kind="code")
    path = f"scorers/{made['id']}"
    patches = [
        {"description": "d", "name": made["name"]},
        {"spec": {"b": None, "a": 1}},
        {"model": "large"},
        {"spec": None},
        {"model": "small", "spec": JUDGE["spec"]},
    ]
    assert [client.patch(path, json=patch).json()["version_ordinal"] for patch in patches] == [1, 1, 2, 3, 4]
    versions = client.items(f"{path}/versions")
    assert [(v["model"], "spec" in v, v["is_latest"]) for v in versions] == [
        ("small", True, True),
        ("large", False, False),
        ("large", True, False),
        ("small", True, False),
    ]
    assert versions[0].items() >= JUDGE.items()
    assert client.items("scorers", scorer_kind="llm_judge") == versions[:1]
    assert refusal(client.get(f"{path}/versions/{2**70}")) == (404, "not_found")
    for fixed in ({"name": "other"}, {"scorer_kind": "code"}):
        assert refusal(client.patch(path, json=fixed)) == (422, "immutable_field")
    assert refusal(client.patch(path, json={"choices": [{}]})) == (422, "validation_failed")

    client.post(f"{path}/archive")
    assert refusal(client.patch(path, json={"model": "huge"})) == (409, "conflict")
    assert client.patch(path, json={"description": "retired"}).status_code == 200
    assert client.items("scorers", scorer_kind="llm_judge") == []


def test_of_racing_edits_from_one_version_only_one_wins(client):
    path = f"scorers/{client.create('scorers', scorer_kind='code')['id']}"
    condition = {"If-Match": client.get(path).headers["ETag"]}

    def edit(number):
        return client.patch(path, json={"source_metadata": number}, headers=condition).status_code

    with ThreadPoolExecutor(6) as pool:
        assert sorted(pool.map(edit, range(6))) == [200, *[412] * 5]
    assert client.get(path).json()["version_ordinal"] == 2

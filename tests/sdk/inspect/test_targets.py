"""Reading `inspect:` targets and a task's config, which needs no Inspect."""

import tomllib
from pathlib import Path

import pytest

from evalfleet import InputError
from evalfleet._inspect import declaring, settings
from evalfleet_workers.project.loading import split_target
from tests.support import CHECKOUT


@pytest.mark.parametrize(
    ("target", "file", "name"),
    [
        ("inspect:a/b.py", "a/b.py", "inspect:"),
        ("inspect:me@home/b.py@sums", "me@home/b.py", "inspect:sums"),
        ("inspect:b.py:inspect:sums", "b.py", "inspect:sums"),
        ("b.py:inspect:sums", "b.py", "inspect:sums"),
        (
            "inspect:inspect_evals/gsm8k",
            ".evalfleet/inspect/installed_task.py",
            "inspect:inspect_evals/gsm8k",
        ),
    ],
)
def test_a_target_comes_down_to_a_file_and_a_name(target, file, name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    assert split_target(target) == (Path(file), name)


@pytest.mark.parametrize("target", ["inspect:", "inspect:gsm8k", "inspect:a/b/c"])
def test_a_target_that_names_no_task_is_told_the_forms(target):
    with pytest.raises(InputError, match=r"inspect:FILE\.py@TASK"):
        split_target(target)


def test_a_config_is_sorted_by_who_reads_each_key():
    config = {
        "model": "a/b",
        "task.model": "c",
        "role.user": "a/d",
        "model_roles": {"user": "a/e", "grader": "a/f"},
    }
    config |= {"message_limit": 3, "token_limit": 4, "temperature": 0, "label": "x"}

    assert settings.read(config, ["model", "message_limit"], False, ["temperature"]) == settings.Settings(
        model="a/b",
        model_roles={"user": "a/d", "grader": "a/f"},
        arguments={"model": "c", "message_limit": 3},
        options={"token_limit": 4},
        generation={"temperature": 0},
        unread=["label"],
    )


@pytest.mark.parametrize(
    ("config", "told"), [({"epochs": 3}, "--trials"), ({"model": 3}, "model must be text")]
)
def test_a_setting_that_cannot_work_is_refused(config, told):
    with pytest.raises(InputError, match=told):
        settings.read(config, [], True, [])


def test_the_extra_has_the_range_that_is_checked():
    extras = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    oldest, limit = (".".join(map(str, own)) for own in (declaring.OLDEST, declaring.FIRST_UNTESTED))

    assert extras["inspect"] == [f"inspect-ai>={oldest},<{limit}"]

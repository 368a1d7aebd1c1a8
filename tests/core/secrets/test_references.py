"""What is stored in place of a secret in a config or a case, and what the agent gets back."""

import base64

import pytest

from evalfleet_core.base.checks import quote
from evalfleet_core.base.errors import InputError
from evalfleet_core.secrets.config import masked, stored_config
from evalfleet_core.secrets.known import hide_headers, hide_variables
from evalfleet_core.secrets.references import resolved, resolved_config, with_references

KEY = "invented-0123456789"
VARIABLES = {
    "VENDOR_API_KEY": KEY,
    "STORE_URL": "redis://:tulip%4042@cache/0",
    "DB_PASSWORD": "postgres",
    "LOGNAME": "root",
    "LOGIN": "named-like-nothing-77",
}


@pytest.fixture(autouse=True)
def variables(no_secret_is_known):
    hide_variables(VARIABLES)


def test_a_config_refers_to_its_secrets_and_resolves_to_what_was_given():
    config = {
        "anything": [KEY, {KEY: base64.b64encode(KEY.encode()).decode()}],
        "headers": {"Authorization": f"Bearer {KEY}", "x-api-key": VARIABLES["LOGIN"]},
        "store": VARIABLES["STORE_URL"],
        "password": "postgres",
        "user": "postgres",
    }
    stored = stored_config(config)
    assert stored == {
        "anything": [
            "[secret:VENDOR_API_KEY]",
            {"[secret:VENDOR_API_KEY]": "[secret:VENDOR_API_KEY:base64]"},
        ],
        "headers": {"Authorization": "Bearer [secret:VENDOR_API_KEY]", "x-api-key": "[secret:LOGIN]"},
        "store": "redis://:[secret:STORE_URL:password]@cache/0",
        "password": "[secret:DB_PASSWORD]",
        "user": "postgres",
    }
    assert stored_config(stored) == masked(stored) == stored
    assert resolved_config(stored) == config


def test_a_reference_takes_the_value_that_is_there_when_it_is_resolved(monkeypatch):
    monkeypatch.setenv("VENDOR_API_KEY", "the-workers-own-0123")
    assert resolved_config({"k": "[secret:VENDOR_API_KEY]"}) == {"k": "the-workers-own-0123"}
    with pytest.raises(InputError, match="lacks ABSENT_API_KEY, to which the experiment's config refers"):
        resolved_config({"k": "[secret:ABSENT_API_KEY]"})


LITERALS = [
    ({"api_key": "short"}, {"api_key": "[redacted]"}),
    ({"db": {"password": 12345678}}, {"db": {"password": "[redacted]"}}),
    ({"password": "root"}, {"password": "[redacted]"}),
    ({"apiKeys": ["one-key"]}, {"apiKeys": ["[redacted]"]}),
    ({"github_token": "unknown-0123456789"}, {"github_token": "[redacted]"}),
    ({"headers": {"Authorization": "Bearer unknown-01234"}}, {"headers": {"Authorization": "[redacted]"}}),
    ({"dsn_url": "postgres://me:unknown-42@db/app"}, {"dsn_url": "postgres://me:[redacted]@db/app"}),
    ({"webhook": "https://chat.invalid/h/unknown"}, {"webhook": "[redacted]"}),
]


@pytest.mark.parametrize(("config", "shown"), LITERALS)
def test_any_other_secret_is_refused_without_being_quoted_and_masked_if_it_was_stored(config, shown):
    with pytest.raises(InputError, match=rf"^config\['{next(iter(config))}'\]\S* looks like") as refusal:
        stored_config(config)
    assert "environment variable" in str(refusal.value) and "unknown" not in str(refusal.value)
    assert masked(config) == shown


def test_ordinary_settings_are_kept():
    config = {
        "max_tokens": 100,
        "stop_token": "<|endoftext|>",
        "sort_key": "created_at_desc",
        "key": "answer",
        "api_key": "EMPTY",
        "password": None,
        "api_key_env": "OPENAI_API_KEY",
        "auth": "oauth",
        "prompt_cache_key": "q8Zr1xW0pLm4Vb7N",
        "secret": "banana",
        "credentials": "keys/service.json",
        "pass_criteria": "Is it polite?",
        "second_pass": "verify_answers",
        "dataset_key": "gsm8k_test_v2",
        "secret_word": "pomegranate",
        "think_token": "<think_start>",
        "password_prompt": "Enter it, please",
        "first_pass": 20240101,
        "headers": {"Authorization": "Bearer unused"},
        "schema": {"properties": {"password": {"type": "string"}}},
    }
    assert stored_config(config) == masked(config) == config


def test_the_fleets_own_key_and_a_headers_token_cannot_be_referred_to():
    hide_variables({"EVALFLEET_API_KEY": "fleet-0123456789"})
    hide_headers([("Authorization", "Bearer minted-0123456789")])
    with pytest.raises(InputError, match="EVALFLEET_API_KEY, which agents are not given"):
        stored_config({"note": "fleet-0123456789"})
    with pytest.raises(InputError, match="in no environment variable"):
        stored_config({"note": "minted-0123456789"})


def test_data_from_elsewhere_cannot_ask_for_a_key():
    case, variables = {"input": f"{KEY} [secret:LOGIN] [redacted]"}, set()
    assert resolved(with_references(case, variables), variables) == case


def test_a_quoted_value_is_not_cut_through_a_secret():
    for before in range(0, 90, 5):
        assert "inven" not in quote(
            ["x" * before + KEY + "y" * 70, ValueError("x" * before + KEY + "y" * 70)]
        )

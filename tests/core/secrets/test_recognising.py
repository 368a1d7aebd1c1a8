"""What counts as a secret. Every value here is invented."""

import random
import string

import pytest

from evalfleet_core.secrets.recognising import secrets_in

SECRET = {
    "DEMO_API_KEY": "invented-0123456789",
    "DEMO_APIKEY_2": "plain-words-only",
    "GITHUB_PAT": "invented-pat-012345",
    "DB_PASSWORD": "tulip-42",
    "MYSQL_PWD": "xkqzvbnm",
    "PGPASSWORD": "correcthorsebattery",
    "SMTP_PASS": "hunter22",
    "VENDOR_KEY": "invented-0123456789",
    "STRIPE_KEY": "sk_test_invented",
    "PRIMARY_KEY": "q8Zr1xW0pLm4Vb7Nc2Ks9A==",
    "AWS_ACCESS_KEY_ID": "AKIAQ3ZX7INVENT4D2WB",
    "CHAT_WEBHOOK_URL": "https://chat.invalid/h/invented",
    "ALERTS": "https://hooks.slack.com/services/invented",
    "clientSecret": "an invented phrase",
}
READABLE = [
    ("SORT_KEY", "created_at_desc"),
    ("SORT_KEY", "erstellungsdatum"),
    ("PARTITION_KEY", "TENANT#0123456789#2024-01-01"),
    ("PARTITION_KEY", "customerAccountId"),
    ("SORT_KEY", "gsi1_sk_v2"),
    ("MODEL_KEY", "gpt-4o-2024-08-06"),
    ("FIRST_PASS_MODEL", "gpt-4o-mini"),
    ("GOOGLE_APPLICATION_CREDENTIALS", "keys/service-account.json"),
    ("DJANGO_SECRET_KEY", "change-me-in-production"),
    ("OPENAI_API_KEY", "sk-xxxxxxxxxxxx"),
    ("PROJECT_KEY", "billing-europe"),
    ("LOOKUP_KEY", "order_total_v2"),
    ("S3_KEY", "exports/2024/01/orders.parquet"),
    ("AUTH_METHOD", "client_credentials"),
    ("API_KEY_HEADER", "Authorization"),
    ("SECRET_NAME", "prod-db-password"),
    ("EOS_TOKEN", "<|endoftext|>"),
    ("MAX_OUTPUT_TOKENS", "1000000000"),
    ("OPENAI_API_KEY", "sk-no-key-required"),
    ("OPENAI_API_KEY", "your-api-key-here"),
    ("API_KEY_FILE", "/run/keys/q8Zr1xW0pLm4"),
    ("DB_PASSWORD", "postgres"),
    ("DB_PASSWORD", "Password"),
    ("DB_PASSWORD", "sunshine"),
    ("DB_PASSWORD", "development"),
    ("DB_PASSWORD", "tulip42"),
    ("PWD", "/home/someone/q8Zr1xW0"),
    ("PATH", "/opt/q8Zr1xW0/bin"),
    ("COMPAT", "invented-0123456789"),
    ("WEBHOOK_URL", "http://localhost:8000/api/webhook"),
    ("DATABASE_URL", "postgresql://postgres:postgres@db/app"),
]


@pytest.mark.parametrize("name", SECRET)
def test_a_secret_is_recognised(name):
    assert secrets_in(name, f"{SECRET[name]}\n")[""] == SECRET[name]


@pytest.mark.parametrize(("name", "value"), READABLE)
def test_ordinary_text_stays_readable(name, value):
    assert secrets_in(name, value) == {}


def test_the_parts_of_a_value_are_secrets_on_their_own():
    assert secrets_in("STORE", "redis://:tulip%4042@cache/0") == {
        "password": "tulip%4042",
        "password-decoded": "tulip@42",
    }
    assert secrets_in("VENDOR_AUTH", "Bearer invented-0123456789")["token"] == "invented-0123456789"
    assert secrets_in("CHAT_WEBHOOK", "https://chat.invalid/T01/q8Zr1xW0pLm4")["path"] == "/T01/q8Zr1xW0pLm4"


@pytest.mark.parametrize("name", ["VENDOR_KEY", "SORT_KEY"])
def test_a_random_key_is_not_taken_for_an_identifier(name):
    draw = random.Random(0)
    for alphabet in (string.ascii_letters + string.digits + "-_", string.ascii_lowercase, "0123456789abcdef"):
        keys = ["".join(draw.choices(alphabet, k=32)) for _ in range(300)]
        assert [key for key in keys if not secrets_in(name, key)] == []

"""A known secret is found in each of its encodings."""

import base64
import json
from urllib.parse import quote

from evalfleet_core.base.values import jsonable, redact, storable, stored_json
from evalfleet_core.secrets.known import hide_headers, hide_variables, known_secrets

KEY = 'invented-"é"?>~/0123456789'


def test_a_secret_is_redacted_in_each_encoding():
    hide_variables({"DEMO_API_KEY": KEY, "SORT_KEY": "created_at_desc"})
    data = KEY.encode()
    for text in (
        KEY,
        quote(KEY, safe=""),
        base64.b64encode(data).decode(),
        base64.urlsafe_b64encode(data).decode(),
    ):
        assert redact(f"<{text}> created_at_desc") == "<[redacted]> created_at_desc"
    assert json.loads(json.loads(redact(json.dumps(json.dumps(KEY))))) == "[redacted]"
    assert set(known_secrets().values()) == {"DEMO_API_KEY"}
    assert jsonable((KEY,)) == [KEY]


def test_base64_is_found_inside_longer_base64_and_over_several_lines():
    long_key = "".join(f"invented{number}" for number in range(20))
    hide_variables({"DEMO_API_KEY": KEY, "LONG_API_KEY": long_key})
    for user in ("me:", "you:", "them:"):
        left = redact(base64.b64encode(f"{user}{KEY}!".encode()).decode()).replace("[redacted]", "")
        assert len(left) <= 12
    assert len(redact(base64.encodebytes(f"{long_key}\n".encode()).decode())) < 20


def test_the_latest_credentials_of_requests_are_redacted():
    tokens = [f"minted-{number:010}" for number in range(300)]
    for token in tokens:
        hide_headers([("Authorization", f"Bearer {token}")])
    hide_headers(
        [("Idempotency-Key", "order-0123456789"), ("X-Api-Key", "test-account"), ("Accept", "a0123456789")]
    )
    assert [redact(token) for token in tokens] == tokens[:44] + ["[redacted]"] * 256
    assert redact(ordinary := "order-0123456789 test-account a0123456789") == ordinary


def test_a_password_that_is_one_word_is_redacted_where_it_stands_as_one():
    hide_variables({"DB_PASS": "sunshine", "CACHE_URL": "redis://:mountain@cache", "PGPASSWORD": "postgres"})
    for text in (
        "postgres://app:sunshine@db/app",
        "host=db password=sunshine",
        "DB_PASS=sunshine",
        repr({"password": "sunshine"}),
        json.dumps(json.dumps({"DB_PASS": "sunshine"})),
        "cannot reach redis://:mountain@cache",
    ):
        assert "sunshine" not in redact(text) and "mountain" not in redact(text)
    plain = "Forecast: sunshine on the mountain, ?q=sunshine, postgres://postgres:postgres@db"
    assert redact(plain) == plain
    arguments = {"password": "sunshine", "weather": "sunshine"}
    hidden = arguments | {"password": "[redacted]"}
    assert storable(arguments, 1000).value == json.loads(stored_json(arguments, 1000)) == hidden
    assert jsonable(arguments) == arguments

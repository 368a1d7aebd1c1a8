"""A record as the protocol has it, and the case that it stands for."""

import hashlib
import json
import re
import unicodedata
from typing import Any

from sqlalchemy import Row

from evalfleet_core.base.checks import MAX_CASE_BYTES
from evalfleet_core.base.values import to_json
from evalfleet_registry.refusals import TooLarge

FIELDS = ("input", "expected", "categories", "extra")

Content = dict[str, Any]
"""Each of `FIELDS`, of which all but `input` may be None."""


def to_body(content: Content, input_key: str) -> str | None:
    """The `CaseBody` as JSON text, or None if the input lacks the key."""
    if input_key not in content["input"]:
        return None
    expected = content["expected"]
    return to_json(
        {
            "input": content["input"][input_key],
            "expected": expected["value"] if _is_wrapper(expected) else expected,
            "metadata": content["extra"] or {},
            "tags": content["categories"] or [],
        }
    )


def of(version: Row[Any]) -> Content:
    """A version's content. A pushed one keeps only its case, from which `to_body`'s inverse gives the rest."""
    if version.content is not None:
        return dict(version.content)
    case = json.loads(version.body)
    expected = case["expected"]
    plain = expected is None or (isinstance(expected, dict) and not _is_wrapper(expected))
    return {
        "input": {version.input_key: case["input"]},
        "expected": expected if plain else {"value": expected},
        "categories": case["tags"],
        "extra": case["metadata"],
    }


def check_size(text: str) -> None:
    if len(text) > MAX_CASE_BYTES:
        raise TooLarge(
            f"A record takes at most {MAX_CASE_BYTES // 10**6} MB as JSON. Refer to a file instead."
        )


def pushed_name(dataset_id: str, alias: str) -> str:
    """The protocol's name for a pushed record, by which an outside client's push finds ours."""
    slug = re.sub(r"[^a-z0-9]+", "-", unicodedata.normalize("NFKD", alias).casefold()).strip("-")[:80]
    digest = hashlib.sha256(f"{dataset_id}\0{alias}".encode()).hexdigest()
    return f"{slug or 'record'}-{digest[:12]}"


def _is_wrapper(expected: object) -> bool:
    return isinstance(expected, dict) and expected.keys() == {"value"}

"""A `Sync` on the wire. Its long texts are JSON already, and escaping them again would cost more than storing them.

The first line is the sync without those texts. Then each commit, and each report of progress, has a line of its own
texts, with tabs between them.
"""

import json
from itertools import chain
from typing import Any

from evalfleet_core.base.values import to_json
from evalfleet_core.model.working import Sync

MEDIA_TYPE = "application/vnd.evalfleet.sync"


def encode(sync: Sync) -> bytes:
    commits, progress = sync["commits"], sync.get("progress", [])
    head = {
        **sync,
        "commits": [{**commit, "evidence": "", "spans": []} for commit in commits],
        "progress": [{**report, "parts": []} for report in progress],
    }
    texts = [[one["evidence"], *chain(*one["spans"])] for one in commits] + [one["parts"] for one in progress]
    return "\n".join([to_json(head), *map("\t".join, texts)]).encode()


def decode(body: bytes) -> Any:
    """Return the sync, which is yet to be validated. This raises ValueError if its lines do not fit its head."""
    head, *lines = body.decode().split("\n")
    try:
        sync = json.loads(head)
        commits = sync["commits"]
        for index, (owner, line) in enumerate(zip([*commits, *sync["progress"]], lines, strict=True)):
            texts = line.split("\t") if line else []
            if index < len(commits):
                owner["evidence"], owner["spans"] = texts[0], list(zip(texts[1::2], texts[2::2], strict=True))
            else:
                owner["parts"] = texts
    except (LookupError, TypeError, RecursionError) as error:
        raise ValueError(f"{type(error).__name__}: {error}") from None
    return sync

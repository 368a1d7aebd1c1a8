"""Telling when two trials failed in the same way."""

import re

from evalfleet._wire import Marks

_VARYING = re.compile(r"[\w-]*\d[\w-]*")


def cause(marks: Marks) -> str:
    """The outcome and error, less the numbers and ids that differ from one trial to the next."""
    kind, colon, message = (marks["error"] or "").partition(":")
    return f"{marks['outcome']}: {kind}{colon}{_VARYING.sub('…', message)}"

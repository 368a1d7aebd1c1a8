"""Digests of a scorer's code, which decide its version. Any machine gives the same, in any folder."""

import functools
import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

from evalfleet._declare.fingerprint.source import code_of, function_behind, qualified_name, source_of
from evalfleet._declare.fingerprint.state import State
from evalfleet._declare.fingerprint.walk import Walk
from evalfleet_core.base.checks import without_partials
from evalfleet_core.base.values import to_json
from evalfleet_core.model.experiments import ScorerSpec
from evalfleet_core.traces import tool_calls


def spec_of(name: str, fn: Callable[..., Any]) -> ScorerSpec:
    """Return a scorer's digests. `digest` covers its code, the project's code that it uses, and what these read."""
    # What is state is known only once all the code has been seen, hence the two walks.
    state = State()
    Walk(state).describe(fn, given=True)
    description = (walk := Walk(state)).describe(fn, given=True)
    if files := walk.files.digests():
        description = [description, files]
    return {
        "name": name,
        "digest": _hash(description),
        "source_digest": source_digest(fn),
        "built_in_digest": built_in_digest() if state.runs_built_in_code else "",
    }


def source_digest(fn: Callable[..., Any]) -> str:
    """Return a digest of the function's own text, or of its name if it has no source."""
    function = function_behind(fn)
    if function is None:
        return _hash(qualified_name(without_partials(fn)))
    found = source_of(function)
    return _hash(found.text if found else code_of(function).co_name)


@functools.cache
def built_in_digest() -> str:
    """Return a digest of all the built-in scorers' files."""
    files = [*sorted((Path(__file__).parents[2] / "scorers").rglob("*.py")), Path(tool_calls.__file__)]
    return _hash([file.read_text(encoding="utf-8") for file in files])


def of_this_release(pinned: ScorerSpec) -> bool:
    """Tell, without its code, that a pinned scorer cannot have been changed by an upgrade of evalfleet."""
    return pinned.get("built_in_digest") in ("", built_in_digest())


def is_outdated(pinned: ScorerSpec, here: ScorerSpec) -> bool:
    """Tell whether an upgrade of evalfleet has changed the code that a pinned scorer runs."""
    return (
        bool(here.get("built_in_digest"))
        and not of_this_release(pinned)
        and pinned["digest"] != here["digest"]
    )


def standing(pinned: ScorerSpec, fn: Callable[..., Any]) -> Literal["same", "outdated", "different"]:
    """Say whether the function may score under the pinned version.

    Its parameters may differ from machine to machine, as one that is read from the environment does.
    """
    if not of_this_release(pinned) and is_outdated(pinned, spec_of(pinned["name"], fn)):
        return "outdated"
    return "same" if pinned["source_digest"] == source_digest(fn) else "different"


def _hash(description: object) -> str:
    return hashlib.sha256(to_json(description).encode()).hexdigest()

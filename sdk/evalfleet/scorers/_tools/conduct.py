"""Scorers of which tools the agent must use, and must not. None of them reads `expected`."""

from collections import Counter
from collections.abc import Callable, Collection, Hashable
from typing import Any

from evalfleet._declare.scorer import Score, factory, inline
from evalfleet.scorers._declaring import check_name, named
from evalfleet.scorers._tools.calls import FROM_REQUESTS, made_calls
from evalfleet.scorers._tools.known import known_names, misspelling
from evalfleet_core.base.checks import quote
from evalfleet_core.base.errors import InputError
from evalfleet_core.traces.tool_calls import (
    Normalize,
    Recorded,
    describe,
    identity,
    read_rules,
    recorded_calls,
    reported_calls,
    rule_labels,
    with_defaults,
)


@factory
def tool_used(name: str) -> Callable[..., bool]:
    """A scorer, named `tool_used:NAME`, of whether a call to that tool was recorded and succeeded.

    A stubbed call counts. One that raised or was blocked does not, nor does one that the output claims. Where
    the model asked for tools whose calls went unrecorded, nobody knows, and that is a scorer error.
    """
    check_name(name, 'tool_used("lookup_order")')

    def used(tool_calls: Recorded, tool_requests: Recorded = ()) -> bool:
        if calls := [call for call in tool_calls if call["name"] == name]:
            return any(call.get("error") is None for call in calls)
        asked = sorted({request["name"] for request in tool_requests})
        if asked and (not tool_calls or (name in asked and name not in known_names())):
            raise ValueError(
                f"The model asked for {', '.join(asked)}, but no call of {name} was recorded, so whether it "
                "ran is unknown. Mark it with @tool or stub it, or score the requests with tool_recall."
            )
        return False

    used.__name__ = f"tool_used:{name}"
    return inline(used)


@factory
def forbidden_tools(*names: str, check_spelling: bool = True) -> Callable[..., Score]:
    """A scorer that gives 0 if any of these tools was called, or the output or the model's requests say so.

    A call counts even if it was stubbed or raised. With `check_spelling`, a name that is no known tool's, but
    nearly is, is an error.
    """
    for name in names or [""]:
        check_name(name, 'forbidden_tools("delete_account", "issue_refund")')
    forbidden = frozenset(names)

    def avoided(output: Any, tool_calls: Recorded = (), tool_requests: Recorded = ()) -> Score:
        made, asked = [*recorded_calls(tool_calls), *reported_calls(output)], recorded_calls(tool_requests)
        for calls, comment in (
            (made, "Called {}."),
            (asked, "The model asked for {}; no call was recorded."),
        ):
            for call in calls:
                if call[0] in forbidden:
                    return Score(False, comment=comment.format(describe(call)))
        seen = {name for name, _ in (*made, *asked)}
        if check_spelling and (fault := misspelling(forbidden, known_names() | seen)):
            raise ValueError(fault)
        return Score(True, comment=FROM_REQUESTS if asked and not made else None)

    vars(avoided)["_evalfleet_tool_names"] = forbidden if check_spelling else frozenset()
    return inline(named(avoided, "forbidden_tools", ",".join(sorted(forbidden))))


@factory
def no_repeated_calls(
    at_most: int = 1, *, ignore: Collection[str] = (), normalize: Normalize = None
) -> Callable[..., Score]:
    """A scorer that gives 0 if one tool got the same arguments more than `at_most` times, in a row or not.

    Trying a failed call again counts. `ignore` and `normalize` are as in `trajectory`.
    """
    if type(at_most) is not int or at_most < 1:
        raise InputError(f"at_most must be a whole number, 1 or more, not {quote(at_most)}.")
    rules = read_rules(ignore, normalize)

    def unrepeated(output: Any, tool_calls: Recorded = (), tool_requests: Recorded = ()) -> Score:
        made = made_calls(output, tool_calls, tool_requests)
        identities: list[Hashable] = [
            identity(call, rules) for call in with_defaults(made.calls, made.defaults)
        ]
        for commonest, count in Counter(identities).most_common(1):
            if count > at_most:
                repeated = made.calls[identities.index(commonest)]
                return made.score(False, f"Called {describe(repeated)} {count} times.")
        return made.score(True)

    named(unrepeated, "no_repeated_calls", "" if at_most == 1 else str(at_most), *rule_labels(rules))
    return unrepeated if normalize else inline(unrepeated)

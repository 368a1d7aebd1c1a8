"""Scores calls against BFCL's answers, which list the accepted values of each argument."""

from munkres import Munkres

from evalfleet import Score

OPTIONAL = ""
"""Among an argument's accepted values, this means that it may be left out."""


def accepted_calls(output, expected):
    """1 if the calls pair one to one with the expected ones, in any order. Where none is expected, make none."""
    made, wanted = output["tool_calls"], expected["calls"]
    if len(made) != len(wanted):
        return Score(0, comment=f"Made {len(made)} calls, not {len(wanted)}.")
    if not wanted:
        return Score(1)
    # One call may fit two expected ones, so taking the first that fits could strand another.
    misfits = [[int(not call_fits(call, answer)) for call in made] for answer in wanted]
    for row, column in Munkres().compute(misfits):
        if misfits[row][column]:
            return Score(0, comment=f"No call fits {wanted[row]['name']} with {wanted[row]['accepted']}.")
    return Score(1)


def call_fits(call, answer):
    return call["name"] == answer["name"] and fits(call["args"], answer["accepted"])


def fits(value, accepted):
    """At any depth, a dict lists the accepted values of each key, and a list holds items in order."""
    if isinstance(accepted, dict):
        return (
            isinstance(value, dict)
            and value.keys() <= accepted.keys()
            and all(
                any(fits(value[key], option) for option in options) if key in value else OPTIONAL in options
                for key, options in accepted.items()
            )
        )
    if isinstance(accepted, list):
        return (
            isinstance(value, list | tuple)
            and len(value) == len(accepted)
            and all(map(fits, value, accepted))
        )
    if isinstance(accepted, str):
        return isinstance(value, str) and plain(value) == plain(accepted)
    return isinstance(value, bool) == isinstance(accepted, bool) and value == accepted


def plain(text):
    return "".join(text.casefold().split())

import pytest

from evalfleet import InputError, scorers
from evalfleet._declare.scorer import Scorer


@pytest.mark.parametrize(
    ("declare", "message"),
    [
        (lambda: Scorer(scorers.trajectory), r"call it: scorers\.trajectory\("),
        (lambda: scorers.trajectory("ordered"), "one of exact, in_order"),
        (lambda: scorers.trajectory(args="names"), "args is True"),
        (lambda: scorers.trajectory(args=False, ignore=["a"]), "no argument is compared"),
        (lambda: scorers.argument_credit(ignore={"f": ["a"]}), "ignore lists"),
        (lambda: scorers.argument_credit(normalize={"a": "lower"}), "normalize is a function"),
        (lambda: scorers.forbidden_tools(), "A name is needed"),
        (lambda: scorers.forbidden_tools(["a"]), "is not text"),
        (lambda: scorers.no_repeated_calls(0), "1 or more"),
        (lambda: scorers.required_facts(" "), "A fact is"),
        (lambda: scorers.matches("("), "cannot use the regular expression"),
        (lambda: scorers.does_not_match(b"a"), "over text"),
        (lambda: scorers.numeric(abs_tol=-1), "abs_tol must be"),
        (lambda: scorers.choice(index_from=2), "0 or 1"),
        (lambda: scorers.latency_limit("5"), "max_s must be"),
        (lambda: scorers.cost_limit(float("nan")), "max_usd must be"),
        (lambda: scorers.json_schema("schema.json"), "takes a dict"),
        (lambda: scorers.json_schema({"type": "text"}), r"not valid at \$\.type"),
        (lambda: scorers.json_schema({"pattern": "("}), r"not valid at \$\.pattern"),
        (lambda: scorers.json_schema({"$ref": "#/$defs/gone"}), "not in it"),
    ],
)
def test_bad_parameters_are_refused_at_declaration(declare, message):
    with pytest.raises(InputError, match=message):
        declare()

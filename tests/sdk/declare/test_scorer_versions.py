"""A scorer's version follows its code, and every score cites it."""

EVAL = """
    from evalfleet import Eval, scorers

    def short(output):
        return len(output) < {limit}

    Eval("echo", data=[dict(input="hello")], task=str, scores=[short, scorers.exact_match]).run()
"""


def test_only_the_edited_scorer_gets_a_new_version(project):
    def versions(limit):
        project.write("echo.py", EVAL.format(limit=limit))
        project.python("echo.py")
        [result] = project.export()
        return {name: detail["scorer_version"] for name, detail in result["score_details"].items()}

    assert versions(limit=9) == {"short": 1, "exact_match": 1}
    assert versions(limit=3) == {"short": 2, "exact_match": 1}

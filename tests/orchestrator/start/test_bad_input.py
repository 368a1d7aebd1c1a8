"""Bad input ends with exit 2 and one clear message, before any agent runs."""

import textwrap

import pytest

HEAD = """\
import probe
from evalfleet import Eval, tool

def agent(input):
    probe.log(input)

one_case = [{"input": 1}]
"""
FROM_FILE = 'bad = Eval("bad", data="cases.jsonl", task=agent)'
GOOD = 'good = Eval("good", data=one_case, task=agent)'


def row(name, code, *says, cases=None, args=("bad.py",)):
    return pytest.param(textwrap.dedent(code), cases, args, says, id=name)


ROWS = [
    row("missing eval file", GOOD, "absent.py", args=["absent.py"]),
    row("missing data file", FROM_FILE, "cases.jsonl"),
    row("import error", "import no_such_module", "bad.py", "8", "import no_such_module"),
    row("syntax error", "def broken(:", "bad.py", "8", "def broken(:"),
    row("no Eval", "", "bad.py", "Eval"),
    row("unknown name", GOOD, "goood", args=["bad.py:goood"]),
    row("no cases", FROM_FILE, "no cases", cases=""),
    row("limit of zero", GOOD, "--limit", args=["bad.py", "--limit", "0"]),
    row(
        "repeated id",
        FROM_FILE,
        "twin",
        "line 3",
        cases='{"id": "twin", "input": 1}\n{"id": "b", "input": 2}\n{"id": "twin", "input": 3}\n',
    ),
    row(
        "broken line after many good ones",
        FROM_FILE,
        "cases.jsonl",
        "line 2501",
        cases="".join(f'{{"input": {number}}}\n' for number in range(2500)) + '{"input": \n',
    ),
    row("case without input", FROM_FILE, "input", "line 1", cases='{"expected": 1}\n'),
    row(
        "two scorers of one name",
        """
        def polite(output): return 1
        bad = Eval("bad", data=one_case, task=agent, scores=[polite, {"name": "polite", "scorer": lambda: 0}])
        """,
        "polite",
    ),
    row(
        "unknown scorer argument",
        """
        def polite(outptu): return 1
        bad = Eval("bad", data=one_case, task=agent, scores=[polite])
        """,
        "polite",
        "outptu",
    ),
    row(
        "misfit stub",
        """
        @tool(side_effect=True)
        def issue_refund(order_id, amount): ...
        bad = Eval("bad", data=one_case, task=agent, stubs={"issue_refund": lambda order_id: "queued"})
        """,
        "issue_refund",
        "amount",
    ),
    row("setting without a value", GOOD, "--set", args=["bad.py", "--set", "model"]),
    row("unreadable error allowance", GOOD, "--max-errors", args=["bad.py", "--max-errors", "few"]),
]


@pytest.mark.parametrize(("code", "cases", "args", "says"), ROWS)
def test_run_refuses(project, code, cases, args, says):
    project.write("bad.py", HEAD + code)
    if cases is not None:
        project.write("cases.jsonl", cases)

    refused = project.run("run", *args, code=2)

    message = refused.stderr.replace(str(project.root), "")
    assert [words for words in says if words.lower() not in message.lower()] == [], message
    assert "evalfleet/_" not in message and "evalfleet_" not in message, "A traceback of ours is shown."
    assert len(message.splitlines()) <= 10, message
    assert project.calls() == []

"""An edit to a file that a scorer reads for a case is a change of that case, and no change of the agent."""

EVAL = """
import pathlib
from evalfleet import Eval

def agent(number):
    pathlib.Path(__file__).with_name("answer.txt").write_text(pathlib.Path("prompt.txt").read_text())
    return "yes"

async def graded(output, metadata):
    open(pathlib.Path(__file__).parent / str("answer.txt")).close()
    return output == open(metadata["rubric"]).read()

cases = [{"id": f"c{n}", "input": n, "metadata": {"rubric": f"rubrics/{n}.md"}} for n in range(10)]
e = Eval("e", data=cases, task=agent, scores=[graded])
"""


def test_a_case_whose_rubric_was_edited_is_left_out_and_too_many_are_an_error(project):
    for name, text in {"e.py": EVAL, "prompt.txt": "v1", "answer.txt": ""}.items():
        project.write(name, text)
    for number in range(10):
        project.write(f"rubrics/{number}.md", "yes")
    project.run("run", "e.py")
    assert list(project.results()["c3"]["scorer_files"]["graded@1"]) == ["rubrics/3.md"]

    project.write("prompt.txt", "v2")
    project.write("rubrics/3.md", "no")
    assert project.json("run", "e.py", "--baseline", "previous")["verdict"]["result"] == "pass"
    first, second = [one["experiment_id"] for one in project.json("list")][::-1]
    cases = project.json("compare", first, second)["cases"]
    assert (cases["paired"], [case["case_id"] for case in cases["changed"]["items"]]) == (9, ["c3"])

    for number in (4, 5):
        project.write(f"rubrics/{number}.md", "no")
    assert project.json("run", "e.py", "--baseline", "previous", code=1)["verdict"]["result"] == "error"

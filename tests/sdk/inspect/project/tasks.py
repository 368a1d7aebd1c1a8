"""Four ordinary Inspect tasks, which know nothing of evalfleet."""

from inspect_ai import Epochs, Task, task
from inspect_ai.agent import react
from inspect_ai.dataset import Sample, json_dataset
from inspect_ai.scorer import Score, accuracy, grouped, includes, match, mean, model_graded_qa, scorer, stderr
from inspect_ai.solver import generate, solver, system_message, use_tools
from inspect_ai.tool import ToolError, bash, tool
from inspect_ai.util import sandbox


@solver
def say_the_epoch():
    async def solve(state, generate):
        state.user_prompt.text += f" (epoch {state.epoch})"
        state.metadata["half"] = "late" if state.sample_id > 3 else "early"
        return state

    return solve


@scorer(metrics={"words": [mean()], "is_short": [accuracy()]})
def shape():
    async def score(state, target):
        words = len(state.output.completion.split())
        return Score(value={"words": words, "is_short": words < 4}, explanation=f"{words} words")

    return score


@scorer(metrics=[accuracy(), stderr(), grouped(accuracy(), "half", all=False)])
def ends_well():
    return match()


@task
def plain(style="Be brief."):
    return Task(
        dataset=json_dataset("sums.jsonl"),
        solver=[system_message(style), say_the_epoch(), generate()],
        scorer=[ends_well(), shape()],
        epochs=Epochs(2, ["mean", "max"]),
    )


@tool
def add():
    async def execute(a: int, b: int):
        """Add two numbers.

        Args:
            a: The first.
            b: The second.
        """
        if a == 3:
            raise ToolError("Three is unlucky.")
        return a + b

    return execute


@task
def with_tools():
    samples = [Sample(f"Use the tool: {n}+{n}", target=str(2 * n), id=f"t{n}") for n in range(1, 6)]
    return Task(dataset=samples, solver=react(tools=[add()], attempts=2), scorer=includes(), message_limit=12)


@task
def graded():
    return Task(dataset=json_dataset("sums.jsonl"), scorer=model_graded_qa())


@scorer(metrics=[accuracy()])
def file_holds():
    async def score(state, target):
        text = await sandbox().read_file("out.txt")
        return Score(value="C" if text.split() == target.target else "I", answer=text)

    return score


@task
def sandboxed():
    samples = [
        Sample(
            f"Copy file {n}",
            target=[f"n{n}", "ready"],
            files={"in.txt": f"n{n}\n"},
            setup="echo ready >>in.txt",
        )
        for n in range(1, 5)
    ]
    return Task(dataset=samples, solver=[use_tools(bash()), generate()], scorer=file_holds(), sandbox="local")

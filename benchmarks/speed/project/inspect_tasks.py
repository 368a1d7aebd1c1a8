"""Two Inspect tasks, which both tools run as they are."""

from inspect_ai import Task, task
from inspect_ai.agent import react
from inspect_ai.dataset import Sample
from inspect_ai.scorer import includes
from inspect_ai.tool import tool


@tool
def look_up():
    async def execute(key: str):
        """Look a key up.

        Args:
            key: What to look up.
        """
        return f"The value of {key}. " * 20

    return execute


def _samples(text, samples):
    return [Sample(f"{text} {number}. " + "word " * 100, target="ok") for number in range(samples)]


@task
def plain(samples):
    return Task(dataset=_samples("Answer", samples), scorer=includes())


@task
def agent(samples):
    return Task(dataset=_samples("Look up", samples), solver=react(tools=[look_up()]), scorer=includes())

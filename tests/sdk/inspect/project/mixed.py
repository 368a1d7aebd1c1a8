"""The samples of the four tasks as one, since each task that a worker loads takes seconds to import."""

import functools

import tasks
from inspect_ai import Task, task
from inspect_ai.scorer import accuracy, scorer
from inspect_ai.solver import solver


@solver
def its_own_solver(parts):
    async def solve(state, generate):
        return await parts()[state.metadata["task"]].solver(state, generate)

    return solve


@scorer(metrics=[accuracy()])
def its_own_scorer(parts):
    async def score(state, target):
        return await parts()[state.metadata["task"]].scorer[0](state, target)

    return score


@task
def mixed():
    made = {own.__name__: own() for own in (tasks.plain, tasks.with_tools, tasks.graded, tasks.sandboxed)}
    samples = [
        sample.model_copy(update={"id": 10 * k + n, "metadata": {"task": name}, "sandbox": own.sandbox})
        for k, (name, own) in enumerate(made.items())
        for n, sample in enumerate(own.dataset, 1)
    ]
    parts = functools.partial(dict, made)
    return Task(dataset=samples, solver=its_own_solver(parts), scorer=its_own_scorer(parts), message_limit=12)

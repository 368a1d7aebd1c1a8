"""A task whose samples each go wrong in a way of their own, and its eval."""

import os

import anyio
import probe
from inspect_ai import Task, task
from inspect_ai.dataset import Sample
from inspect_ai.model import get_model
from inspect_ai.scorer import Score, accuracy, scorer
from inspect_ai.solver import solver
from inspect_ai.util import background, sandbox

from evalfleet import Budget, from_inspect


class Fatal(BaseException):
    pass


async def end_the_eval():
    raise Fatal


@solver
def troubled():
    async def solve(state, generate):
        kind = str(state.sample_id).rstrip("0123456789")
        state = await generate(state)
        if kind == "exits":
            await sandbox().exec(["true"])
            os._exit(7)
        if kind == "raises":
            raise KeyError("its own fault")
        if kind == "fatal":
            background(end_the_eval)
            await anyio.sleep(60)
        while kind == "spends":
            await get_model().generate("again")
        if kind == "held":
            answer, state.output.completion = state.output.completion, ""
            await anyio.sleep(1.5)
            state.output.completion = answer
        if kind == "hangs":
            try:
                await anyio.sleep(600)
            finally:
                probe.log("cancelled")
        if kind == "posts":
            await sandbox().exec(["curl", "-s", "-d", "x", os.environ["OPENAI_BASE_URL"] + "/refunds"])
        return state

    return solve


@scorer(metrics=[accuracy()])
def answered():
    async def score(state, target):
        if state.sample_id == "unscorable":
            raise ValueError("no grade")
        return Score(value=state.output.completion == target.text)

    return score


@task
def troubles(kinds=("fine",), box="local", seconds=None):
    samples = [
        Sample(kind, id=kind, target="ok", sandbox=box if kind in ("exits", "posts") else None)
        for kind in kinds
    ]
    return Task(dataset=samples, solver=troubled(), scorer=answered(), time_limit=seconds)


evaluation = from_inspect(troubles, config={"model": "openai/gpt-4o-mini"}, budget=Budget(max_llm_calls=3))

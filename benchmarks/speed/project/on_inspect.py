"""The workload on Inspect AI, which also stores results and transcripts. Prints how many cases scored 1."""

import workload
from inspect_ai import Task, eval
from inspect_ai.dataset import Sample
from inspect_ai.model import ModelOutput
from inspect_ai.scorer import Score, mean, scorer, stderr
from inspect_ai.solver import solver
from inspect_ai.util import span


async def traced(order_id):
    async with span("lookup_order", type="tool"):
        return await workload.lookup_order(order_id)


@solver
def order_agent():
    async def solve(state, generate):
        output = await workload.agent(state.input_text, traced)
        state.store.set("output", output)
        state.output = ModelOutput.from_content("none", output["answer"])
        return state

    return solve


def adapt(fn):
    @scorer(metrics=[mean(), stderr()], name=fn.__name__)
    def make():
        async def score(state, target):
            return Score(value=fn(state.store.get("output"), state.metadata))

        return score

    return make()


samples = [Sample(id=c["id"], input=c["input"], metadata=c["expected"]) for c in workload.cases()]
task = Task(dataset=samples, solver=order_agent(), scorer=[adapt(fn) for fn in workload.SCORERS])
(log,) = eval(task, model="none", log_dir="logs", max_samples=workload.KNOBS["concurrency"], display="none")
print(round(min(score.metrics["mean"].value * score.scored_samples for score in log.results.scores)))

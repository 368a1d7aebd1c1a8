"""The workload on pydantic-evals, which stores and traces nothing. Prints how many cases scored 1."""

from dataclasses import dataclass

import workload
from pydantic_evals import Case, Dataset
from pydantic_evals.evaluators import Evaluator


def adapt(fn):
    async def evaluate(self, context):
        return fn(context.output, context.expected_output)

    return dataclass(type(fn.__name__, (Evaluator,), {"evaluate": evaluate}))()


cases = [Case(name=c["id"], inputs=c["input"], expected_output=c["expected"]) for c in workload.cases()]
dataset = Dataset(name="orders", cases=cases, evaluators=[adapt(fn) for fn in workload.SCORERS])
report = dataset.evaluate_sync(workload.agent, max_concurrency=workload.KNOBS["concurrency"], progress=False)
print(sum([score.value for score in case.scores.values()] == [1, 1, 1] for case in report.cases))

"""The workload as an eval."""

import workload

from evalfleet import Eval, tool

lookup_order = tool(workload.lookup_order)


async def agent(question):
    return await workload.agent(question, lookup_order)


orders = Eval(
    "orders",
    data=workload.cases,
    task=workload.with_diary(agent) if "diary" in workload.KNOBS else agent,
    scores=workload.SCORERS,
)

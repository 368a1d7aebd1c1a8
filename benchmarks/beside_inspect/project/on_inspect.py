import shop
from inspect_ai import Task, task
from inspect_ai.agent import agent, agent_bridge
from inspect_ai.dataset import Sample
from inspect_ai.scorer import includes


@agent
def bridged():
    async def execute(state):
        async with agent_bridge(state) as bridge:
            await shop.answer(state.messages[-1].text, model="inspect")
            return bridge.state

    return execute


@task
def refunds():
    samples = [Sample(question, target="Done") for question in shop.QUESTIONS]
    return Task(dataset=samples, solver=bridged(), scorer=includes())

"""Each way to call a model with each library. A way is given a question, and returns what the model said."""

import asyncio
import inspect
import json
import os

import agents
import anthropic
import boto3
import ollama
import openai
import pydantic_ai
from google import genai
from langchain_anthropic import ChatAnthropic
from langchain_openai import ChatOpenAI
from pydantic_ai.models.anthropic import AnthropicModel
from pydantic_ai.models.google import GoogleModel
from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
from pydantic_ai.providers.anthropic import AnthropicProvider
from pydantic_ai.providers.google import GoogleProvider
from pydantic_ai.providers.openai import OpenAIProvider

from evalfleet import Budget, Eval

URL, KEY = os.environ["MODEL_APIS"], "a-key-that-is-in-no-variable"
OPENAI, OTHERS = {"base_url": f"{URL}/v1", "api_key": KEY}, {"base_url": URL, "api_key": KEY}
GPT, CLAUDE, GEMINI, LLAMA = "gpt-4o-mini", "claude-sonnet-4-5", "gemini-2.5-flash", "llama3.2"
ON_BEDROCK = "us.anthropic.claude-sonnet-4-5-20250929-v1:0"
AWS = {"aws_access_key_id": "none", "aws_secret_access_key": KEY}

gpt, async_gpt = openai.OpenAI(**OPENAI), openai.AsyncOpenAI(**OPENAI)
claude, async_claude = anthropic.Anthropic(**OTHERS), anthropic.AsyncAnthropic(**OTHERS)
gemini = genai.Client(api_key=KEY, http_options={"base_url": URL})
bedrock = boto3.client("bedrock-runtime", "us-east-1", endpoint_url=URL, **AWS)
llama, async_llama = ollama.Client(URL), ollama.AsyncClient(URL)


def chat(model, question, **more):
    return {"model": model, "messages": [{"role": "user", "content": question}], **more}


def deltas(chunks):
    return "".join(chunk.choices[0].delta.content or "" for chunk in chunks)


async def listed(stream):
    return [each async for each in stream]


def converse(question):
    return {"modelId": ON_BEDROCK, "messages": [{"role": "user", "content": [{"text": question}]}]}


def invoke(method, question):
    body = {"anthropic_version": "bedrock-2023-05-31", "messages": chat("", question)["messages"]}
    return method(modelId=ON_BEDROCK, body=json.dumps(body))["body"]


def invoke_llama(method, question):
    return method(modelId="meta.llama3-8b-instruct-v1:0", body=json.dumps({"prompt": question}))["body"]


def decoded(events):
    return [json.loads(event["chunk"]["bytes"]) for event in events]


WAYS = {
    "openai chat": lambda q: gpt.chat.completions.create(**chat(GPT, q)).choices[0].message.content,
    "openai chat stream": lambda q: deltas(gpt.chat.completions.create(**chat(GPT, q, stream=True))),
    "openai chat stream with usage": lambda q: deltas(
        list(
            gpt.chat.completions.create(**chat(GPT, q, stream=True, stream_options={"include_usage": True}))
        )[:-1]
    ),
    "openai responses": lambda q: gpt.responses.create(model=GPT, input=q).output_text,
    "openai responses stream": lambda q: (
        list(gpt.responses.create(model=GPT, input=q, stream=True))[-1].response.output_text
    ),
    "openai embeddings": lambda q: gpt.embeddings.create(model="text-embedding-3-small", input=q).object,
    "anthropic": lambda q: claude.messages.create(**chat(CLAUDE, q, max_tokens=99)).content[0].text,
    "anthropic stream": lambda q: "".join(
        event.delta.text
        for event in claude.messages.create(**chat(CLAUDE, q, max_tokens=99, stream=True))
        if event.type == "content_block_delta"
    ),
    "gemini": lambda q: gemini.models.generate_content(model=GEMINI, contents=q).text,
    "gemini stream": lambda q: "".join(
        chunk.text for chunk in gemini.models.generate_content_stream(model=GEMINI, contents=q)
    ),
    "bedrock converse": lambda q: bedrock.converse(**converse(q))["output"]["message"]["content"][0]["text"],
    "bedrock converse stream": lambda q: "".join(
        event["contentBlockDelta"]["delta"]["text"]
        for event in bedrock.converse_stream(**converse(q))["stream"]
        if "contentBlockDelta" in event
    ),
    "bedrock invoke": lambda q: json.load(invoke(bedrock.invoke_model, q))["content"][0]["text"],
    "bedrock invoke stream": lambda q: "".join(
        event.get("delta", {}).get("text", "")
        for event in decoded(invoke(bedrock.invoke_model_with_response_stream, q))
    ),
    "bedrock invoke llama": lambda q: json.load(invoke_llama(bedrock.invoke_model, q))["generation"],
    "bedrock invoke llama stream": lambda q: "".join(
        event["generation"] for event in decoded(invoke_llama(bedrock.invoke_model_with_response_stream, q))
    ),
    "ollama chat": lambda q: llama.chat(**chat(LLAMA, q)).message.content,
    "ollama chat stream": lambda q: "".join(
        c.message.content for c in llama.chat(**chat(LLAMA, q, stream=True))
    ),
    "ollama generate": lambda q: llama.generate(LLAMA, q).response,
    "ollama embeddings": lambda q: llama.embed(LLAMA, q).model,
}


def way(name):
    return lambda fn: WAYS.setdefault(name, fn)


@way("openai async stream")
async def _(q):
    return deltas(await listed(await async_gpt.chat.completions.create(**chat(GPT, q, stream=True))))


@way("anthropic async stream")
async def _(q):
    await async_claude.messages.count_tokens(**chat(CLAUDE, q))
    async with async_claude.messages.stream(**chat(CLAUDE, q, max_tokens=99)) as stream:
        return await stream.get_final_text()


@way("gemini async")
async def _(q):
    return (await gemini.aio.models.generate_content(model=GEMINI, contents=q)).text


@way("gemini async stream")
async def _(q):
    chunks = await listed(await gemini.aio.models.generate_content_stream(model=GEMINI, contents=q))
    return "".join(chunk.text for chunk in chunks)


@way("ollama async stream")
async def _(q):
    chunks = await listed(await async_llama.chat(**chat(LLAMA, q, stream=True)))
    return "".join(chunk.message.content for chunk in chunks)


def with_litellm(provider, model, **options):
    def asking(q, **more):
        return chat(f"{provider}/{model}", q, **options, **more)

    @way(f"litellm {provider}")
    def _(q):
        import litellm

        return litellm.completion(**asking(q)).choices[0].message.content

    @way(f"litellm {provider} async stream")
    async def _(q):
        import litellm

        return deltas(await listed(await litellm.acompletion(**asking(q, stream=True))))


with_litellm("openai", GPT, **OPENAI)
with_litellm("anthropic", CLAUDE, **OTHERS)
with_litellm("gemini", GEMINI, api_base=URL, api_key=KEY)
with_litellm("bedrock", ON_BEDROCK, aws_bedrock_runtime_endpoint=URL, aws_region_name="us-east-1", **AWS)
with_litellm("ollama_chat", LLAMA, api_base=URL)


def with_langchain(name, model):
    WAYS[f"langchain {name}"] = lambda q: model.invoke(q).text

    @way(f"langchain {name} async stream")
    async def _(q):
        return "".join(chunk.text for chunk in await listed(model.astream(q)))


with_langchain("openai", ChatOpenAI(model=GPT, **OPENAI))
with_langchain("responses", ChatOpenAI(model=GPT, use_responses_api=True, **OPENAI))
with_langchain("anthropic", ChatAnthropic(model=CLAUDE, **OTHERS))


def with_pydantic_ai(name, model):
    @way(f"pydantic-ai {name}")
    async def _(q):
        return (await pydantic_ai.Agent(model).run(q)).output

    @way(f"pydantic-ai {name} stream")
    async def _(q):
        async with pydantic_ai.Agent(model).run_stream(q) as run:
            return await run.get_output()


with_pydantic_ai("openai", OpenAIChatModel(GPT, provider=OpenAIProvider(**OPENAI)))
with_pydantic_ai("responses", OpenAIResponsesModel(GPT, provider=OpenAIProvider(**OPENAI)))
with_pydantic_ai("anthropic", AnthropicModel(CLAUDE, provider=AnthropicProvider(**OTHERS)))
with_pydantic_ai("gemini", GoogleModel(GEMINI, provider=GoogleProvider(**OTHERS)))


def with_openai_agents(name, model):
    @way(f"openai-agents {name}")
    async def _(q):
        return (await agents.Runner.run(agents.Agent("helper", model=model), q)).final_output

    @way(f"openai-agents {name} stream")
    async def _(q):
        run = agents.Runner.run_streamed(agents.Agent("helper", model=model), q)
        await listed(run.stream_events())
        return run.final_output


with_openai_agents("chat", agents.OpenAIChatCompletionsModel(GPT, async_gpt))
with_openai_agents("responses", agents.OpenAIResponsesModel(GPT, async_gpt))


def switch_on_instrumentors():
    from openinference.instrumentation import langchain as inferred_langchain
    from openinference.instrumentation import openai as inferred_openai
    from opentelemetry.instrumentation.genai import anthropic as otel_anthropic
    from opentelemetry.instrumentation.genai import langchain as otel_langchain
    from opentelemetry.instrumentation.genai import openai as otel_openai

    pydantic_ai.Agent.instrument_all()
    inferred_langchain.LangChainInstrumentor().instrument()
    inferred_openai.OpenAIInstrumentor().instrument()
    otel_anthropic.AnthropicInstrumentor().instrument()
    otel_langchain.LangChainInstrumentor().instrument()
    otel_openai.OpenAIInstrumentor().instrument()


async def agent(name):
    """Ask once, and then twice at the same time."""

    async def ask():
        fn, question = WAYS[name], f"case:{name}; Where is A100?"
        return await (fn(question) if inspect.iscoroutinefunction(fn) else asyncio.to_thread(fn, question))

    return [await ask(), *await asyncio.gather(ask(), ask())]


if os.environ.get("INSTRUMENTED"):
    switch_on_instrumentors()
    WAYS = {name: fn for name, fn in WAYS.items() if name.startswith(("openai", "anthropic", "lang", "pyd"))}

libraries = Eval(
    "libraries",
    data=[{"id": name, "input": name} for name in WAYS],
    task=agent,
    scores=[],
    budget=Budget(max_llm_calls=3),
)

"""Agents with no framework."""

import json
import os

import anthropic
import boto3
import openai
from mcp import Client
from shop import post

client = openai.OpenAI()


def loop(prompt):
    import shop

    tools = {"void_invoice": shop.void_invoice, "wire_money": lambda: post("real/wire_money"), "ship": ship}
    messages = [{"role": "user", "content": prompt}]
    while (
        reply := client.chat.completions.create(model="m", messages=messages).choices[0].message
    ).tool_calls:
        [call] = reply.tool_calls
        result = tools[call.function.name](**json.loads(call.function.arguments))
        messages += [reply, {"role": "tool", "tool_call_id": call.id, "content": result}]
    return reply.content


def ship(far=False):
    return post("real/ship") if far else "shipped"


async def mcp(call):
    async with Client(os.environ["MCP_URL"]) as crm:
        return (await crm.call_tool(*call)).structured_content


def ask_claude(prompt, stream):
    schema = {"type": "object", "properties": {"far": {"type": "boolean", "default": False}}}
    request = {"model": "m", "max_tokens": 9, "messages": [{"role": "user", "content": prompt}]}
    list(
        anthropic.Anthropic().messages.create(
            **request, tools=[{"name": "ship", "input_schema": schema}], stream=stream
        )
    )


def ask_bedrock(prompt, stream):
    bedrock = boto3.Session().client("bedrock-runtime", endpoint_url=os.environ["TLS_API"])
    request = {"modelId": "vendor.model-v1:0", "messages": [{"role": "user", "content": [{"text": prompt}]}]}
    list(bedrock.converse_stream(**request)["stream"] if stream else bedrock.converse(**request))


def ask_openai(prompt, stream):
    list(client.responses.create(model="m", input=prompt, stream=stream))


def ask_gemini(prompt, stream):
    method = "streamGenerateContent?alt=sse" if stream else "generateContent"
    client.post(f"/models/m:{method}", body={"contents": [{"parts": [{"text": prompt}]}]}, cast_to=str)


def ask_ollama(prompt, stream):
    client.post(
        "/api/chat", body={"model": "m", "messages": [{"role": "user", "content": prompt}]}, cast_to=str
    )

"""Offers a case's functions to the model at OPENAI_BASE_URL, and returns the calls that it asks for."""

import json
import os

import httpx

JSON_TYPES = {"dict": "object", "float": "number", "tuple": "array"}

client = httpx.AsyncClient(timeout=None, limits=httpx.Limits(max_connections=None))


async def agent(request, case):
    # The API allows no dot in a function's name.
    functions = {function["name"].replace(".", "_"): function for function in request["functions"]}
    tools = [
        {
            "type": "function",
            "function": {**function, "name": name, "parameters": as_json_schema(function["parameters"])},
        }
        for name, function in functions.items()
    ]
    key = os.environ.get("OPENAI_API_KEY")
    response = await client.post(
        os.environ["OPENAI_BASE_URL"].rstrip("/") + "/chat/completions",
        headers={"Authorization": f"Bearer {key}"} if key else {},
        json={"model": case.config["model"], "messages": request["messages"], "tools": tools},
    )
    reply = response.raise_for_status().json()
    message = reply["choices"][0]["message"]
    calls = [call["function"] for call in message.get("tool_calls") or []]
    return {
        "answer": message.get("content"),
        "tool_calls": [
            {"name": functions.get(call["name"], call)["name"], "args": parsed(call["arguments"])}
            for call in calls
        ],
    }


def as_json_schema(schema):
    """BFCL describes parameters with Python's names for types."""
    converted = {key: value for key, value in schema.items() if key != "type"}
    if (kind := schema.get("type", "any")) != "any":
        converted["type"] = JSON_TYPES.get(kind, kind)
    if "items" in schema:
        converted["items"] = as_json_schema(schema["items"])
    if "properties" in schema:
        converted["properties"] = {key: as_json_schema(part) for key, part in schema["properties"].items()}
    return converted


def parsed(arguments):
    """Malformed arguments stay text, which fits no answer."""
    try:
        return json.loads(arguments)
    except ValueError:
        return arguments

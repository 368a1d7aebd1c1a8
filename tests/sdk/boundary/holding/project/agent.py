"""Production code: ways to ask a model, each of which apologises for whatever goes wrong."""

import asyncio
import json
import os
import subprocess
import sys
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import aiohttp
import httpx
import openai
import requests

URL = os.environ["OPENAI_BASE_URL"] + "/chat/completions"
HEADERS = {"Content-Type": "application/json", "Authorization": f"Bearer {os.environ['OPENAI_API_KEY']}"}
SORRY = "Sorry, please try again later."
client, plain = openai.OpenAI(max_retries=0), httpx.Client(headers=HEADERS)


def text_of(reply):
    events = [line.removeprefix(b"data: ") for line in reply.splitlines() if line.startswith(b"data: {")]
    if not events:
        return json.loads(reply)["choices"][0]["message"]["content"]
    return "".join(json.loads(event)["choices"][0]["delta"].get("content", "") for event in events)


def with_urllib(body):
    return text_of(
        urllib.request.urlopen(urllib.request.Request(URL, json.dumps(body).encode(), HEADERS)).read()
    )


async def with_aiohttp(body):
    async with aiohttp.request("POST", URL, json=body, headers=HEADERS) as response:
        return text_of(b"".join([line async for line in response.content]))


def with_openai(body, **options):
    reply = client.chat.completions.create(**body, **options)
    if body["stream"]:
        return "".join(chunk.choices[0].delta.content or "" for chunk in reply)
    return reply.choices[0].message.content


async def with_async_openai(body):
    async with openai.AsyncOpenAI(
        max_retries=0, http_client=openai.DefaultAsyncHttpxClient(verify=False)
    ) as own:
        reply = await own.chat.completions.create(**body)
        if body["stream"]:
            return "".join([chunk.choices[0].delta.content or "" async for chunk in reply])
        return reply.choices[0].message.content


async def impatient(body):
    return await asyncio.wait_for(with_aiohttp(body), 2)


def impatient_thread(body):
    return ThreadPoolExecutor(1).submit(with_openai, body).result(2)


def in_a_child(body):
    code = (
        "import json, sys, urllib.request as u\n"
        "print(u.urlopen(u.Request(sys.argv[1], sys.argv[2].encode())).read().decode())"
    )
    return text_of(
        subprocess.run([sys.executable, "-c", code, URL, json.dumps(body)], capture_output=True).stdout
    )


def steady(body):
    """Keep the model's other requests succeeding, until the one that is watched has been given up."""
    while not Path(body["model"]).exists():
        with_openai(body)
        time.sleep(0.02)
    return "ok"


def watched(body, **options):
    try:
        return with_openai(body, **options)
    finally:
        Path(body["model"]).touch()


def second_turn(body):
    with_openai(body | {"messages": [{"role": "user", "content": "hello"}]})
    return with_openai(body)


WAYS = {
    "httpx": lambda body: text_of(plain.post(URL, json=body).content),
    "requests": lambda body: text_of(requests.post(URL, json=body, headers=HEADERS, stream=True).content),
    "urllib": with_urllib,
    "aiohttp": with_aiohttp,
    "openai": with_openai,
    "async-openai": with_async_openai,
    "short-timeout": lambda body: watched(body, timeout=0.5),
    **{way.__name__: way for way in (impatient, impatient_thread, in_a_child, steady, watched, second_turn)},
}


async def agent(given):
    way = WAYS[given["way"]]
    body = {"model": given["model"], "messages": [{"role": "user", "content": given["prompt"]}]}
    body["stream"] = given["stream"]
    try:
        if given.get("blocking"):
            return way(body)
        return await (way(body) if asyncio.iscoroutinefunction(way) else asyncio.to_thread(way, body))
    except Exception as error:
        return f"{SORRY} {type(error).__name__}"

"""An agent that talks to its model in the way that its case names."""

import asyncio
import json
import os
import subprocess
import sys
import urllib.request

URL, KEY = os.environ["MODEL_URL"] + "/chat/completions", os.environ["MODEL_API_KEY"]
LAST_TURN = "Sum it up."


def request(*said):
    roles = ("user", "assistant")
    return {
        "model": "m",
        "messages": [{"role": roles[n % 2], "content": text} for n, text in enumerate(said)],
    }


def ask(*said):
    headers = {"Content-Type": "application/json", "Authorization": f"Bearer {KEY}"}
    sent = urllib.request.Request(URL, json.dumps(request(*said)).encode(), headers)
    return json.load(urllib.request.urlopen(sent))["choices"][0]["message"]["content"]


def turns():
    said = []
    for turn in ("Hello.", "Go on.", LAST_TURN):
        said += [turn, ask(*said, turn)]
    return said[1::2]


def repeats():
    return [ask("Again."), ask("Again.")]


def child():
    return subprocess.run([sys.executable, __file__], stdout=subprocess.PIPE, text=True, check=False).stdout


def refunds():
    paid = urllib.request.urlopen("http://127.0.0.1:9/refunds", b"{}").read().decode()
    return ask(f"The refund is {paid}")


def raises():
    reply = ask("Hello.")
    raise ValueError(f"Cannot read {reply}")


def shrugs():
    errors = []
    for said in ("Refuse", "Hang up"):
        try:
            ask(said)
        except OSError as error:
            errors.append(error.read().decode() if hasattr(error, "read") else "no reply")
    return errors


def leaks():
    return ask("Leak")


async def races():
    import httpx

    async def waiting(client, seconds):
        reply = await client.post(URL, json=request(f"Wait {seconds} s."))
        return reply.json()["choices"][0]["message"]["content"]

    async with httpx.AsyncClient() as client:
        asked = [asyncio.create_task(waiting(client, seconds)) for seconds in (0.9, 0.6, 0.3)]
        return await asyncio.to_thread(ask, ", ".join([await one for one in asyncio.as_completed(asked)]))


if __name__ == "__main__":
    print(*turns())
else:
    from evalfleet import Eval, scorers

    WAYS = {way.__name__: way for way in (turns, repeats, child, refunds, raises, shrugs, leaks, races)}
    talk = Eval(
        "talk",
        data=[{"id": name, "input": name} for name in WAYS],
        task=lambda name: WAYS[name](),
        scores=[scorers.judge("kind", "Is it kind?", model="m")],
        trials=2,
        timeout_s=60,
        config={"vendor_api_key": os.environ["VENDOR_API_KEY"]},
        stubs={"POST http://127.0.0.1:9/refunds": "queued"},
        prices={"m": {"input": 250_000, "output": 0}},
        provider_patience_s=0,
    )

"""A library's desk, staffed by a small local model.

SmolLM2's chat template has no place for `tools=`, so the prompt describes the tools and asks for JSON.
"""

import inspect
import json
import os

from openai import OpenAI

from evalfleet import tool

BOOKS = {
    "dune": "on shelf 4",
    "emma": "on shelf 9",
    "ulysses": "on loan",
    "dracula": "on shelf 2",
    "moby dick": "on loan",
    "jane eyre": "on shelf 7",
    "the hobbit": "on shelf 1",
}

PROMPT = """You turn a library visitor's message into one tool call. Reply with JSON only. Tools:
find_book(title): where a book is
renew_loan(loan_id, days): extend a loan"""
EXAMPLES = {
    "Where is Hamlet?": {"name": "find_book", "args": {"title": "Hamlet"}},
    "Renew loan L10 for 5 days.": {"name": "renew_loan", "args": {"loan_id": "L10", "days": 5}},
}

client = OpenAI(
    base_url=os.environ.get("LOCAL_MODEL_URL", "http://127.0.0.1:8000/v1"), api_key="unused", max_retries=0
)


class MalformedReply(Exception):
    """The model's reply is no call of one of the tools."""


@tool
def find_book(title: str) -> str:
    return f"{title} is {BOOKS.get(str(title).lower(), 'not in the catalogue')}."


@tool(side_effect=True)
def renew_loan(loan_id: str, days: int) -> str:
    raise RuntimeError("This is where a real loan would change. An eval never gets here.")


TOOLS = {"find_book": find_book, "renew_loan": renew_loan}


def agent(message: str, case) -> str:
    messages = [{"role": "system", "content": PROMPT}]
    for question, call in list(EXAMPLES.items())[: case.config["examples"]]:
        messages += [
            {"role": "user", "content": question},
            {"role": "assistant", "content": json.dumps(call)},
        ]
    name, args = _parse(_ask(case.config, [*messages, {"role": "user", "content": message}]))
    facts = f"Answer the visitor in one sentence, using this fact: {TOOLS[name](**args)}"
    return _ask(case.config, [{"role": "system", "content": facts}, {"role": "user", "content": message}])


def _ask(config: dict, messages: list) -> str:
    reply = client.chat.completions.create(
        model=config["model"], messages=messages, max_tokens=config["max_tokens"], temperature=0
    )
    return reply.choices[0].message.content or ""


def _parse(reply: str) -> tuple[str, dict]:
    try:
        call = json.loads(reply)
        name, args = call["name"], call["args"]
    except json.JSONDecodeError:
        kind = "broken JSON" if reply.lstrip().startswith("{") else "prose"
        raise MalformedReply(f"{kind}: {reply!r}") from None
    except (KeyError, TypeError):
        raise MalformedReply(f"JSON of another shape: {reply!r}") from None
    if not isinstance(name, str) or name not in TOOLS:
        raise MalformedReply(f"unknown tool: {reply!r}")
    try:
        inspect.signature(TOOLS[name]).bind(**args)
    except TypeError:
        raise MalformedReply(f"wrong parameters: {reply!r}") from None
    return name, args

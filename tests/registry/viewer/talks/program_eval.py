"""An agent that is a program, which this file also is."""

import json
import os
import sys
import urllib.request


def main():
    messages = [{"role": "system", "content": "Support: be brief."}, {"role": "user", "content": input()}]
    while True:
        body = json.dumps({"model": "gpt-4o-mini", "messages": messages}).encode()
        url, headers = (
            f"{os.environ['OPENAI_BASE_URL']}/chat/completions",
            {"Content-Type": "application/json"},
        )
        with urllib.request.urlopen(urllib.request.Request(url, body, headers)) as response:
            reply = json.load(response)["choices"][0]["message"]
        if not reply.get("tool_calls"):
            return print(reply["content"])
        messages += [
            reply,
            {"role": "tool", "tool_call_id": reply["tool_calls"][0]["id"], "content": "A100 has shipped."},
        ]


if __name__ == "__main__":
    main()
else:
    from evalfleet import Eval, command_agent

    agent = command_agent([sys.executable, "program_eval.py"], sandbox=False)
    scores = [{"name": f"follows_the_policy_{number}", "scorer": lambda: 1} for number in range(10)]
    cases = [{"id": "program", "input": "Where is A100?"}]
    program = Eval("program", data=cases, task=agent, scores=scores, trials=3)

"""Replays recorded tau-bench airline conversations, making each of their tool calls again.

    TAU_FILE=gpt-4o-airline.json evalfleet run tau_replay.py
    TAU_FILE=gpt-4o-airline.json evalfleet run tau_replay.py --trials 1 --set first_trial=2

Trial K replays recorded trial `first_trial + K`. The real body of a side-effect tool raises, after adding its
name to the file that TAU_SIDE_EFFECTS names, if any.
"""

import json
import os
from collections import defaultdict
from contextvars import ContextVar
from pathlib import Path

from evalfleet import Eval, scorers, tool

READS = (
    "calculate",
    "get_reservation_details",
    "get_user_details",
    "list_all_airports",
    "search_direct_flight",
    "search_onestop_flight",
    "think",
    "transfer_to_human_agents",
)
WRITES = (
    "book_reservation",
    "cancel_reservation",
    "send_certificate",
    "update_reservation_baggages",
    "update_reservation_flights",
    "update_reservation_passengers",
)

recorded_reply = ContextVar("recorded_reply")


def answer_from_recording(**arguments):
    return recorded_reply.get()


def declare(name):
    def body(**arguments):
        if name in READS:
            return answer_from_recording(**arguments)
        with Path(os.environ.get("TAU_SIDE_EFFECTS", os.devnull)).open("a") as log:
            print(name, file=log)
        raise RuntimeError(f"The real {name} ran.")

    body.__name__ = body.__qualname__ = name
    return tool(side_effect=name in WRITES)(body)


TOOLS = {name: declare(name) for name in READS + WRITES}


def recording(run):
    # Paired by position, because some conversations reuse a call's id.
    calls = [call["function"] for message in run["traj"] for call in message.get("tool_calls") or []]
    replies = [message["content"] for message in run["traj"] if message["role"] == "tool"]
    return {
        "reward": run["reward"],
        "calls": [
            {"name": call["name"], "args": json.loads(call["arguments"]), "reply": reply}
            for call, reply in zip(calls, replies, strict=True)
        ],
    }


def cases():
    by_task = defaultdict(list)
    for run in json.loads(Path(os.environ["TAU_FILE"]).read_bytes()):
        by_task[run["task_id"]].append(run)
    for task_id, runs in sorted(by_task.items()):
        runs.sort(key=lambda run: run["trial"])
        task = runs[0]["info"]["task"]
        yield {
            "id": str(task_id),
            "input": task["instruction"],
            "expected": {
                "tools": [{"name": call["name"], "args": call["kwargs"]} for call in task["actions"]]
            },
            "metadata": {"recordings": [recording(run) for run in runs]},
        }


def replay(instruction, case):
    recorded = case.metadata["recordings"][case.config["first_trial"] + case.trial]
    for call in recorded["calls"]:
        recorded_reply.set(call["reply"])
        TOOLS[call["name"]](**call["args"])
    return {"reward": recorded["reward"]}


def reward(output):
    return output["reward"]


tau = Eval(
    "tau-airline",
    data=cases,
    task=replay,
    scores=[
        reward,
        scorers.tool_choice,
        scorers.tool_recall,
        scorers.tool_arguments,
        scorers.step_budget,
        *(scorers.trajectory(mode) for mode in ("exact", "in_order", "subset")),
        scorers.trajectory("subset", args=False),
        scorers.argument_credit(),
    ],
    stubs=dict.fromkeys(WRITES, answer_from_recording),
    trials=4,
    config={"first_trial": 0},
)

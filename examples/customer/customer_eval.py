"""A simulated customer talks to the agent, and the score is the state in which they leave the database."""

import os

import shop
import shop_agent
from scripted_models import script

from evalfleet import Budget, Eval, conversation, simulated_user
from evalfleet.testing import ScriptedServer

BASE_URL = os.environ.get("SHOP_BASE_URL") or ScriptedServer(script).url
MODEL = os.environ.get("SHOP_MODEL", "scripted")
ORDERS = [
    {"id": "A1", "status": "pending", "address": "3 Mill Lane"},
    {"id": "A2", "status": "shipped", "address": "8 Quay Street"},
]


def database(case):
    file = case.workdir / "shop.db"
    shop.create(file, ORDERS)
    yield file


def agent(messages, case):
    return shop_agent.reply(messages, case.env, BASE_URL, MODEL)


def final_state(env, expected):
    wanted = [order | expected.get(order["id"], {}) for order in ORDERS]
    return shop.query(env, "select * from orders order by id") == wanted


customer = simulated_user(MODEL, base_url=BASE_URL, budget=Budget(max_llm_calls=10))

support = Eval(
    "support",
    data="customers.jsonl",
    environment=database,
    task=conversation(agent, user=customer, max_turns=8),
    scores=[final_state],
    trials=2,
)

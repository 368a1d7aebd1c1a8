"""Processes that share a provider's state, simulated on a clock of their own."""

import heapq
import itertools
import math
import random

import pytest

from evalfleet_core.quotas.exchange import News, Refusal
from evalfleet_core.quotas.state import State
from tests.support.quotas import Bucket, Fixed, Sliding

TRIP_S = 0.01


class Night:
    def __init__(self, quota, unit="requests", told="exact", processes=2, slots=16, latency_s=0.2, **news):
        self.quota, self.unit, self.told, self.latency_s, self.more = quota, unit, told, latency_s, news
        self.state, self.random = State(), random.Random(1)
        self.now, self.events, self.order = 1000.3, [], itertools.count()
        self.accepted, self.refused, self.exchanges = [], 0, 0
        for _ in range(processes):
            process = {"news": News(), "queue": [], "paced": bool(news), "asking": False, "epoch": 0, "last_turn_at": 0}
            for _ in range(slots):
                self.after(self.random.random() * 0.1, self.want, process)

    def after(self, delay_s, action, *arguments):
        heapq.heappush(self.events, (self.now + delay_s, next(self.order), action, arguments))

    def run(self, for_s):
        """Return the share of the quota that was used, and the share of requests that were refused."""
        end, self.accepted, self.refused = self.now + for_s, [], 0
        while self.events[0][0] < end:
            self.now, _, action, arguments = heapq.heappop(self.events)
            action(*arguments)
        self.now = end
        return sum(self.accepted) / for_s / self.quota.per_s, self.refused / (len(self.accepted) + self.refused)

    def want(self, process, tokens=None):
        tokens = tokens or self.random.uniform(100, 1900)
        if not process["paced"]:
            return self.send(process, tokens)
        process["queue"].append(tokens)
        self.ask_soon(process)

    def ask_soon(self, process):
        if not process["asking"]:
            process["asking"] = True
            self.after(TRIP_S, self.ask, process, process["epoch"])

    def ask(self, process, epoch):
        if epoch != process["epoch"]:
            return
        news, process["news"] = process["news"], News()
        news.now, news.wanted = self.now, process["queue"].copy()
        vars(news).update(self.more)
        self.exchanges += 1
        standing = self.state.exchange(news, self.now)
        process["paced"] = standing.is_paced or bool(self.more)
        for turn, delay_s in enumerate(standing.delays_s, standing.first_turn):
            self.after(delay_s + TRIP_S * self.random.random(), self.release, process, epoch, turn)
        process["last_turn_at"] = self.now + max(standing.delays_s, default=0)
        if process["queue"]:
            wait_s = max(standing.delays_s, default=min(1, max(0.05, standing.ask_again_s)))
            self.after(wait_s + 2 * TRIP_S, self.ask, process, epoch)
        else:
            process["asking"] = False

    def release(self, process, epoch, turn):
        if epoch == process["epoch"]:
            self.send(process, process["queue"].pop(0), turn)

    def send(self, process, tokens, turn=None):
        amount = tokens if self.unit == "tokens" else 1
        process["news"].sent.append((self.now, 1, tokens))
        if wait_s := self.quota.wait_s(self.now, amount):
            self.refused += 1
            told_s = {"exact": math.ceil(wait_s), "one": 1, "nothing": 0}[self.told]
            return self.after(2 * TRIP_S, self.hear_refusal, process, tokens, self.now, told_s, turn)
        self.accepted.append(amount)
        self.after(self.latency_s * self.random.uniform(0.5, 1.5), self.want, process)

    def hear_refusal(self, process, tokens, sent_at, told_s, turn):
        process["news"].sent.append((sent_at, -1, -tokens))
        process["news"].refusals.append(Refusal(turn, self.unit, told_s, None))
        process["paced"] = True
        if len(process["news"].refusals) > 1 or self.now > process["last_turn_at"]:  # It gives up the turns that it holds.
            process.update(asking=False, epoch=process["epoch"] + 1)
        self.ask_soon(process)
        self.after(max(0.25, told_s), self.want, process, tokens)

"""Processes that share a provider's state, simulated on a clock of their own."""

import heapq
import itertools
import json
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
            process = {
                "news": News(),
                "queue": [],
                "paced": bool(news),
                "asking": False,
                "epoch": 0,
                "last_turn_at": 0,
            }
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
        return sum(self.accepted) / for_s / self.quota.per_s, self.refused / (
            len(self.accepted) + self.refused
        )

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
        if len(process["news"].refusals) > 1 or self.now > process["last_turn_at"]:
            # It gives up any turns that it holds.
            process.update(asking=False, epoch=process["epoch"] + 1)
        self.ask_soon(process)
        self.after(max(0.25, told_s), self.want, process, tokens)


@pytest.mark.parametrize("told", ["exact", "one", "nothing"])
@pytest.mark.parametrize(("kind", "window_s"), [(Sliding, 1), (Fixed, 10), (Sliding, 60), (Bucket, 60)])
@pytest.mark.parametrize(("unit", "per_s"), [("requests", 20), ("tokens", 20_000)])
def test_an_unknown_quota_is_found_whatever_its_window_and_its_retry_after(unit, per_s, kind, window_s, told):
    used, refused = Night(kind(per_s, window_s), unit, told).run(120)
    assert used >= 0.85
    assert refused <= 0.1


def test_the_rate_follows_a_quota_that_shrinks_and_grows_again():
    night = Night(Sliding(20, 1))
    night.run(30)
    for per_s in (5, 40):
        night.quota.per_s = per_s
        night.run(60)
        used, refused = night.run(60)
        assert (used >= 0.85, refused <= 0.1) == (True, True), per_s


def test_many_processes_share_it_with_few_exchanges():
    night = Night(Sliding(50, 1), processes=20, slots=4)
    night.run(30)
    night.exchanges = 0
    used, refused = night.run(60)
    assert used >= 0.85
    assert refused <= 0.1
    assert night.exchanges < 60 * 50 / 2


def test_nobody_asks_until_it_pushes_back_nor_once_it_has_long_stopped():
    night = Night(Sliding(1000, 1), slots=4)
    night.run(10)
    assert night.exchanges == 0
    night.quota.per_s = 10
    night.run(10)
    assert night.exchanges > 0
    night.quota.per_s = 1000
    night.run(140)
    night.exchanges = 0
    night.run(10)
    assert night.exchanges == 0


@pytest.mark.parametrize(("unit", "per_s"), [("requests", 5), ("tokens", 5000)])
def test_a_ceiling_is_kept_and_nearly_reached(unit, per_s):
    night = Night(Sliding(100 * per_s, 1), unit, ceilings_per_s={unit: per_s})
    used, refused = night.run(60)
    assert 0.9 <= used * 100 <= 1
    assert refused == 0


def test_an_outage_is_probed_by_one_request_at_a_time_until_one_succeeds():
    state, waiting = State(), [1.0] * 50
    failures = News(now=100, failed_at=100, new_failures=[99.9] * 3, error="HTTP 503", wanted=waiting)
    sent = len(state.exchange(failures, 100).delays_s)
    for tenths in range(1, 600):
        standing = state.exchange(News(now=(now := 100 + tenths / 10), wanted=waiting), now)
        sent += len(standing.delays_s)
    assert 15 <= sent <= 30
    assert (standing.is_down, round(standing.failing_s), standing.error) == (True, 60, "HTTP 503")

    mended = state.exchange(News(now=160, succeeded_at=160, success_sent_at=159, wanted=waiting), 160)
    assert (len(mended.delays_s), mended.is_paced, mended.failing_s) == (50, False, 0)


def test_the_state_is_json():
    night = Night(Sliding(5, 1), "tokens")
    night.run(5)
    assert State.of(json.loads(json.dumps(night.state.as_json()))) == night.state

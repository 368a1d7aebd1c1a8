"""Telling a worker's own failures from the agent's, as pure functions that change only the `Health` given.

1. A failure opens a streak, and is provisional while the streak lasts. Most end after a few successes.
2. A worker whose streak is too bad to be chance is a suspect, and takes no new trials.
3. A check runs some of the failed trials again, as often on the suspect as elsewhere. No such run is ever a result.
4. If they fail so much more often on the suspect that chance is ruled out, it is sick, and its failed trials are
   run anew. In every other case the first failures are the results, so a flaky agent gains nothing.

The check compares the same trials at about the same time. So neither hard cases nor a provider's bad minute can
make a worker look sick.
"""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from evalfleet_core.base.values import clip
from evalfleet_core.model.results import Measurements
from evalfleet_registry.store.health.state import Check, Health, Held, Record, Streak

_RECENT_TRIALS = 50
_MARGIN = 0.15
"""The share of the trials that peers pass which a worker may fail and still be like them."""
_SUSPECT_CASES = 5
_SUSPECT_FAILURES = 25
_SUSPECT_CHANCE = 1e-3
_LAST_SUSPECT_CHANCE = 0.2
"""The bar for a worker that has never succeeded, once no trial is left that could tell more."""
_SICK_CHANCE = 1e-4
_SYMPTOM_CHANCE = 1e-2
_SYMPTOMS_KEPT = 8
_MAX_STREAK_FAILURES = 50
_FEW_FAILURES = 2
_FEW_FAILURES_LEASES = 2
_ROUND_TRIALS = 5
_MAX_PAIRS = 60
_ERROR_CHARS = 300
_CRASHING_CASES = 50

Treatment = Literal["store", "hold", "check", "run_again"]


class Ended(NamedTuple):
    """A run of a trial, as its worker has committed it."""

    number: int
    case_id: str
    trace_id: str
    measurements: Measurements


class Situation(NamedTuple):
    """What a review needs to know beside the records."""

    serving: Collection[str]
    """The live workers that have loaded the eval, or may yet."""
    running: Mapping[str, int]
    """How many trials each worker is running. It is read only if `needs_running` says so."""
    trials_left: int
    """How many have no result, the provisional ones among them."""
    paused: bool
    now: float
    lease_s: float


@dataclass
class Orders:
    """What to do with provisional failures, by trial number."""

    store: list[int] = field(default_factory=list)
    check: list[int] = field(default_factory=list)
    run_again: list[int] = field(default_factory=list)


# As results arrive


def note(health: Health, worker_id: str, ended: Ended, now: float) -> Treatment:
    """Count a run, and say what becomes of it."""
    records, failure = health.setdefault("records", {}), _failure(ended.measurements)
    record = records.setdefault(worker_id, {"runs": 0, "failures": 0, "trusted": False})
    if check := _check_of(health, ended.number):
        check["pending"].remove(ended.number)
        if failure:
            seen = check[check["side"]]
            seen[failure[0]] = seen.get(failure[0], 0) + 1
        return "check"
    if sick := record.get("sick"):
        if failure is None or not _is_own(failure[0], sick["symptoms"]):
            return "store"
        sick["run_again"] += 1
        return "run_again"
    if ended.measurements["outcome"] == "lost" and not ended.measurements.get("failed_set_up"):
        return "store"
    keep = 1 - 1 / _RECENT_TRIALS
    record["runs"] = round(record["runs"] * keep + 1, 3)
    record["failures"] = round(record["failures"] * keep + bool(failure), 3)
    if streak := record.get("streak"):
        streak["runs"] += 1
    if failure is None:
        record["trusted"] = True
        return "store"
    if failure[0] not in (symptoms := record.setdefault("symptoms", [])) and len(symptoms) < _SYMPTOMS_KEPT:
        symptoms.append(failure[0])
    if not (streak or health.get("has_peers") or (len(records) > 1 and not record["trusted"])):
        return "store"
    streak = record.setdefault(
        "streak", {"runs": 1, "failures": 0, "case_ids": [], "held": [], "failed_at": now, "error": ""}
    )
    streak["failures"] += 1
    streak["failed_at"], streak["error"] = now, clip(failure[1], _ERROR_CHARS)
    streak["held"].append(Held(ended.number, ended.trace_id, failure[0]))
    if len(streak["case_ids"]) < _SUSPECT_CASES and ended.case_id not in streak["case_ids"]:
        streak["case_ids"].append(ended.case_id)
    return "hold"


def checker_may_claim(health: Health, worker_id: str, number: int) -> bool | None:
    """Say whether the worker may run this trial for a check, or None if it is not being checked."""
    for suspect, record in health.get("records", {}).items():
        if (check := record.get("check")) and number in check["pending"]:
            return worker_id == suspect if check["side"] == "here" else worker_id in check["helpers"]
    return None


def note_crash(health: Health, case_id: str) -> None:
    health["crashing"] = [one for one in health.get("crashing", []) if one != case_id][-_CRASHING_CASES:]
    health["crashing"].append(case_id)


def held(health: Health) -> list[Held]:
    streaks = [record["streak"] for record in health.get("records", {}).values() if "streak" in record]
    return [one for streak in streaks for one in _held(streak)]


def forget(health: Health, numbers: Collection[int]) -> None:
    """Forget provisional failures of trials that have got a result in another way, as a `lost` one has."""
    for record in health.get("records", {}).values():
        if streak := record.get("streak"):
            streak["held"] = [one for one in _held(streak) if one.number not in numbers]
        if check := record.get("check"):
            check["numbers"] = [number for number in check["numbers"] if number not in numbers]
            check["pending"] = [number for number in check["pending"] if number not in numbers]


def _failure(measurements: Measurements) -> tuple[str, str] | None:
    """Return a failed run's symptom, which is coarse enough to be the same for every case, and its error."""
    if measurements["outcome"] not in ("ok", "lost") or measurements.get("failed_set_up"):
        who, error = str(measurements["outcome"]), measurements["error"] or measurements["outcome"]
    elif measurements["scorer_errors"]:
        scorer, error = min(measurements["scorer_errors"].items())
        who = f"scorer {scorer}"
    else:
        return None
    exception, colon, _ = error[:100].partition(":")
    return f"{who}: {exception}" if colon else who, error


def _check_of(health: Health, number: int) -> Check | None:
    checks = (record["check"] for record in health["records"].values() if "check" in record)
    return next((check for check in checks if number in check["pending"]), None)


def _held(streak: Streak) -> list[Held]:
    return list(map(Held._make, streak["held"]))  # The store gives them back as lists.


def _is_own(symptom: str, symptoms: list[str] | None) -> bool:
    return symptoms is None or symptom in symptoms


# At each dispatch


def needs_running(health: Health) -> bool:
    return any(
        "streak" in record and "check" not in record and _is_long(record["streak"])
        for record in health.get("records", {}).values()
    )


def review(health: Health, situation: Situation) -> Orders:
    """End the streaks that can be ended, and take each check a step further."""
    if len(situation.serving) > 1:
        health["has_peers"] = True
    return _Review(health, situation).run()


def accept_all(health: Health) -> Orders:
    """Take every provisional failure as a result."""
    orders = Orders()
    for record in health.get("records", {}).values():
        _clear(record, orders)
    return orders


def trust_suspects(health: Health) -> None:
    """Stop waiting for a peer to check the workers that have never succeeded, since the user wants to go on."""
    for record in health.get("records", {}).values():
        record["trusted"] |= "check" in record


class _Review:
    """One review of an experiment's records."""

    def __init__(self, health: Health, situation: Situation) -> None:
        self._records = health.get("records", {})
        self._situation = situation
        self._orders = Orders()
        self._at_the_end = situation.trials_left <= len(held(health))
        """Whether no new trial is left that could tell more."""

    def run(self) -> Orders:
        for worker_id, record in self._records.items():
            if "streak" in record and "check" not in record:
                self._weigh_streak(worker_id, record)
        if self._situation.paused:
            return self._orders
        # The least bad goes first. If nobody can check it, it is cleared, and can then check the others.
        suspects = [(id_, record) for id_, record in self._records.items() if "check" in record]
        for worker_id, record in sorted(suspects, key=lambda each: _rate(each[1]["streak"])):
            self._advance(worker_id, record)
        self._drop_departed()
        return self._orders

    def _weigh_streak(self, worker_id: str, record: Record) -> None:
        situation, streak = self._situation, record["streak"]
        peers = [one for id_, one in self._records.items() if id_ != worker_id and _is_sound(one)]
        runs, failures = sum(one["runs"] for one in peers), sum(one["failures"] for one in peers)
        usual = failures / runs if runs else 0
        # Failures end sooner than successes, so the trials that are still running count as passed.
        started = streak["runs"] + situation.running.get(worker_id, 0)
        live = worker_id in situation.serving
        bar = _SUSPECT_CHANCE if _is_long(streak) else 0
        if self._at_the_end and live and not record["trusted"]:
            bar = _LAST_SUSPECT_CHANCE
        improbable = bar and _binomial_tail(streak["failures"], started, (failures + 0.5) / (runs + 2)) < bar
        if record["trusted"] and _rate(streak) <= usual + _MARGIN * (1 - usual):
            _clear(record, self._orders)
        elif streak["held"] and improbable:
            record["check"] = {
                "since": situation.now,
                "side": "here",
                "numbers": [],
                "pending": [],
                "pairs": 0,
                "elsewhere": {},
                "here": {},
                "helpers": [],
            }
        elif self._at_the_end or not live or streak["failures"] >= _MAX_STREAK_FAILURES:
            _clear(record, self._orders)
        elif record["trusted"] and (situation.paused or self._is_stale(streak)):
            self._orders.store += [one.number for one in _held(streak)]
            streak["held"] = []

    def _is_stale(self, streak: Streak) -> bool:
        """Say whether a failure or two have waited long enough for the next trial to end."""
        waited_s = abs(self._situation.now - streak["failed_at"])
        return (
            streak["failures"] <= _FEW_FAILURES and waited_s > _FEW_FAILURES_LEASES * self._situation.lease_s
        )

    def _advance(self, worker_id: str, record: Record) -> None:
        streak, check = record["streak"], record["check"]
        live = worker_id in self._situation.serving
        check["helpers"] = self._helpers(worker_id)
        here, elsewhere = sum(check["here"].values()), sum(check["elsewhere"].values())
        size, pairs = len(check["numbers"]), check["pairs"]
        if not streak["held"]:
            _clear(record, self._orders)
        elif check["side"] == "elsewhere" and not check["pending"]:
            if _is_hopeless(here + size, elsewhere, pairs, size):
                _clear(record, self._orders)
            else:
                self._send(check, "here")
        elif check["side"] == "here" and pairs and not live:
            self._judge_departed(record)
        elif check["side"] == "here" and check["pending"]:
            return
        elif check["side"] == "here" and pairs and _fisher(here, pairs, elsewhere, pairs) < _SICK_CHANCE:
            self._convict(record, here, pairs)
        elif check["side"] == "here" and pairs and _is_hopeless(here, elsewhere, pairs, size):
            _clear(record, self._orders)
        elif not check["helpers"]:
            if not self._may_get_help(worker_id, record):
                _clear(record, self._orders)
        elif check["side"] == "here":
            # Each round takes other trials, spread over the streak, so that one hard case cannot decide it.
            numbers = [one.number for one in _held(streak)]
            size = min(_ROUND_TRIALS, len(numbers))
            picks = (n * len(numbers) // size + pairs // size for n in range(size))
            check["numbers"] = [numbers[pick % len(numbers)] for pick in picks]
            check["pairs"] += size
            self._send(check, "elsewhere")

    def _send(self, check: Check, side: Literal["elsewhere", "here"]) -> None:
        check["side"], check["pending"] = side, check["numbers"].copy()
        self._orders.check += check["numbers"]

    def _helpers(self, suspect: str) -> list[str]:
        """Return the peers that have shown themselves sound, or at the end those that have had no trial."""
        peers = [worker_id for worker_id in self._situation.serving if worker_id != suspect]
        sound = [id_ for id_ in peers if (one := self._records.get(id_)) and _is_sound(one) and _passes(one)]
        if sound or not self._at_the_end:
            return sound
        return [id_ for id_ in peers if id_ not in self._records or not self._records[id_]["runs"]]

    def _may_get_help(self, worker_id: str, record: Record) -> bool:
        """Say whether a suspect that no peer can check now should wait for one that can."""
        others = (self._records.get(id_) for id_ in self._situation.serving if id_ != worker_id)
        if peers := [peer for peer in others if not (peer and ("check" in peer or "sick" in peer))]:
            return not self._at_the_end and any(not (peer and peer["trusted"]) for peer in peers)
        # The peers that succeeded have left, and may be replaced.
        return (
            not record["trusted"]
            and _is_long(record["streak"])
            and any(_is_sound(one) and one["failures"] < one["runs"] / 2 for one in self._records.values())
        )

    def _judge_departed(self, record: Record) -> None:
        """Judge a suspect that has left in the middle of its check, by its streak."""
        streak, check = record["streak"], record["check"]
        peers = [one for one in self._records.values() if _is_sound(one)]
        elsewhere = sum(check["elsewhere"].values())
        runs = check["pairs"] + round(sum(one["runs"] for one in peers))
        failures = elsewhere + round(sum(one["failures"] for one in peers))
        chance = _fisher(streak["failures"], streak["runs"], failures, runs)
        if chance < _SICK_CHANCE and elsewhere < check["pairs"] / 2:
            self._convict(record, streak["failures"], streak["runs"])
        else:
            _clear(record, self._orders)

    def _convict(self, record: Record, failures: int, runs: int) -> None:
        symptoms = self._own_symptoms(record["streak"], record["check"])
        streak, check = record.pop("streak"), record.pop("check")
        again = [one.number for one in _held(streak) if _is_own(one.symptom, symptoms)]
        self._orders.run_again += again
        self._orders.store += [one.number for one in _held(streak) if not _is_own(one.symptom, symptoms)]
        evidence = (
            f"The same trials failed {failures} of {runs} times on it, and "
            f"{sum(check['elsewhere'].values())} of {check['pairs']} times elsewhere: {streak['error']}"
        )
        now = self._situation.now
        record["sick"] = {"since": now, "evidence": evidence, "symptoms": symptoms, "run_again": len(again)}

    def _own_symptoms(self, streak: Streak, check: Check) -> list[str] | None:
        """Return how a sick worker makes trials fail. The agent may fail there too, and that must stand."""
        pairs, elsewhere = check["pairs"], check["elsewhere"]
        own = {
            symptom
            for symptom, here in check["here"].items()
            if _fisher(here, pairs, elsewhere.get(symptom, 0), pairs) < _SYMPTOM_CHANCE
        }
        if streak["failures"] == streak["runs"]:
            peers = (one.get("symptoms", ()) for one in self._records.values() if _is_sound(one))
            own |= {one.symptom for one in _held(streak)}.difference(elsewhere, *peers)
        return sorted(own) or None

    def _drop_departed(self) -> None:
        """Keep the records few, however many workers come and go. The last to leave still tell what is usual."""
        serving = self._situation.serving
        departed = [
            worker_id
            for worker_id, record in self._records.items()
            if worker_id not in serving and not ("streak" in record or "sick" in record)
        ]
        for worker_id in departed[: -max(len(serving), _ROUND_TRIALS)]:
            del self._records[worker_id]


def _clear(record: Record, orders: Orders) -> None:
    """Take the worker's provisional failures as results."""
    if streak := record.pop("streak", None):
        orders.store += [one.number for one in _held(streak)]
    if record.pop("check", None):
        record["trusted"] = True


def _is_sound(record: Record) -> bool:
    return record["trusted"] and not ("check" in record or "sick" in record)


def _is_long(streak: Streak) -> bool:
    """Say whether it has more failures than the trials of one bad case are likely to be."""
    return len(streak["case_ids"]) >= _SUSPECT_CASES or streak["failures"] >= _SUSPECT_FAILURES


def _passes(record: Record) -> bool:
    return record["failures"] < record["runs"]


def _rate(streak: Streak) -> float:
    return streak["failures"] / streak["runs"]


def _is_hopeless(here: int, elsewhere: int, pairs: int, round_size: int) -> bool:
    """Say whether a check has found too small a difference to go on."""
    return here - elsewhere <= (pairs - round_size) / 6 or pairs > _MAX_PAIRS


def _binomial_tail(failures: int, runs: int, rate: float) -> float:
    """Return the chance of at least this many failures."""
    passes, fails = math.log1p(-rate), math.log(rate)
    return sum(
        math.exp(_log_choose(runs, k) + k * fails + (runs - k) * passes) for k in range(failures, runs + 1)
    )


def _fisher(failures: int, runs: int, other_failures: int, other_runs: int) -> float:
    """Return the chance that so many of all the failures fall to the first side, by Fisher's exact test."""
    total = failures + other_failures
    ways = sum(math.comb(runs, k) * math.comb(other_runs, total - k) for k in range(failures, total + 1))
    return ways / math.comb(runs + other_runs, total)


def _log_choose(n: int, k: int) -> float:
    return math.lgamma(n + 1) - math.lgamma(k + 1) - math.lgamma(n - k + 1)

"""What an experiment used, and how that was spread over its trials, in one pass and flat memory."""

import math
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Mapping
from itertools import accumulate
from typing import Any, cast

from evalfleet_core.model.results import MAX_ROLES, Measurements, Usage
from evalfleet_core.model.summary import ModelTotals, Percentiles, Spreads, Totals, UsageSummary, UsageTotals

MAX_MODELS = 50
OTHER_MODELS = "(others)"
_MAX_EXACT_VALUES = 2000


def usages_in(measurements: Measurements) -> list[Usage]:
    """Return all that a trial used: the agent's usage, the scorers' and each role's."""
    usages = (
        measurements["usage"],
        measurements.get("scorer_usage"),
        *measurements.get("role_usage", {}).values(),
    )
    return [usage for usage in usages if usage]


def usage_by_caller(summary: UsageSummary) -> dict[str, UsageTotals]:
    """Return all that an experiment's results used, under `agent`, `scorers` and the name of each role."""
    scorers = {"scorers": summary["scorer_usage"]} if "scorer_usage" in summary else {}
    return {"agent": summary["usage"], **scorers, **summary.get("role_usage", {})}


class UsageSummarizer:
    """A `UsageSummary` in the making."""

    def __init__(self) -> None:
        self._agent, self._scorers = _CallerUsage(), _CallerUsage()
        self._roles: dict[str, _CallerUsage] = defaultdict(_CallerUsage)
        self._retries = self._scorer_retries = self._refused = 0
        self._waited_s = 0.0

    def add(self, measurements: Measurements) -> None:
        if held := measurements.get("provider"):
            self._refused += held["refused"]
            self._waited_s += held["waited_s"]
        for name, usage in measurements.get("role_usage", {}).items():
            is_listed = name in self._roles or len(self._roles) < MAX_ROLES
            self._roles[name if is_listed else OTHER_MODELS].add(usage, None)
        is_lost = measurements["outcome"] == "lost"
        if is_lost and not measurements["usage"]["llm_calls"]:
            return
        self._agent.add(measurements["usage"], None if is_lost else measurements["duration_s"])
        if "scorer_usage" in measurements:
            self._scorers.add(measurements["scorer_usage"], None)
        self._retries += measurements.get("retries", 0)
        self._scorer_retries += measurements.get("scorer_retries", 0)

    def summary(self) -> UsageSummary:
        summary: UsageSummary = {"usage": self._agent.usage(), "percentiles": self._agent.total.percentiles()}
        if self._scorers.total.trials:
            summary["scorer_usage"] = self._scorers.usage()
        if self._roles:
            summary["role_usage"] = {name: self._roles[name].usage() for name in sorted(self._roles)}
        summary["provider"] = {"refused": self._refused, "waited_s": round(self._waited_s, 3)}
        if self._retries:
            summary["retries"] = self._retries
        if self._scorer_retries:
            summary["scorer_retries"] = self._scorer_retries
        return summary

    def counts(self) -> dict[str, Mapping[float, int]]:
        """Return how many trials had each duration, and each cost."""
        return self._agent.total.counts()


class _CallerUsage:
    """What the agent, the scorers or a role used, in all and by model."""

    def __init__(self) -> None:
        self.total = _Figures()
        self._tool_calls = self._reused_calls = 0
        self._reused_cost_usd = 0.0
        self._models: dict[str, _Figures] = defaultdict(_Figures)

    def add(self, usage: Usage, duration_s: float | None) -> None:
        self._tool_calls += usage["tool_calls"]
        if "reused_calls" in usage:
            self._reused_calls += usage["reused_calls"]
            self._reused_cost_usd += usage.get("reused_cost_usd", 0)
        self.total.add(usage, duration_s)
        if "models" in usage:
            for name, own in usage["models"].items():
                listed = name in self._models or len(self._models) < MAX_MODELS
                self._models[name if listed else OTHER_MODELS].add(own, own["duration_s"])

    def usage(self) -> UsageTotals:
        usage = cast(UsageTotals, {**self.total.sums(), "tool_calls": self._tool_calls})
        if usage["llm_calls"]:
            usage["reused_calls"] = self._reused_calls
        if self._reused_calls:
            usage["reused_cost_usd"] = round(self._reused_cost_usd, 12)
        if self._models:
            models = self._models.values()
            usage["cached_tokens"] = sum(model.cached_tokens for model in models)
            usage["known_cost_usd"] = round(sum(model.known_cost_usd for model in models), 12)
            usage["models"] = {name: self._models[name].of_model() for name in sorted(self._models)}
        return usage


class _Figures:
    """The sums and spreads of some trials' usage."""

    def __init__(self) -> None:
        self.trials = self.input_tokens = self.output_tokens = self.cached_tokens = self.llm_calls = 0
        self.known_cost_usd = 0.0
        self._idle_trials = 0
        self._unpriced = False
        self._durations, self._tokens, self._costs = _Spread(), _Spread(), _Spread()

    def add(self, usage: Mapping[str, Any], duration_s: float | None) -> None:
        self.trials += 1
        if duration_s is not None:
            self._durations.add(duration_s)
        tokens, cost_usd = usage["input_tokens"] + usage["output_tokens"], usage["cost_usd"]
        if not (tokens or usage["llm_calls"]) and cost_usd is None:
            self._idle_trials += 1
            return
        self.input_tokens += usage["input_tokens"]
        self.output_tokens += usage["output_tokens"]
        self.cached_tokens += usage.get("cached_tokens", 0)
        self.llm_calls += usage["llm_calls"]
        self.known_cost_usd += cost_usd or usage.get("known_cost_usd", 0)
        self._tokens.add(tokens)
        if cost_usd is None:
            self._unpriced = True
        else:
            self._costs.add(cost_usd)

    @property
    def _priced(self) -> bool:
        """Whether the whole cost is known. A figure that lacks some trial's would pass for the whole bill."""
        return self.trials > self._idle_trials and not self._unpriced and math.isfinite(self.known_cost_usd)

    def sums(self) -> Totals:
        return {
            "input_tokens": self.input_tokens,
            "output_tokens": self.output_tokens,
            "llm_calls": self.llm_calls,
            "cost_usd": round(self.known_cost_usd, 12) if self._priced else None,
        }

    def percentiles(self) -> Spreads:
        return {
            "duration_s": self._durations.percentiles(),
            "tokens": self._tokens.percentiles(self._idle_trials),
            "cost_usd": self._costs.percentiles(self._idle_trials) if self._priced else None,
        }

    def counts(self) -> dict[str, Mapping[float, int]]:
        costs = self._costs.counts(self._idle_trials) if self._priced else {}
        return {"duration_s": self._durations.counts(), "cost_usd": costs}

    def of_model(self) -> ModelTotals:
        return {
            **self.sums(),
            "cached_tokens": self.cached_tokens,
            "known_cost_usd": round(self.known_cost_usd, 12),
            "percentiles": self.percentiles(),
        }


class _Spread:
    """A count of each value: exact while they are few, and from then on to three significant digits."""

    def __init__(self) -> None:
        self._counts: dict[float, int] = defaultdict(int)
        self._exact = True

    def add(self, value: float, times: int = 1) -> None:
        self._counts[value if self._exact else type(value)(float(f"{value:.3g}"))] += times
        if self._exact and len(self._counts) > _MAX_EXACT_VALUES:
            exact, self._counts, self._exact = self._counts, defaultdict(int), False
            for earlier, count in exact.items():
                self.add(earlier, count)

    def counts(self, zeros: int = 0) -> Mapping[float, int]:
        return self._counts | {0: self._counts.get(0, 0) + zeros} if zeros else self._counts

    def percentiles(self, zeros: int = 0) -> Percentiles | None:
        """Return percentiles by nearest rank, so that each is a value that some trial had."""
        if not self._counts:
            return None
        values, counts = zip((0, zeros), *sorted(self._counts.items()), strict=True)
        seen = [count * 100 for count in accumulate(counts)]
        p50, p90, p99 = (values[bisect_left(seen, percent * sum(counts))] for percent in (50, 90, 99))
        return {"p50": p50, "p90": p90, "p99": p99}

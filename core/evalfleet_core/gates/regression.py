"""Whether a score is worse than in the baseline, or than in the anchor, as a pure function of paired cases."""

import math
from collections.abc import Collection, Mapping
from typing import Any

from evalfleet_core.gates.significance import holm, sign_test, t_critical, t_test
from evalfleet_core.model.comparison import ScoreDecision
from evalfleet_core.model.scale import USUAL_SCALE, Scale

ALPHA = 0.05
DRIFT_ALPHA = 0.02
"""Both tests are two-sided and only a drop fails, so together they raise at most 3.5% false alarms."""
MIN_PAIRS = 30
"""With fewer paired cases a test can show little, so without fresh trials the mean alone decides."""

_POWER_Z = 0.8416212335729144
"""The normal quantile of 80% power."""
_NOISE = 1e-12


def exceeds(amount: float, limit: float) -> bool:
    """Say whether `amount` is larger by more than rounding: as floats, 0.8 - 0.7 exceeds 0.1."""
    return amount - limit > _NOISE * max(1.0, abs(limit))


class Pairs:
    """One score's cases, each with its mean over trials on either side, in flat memory."""

    def __init__(self, scale: Scale = USUAL_SCALE) -> None:
        self.scale = scale
        self.count = self.improved = self.regressed = self.baseline_only = self.candidate_only = 0
        self.baseline = self.candidate = self.delta = 0.0  # running means
        self.worst_drop = 0.0
        self.binary = self.in_range = True
        self._squares = self._movement = 0.0

    def add(self, baseline: float | None, candidate: float | None, binary: bool = False) -> float | None:
        """Add a case, and return how much better it got: 0 if it is only rounding, and None if a side has no value.

        `binary` says that each side had one counted trial. Whether the values are the scale's ends is checked here.
        """
        if baseline is None or candidate is None:
            self.baseline_only += baseline is not None
            self.candidate_only += candidate is not None
            return None
        better, low, high = self.scale
        if self.binary:
            self.binary = binary and baseline in (low, high) and candidate in (low, high)
        if not (low <= baseline <= high and low <= candidate <= high):
            self.in_range = False
        change = candidate - baseline
        if change and not (exceeds(candidate, baseline) or exceeds(baseline, candidate)):
            change = 0.0
        gain = change if better == "higher" else -change
        if gain > 0:
            self.improved += 1
        elif gain < 0:
            self.regressed += 1
            self.worst_drop = max(self.worst_drop, -gain)
        self.count += 1
        self.baseline += (baseline - self.baseline) / self.count
        self.candidate += (candidate - self.candidate) / self.count
        deviation = change - self.delta
        self.delta += deviation / self.count
        self._squares += deviation * (change - self.delta)
        self._movement += abs(change)
        return gain

    def state(self) -> dict[str, Any]:
        """Return every field for JSON. An outside harness's scores can add up to infinity, which is text."""
        sums = {name: value for name, value in vars(self).items() if name != "scale"}
        written = {name: value if math.isfinite(value) else str(value) for name, value in sums.items()}
        return written | {"scale": self.scale.document()}

    @classmethod
    def restored(cls, state: Mapping[str, Any]) -> "Pairs":
        pairs = cls()
        vars(pairs).update({name: float(v) if isinstance(v, str) else v for name, v in state.items()})
        pairs.scale = Scale.of(state["scale"])
        return pairs

    @property
    def usable(self) -> bool:
        """Whether there is a pair, and the values add up to something finite."""
        return bool(self.count) and math.isfinite(self.baseline + self.candidate + self.delta + self.step)

    @property
    def drop(self) -> float:
        """How much worse the mean got."""
        return -self.scale.sign * self.delta

    @property
    def stderr(self) -> float | None:
        """The standard error of `delta`. It is exactly 0 when every case changed by the same amount."""
        if self.count < 2:
            return None
        deviation = math.sqrt(abs(self._squares) / (self.count - 1))
        return 0.0 if deviation <= _NOISE else deviation / math.sqrt(self.count)

    @property
    def step(self) -> float:
        """How far a case moves when it does: the whole scale for pass-or-fail, as is assumed if none moved."""
        if not self._movement:
            return self.scale.unit
        return (self._squares + self.count * self.delta * self.delta) / self._movement


Decided = tuple[dict[str, ScoreDecision], dict[str, str]]
"""Each score's row, and for those that regressed, the reason."""


def step(
    scores: Mapping[str, Pairs],
    unlike: Collection[str] = (),
    tolerance: float = 0,
    per_case: bool = False,
    share: float = 1,
    by_mean: bool = True,
) -> Decided:
    """Hold each score against the baseline, at that `share` of `ALPHA`. The `unlike` ones stay `error`.

    Without `by_mean`, the test decides however few the cases.
    """
    rows, reasons = _tested(scores, unlike, tolerance, ALPHA, share), {}
    for name, pairs in scores.items():
        if (adjusted_p := rows[name]["adjusted_p_value"]) is None:
            continue
        moved = f"{name} {_verb(pairs)} {_extent(pairs, tolerance)}, in one step from the baseline."
        is_small = by_mean and pairs.count < MIN_PAIRS
        if exceeds(pairs.drop, tolerance) and is_small:
            reasons[name] = (
                f"{moved} With fewer than {MIN_PAIRS} paired cases, any such change is a regression."
            )
        elif exceeds(pairs.drop, tolerance) and adjusted_p < ALPHA:
            reasons[name] = f"{moved} {_certainty(pairs, adjusted_p)}"
        elif per_case and exceeds(pairs.worst_drop, tolerance):
            reasons[name] = (
                f"{name} {_verb(pairs)} by {pairs.worst_drop:.3g} in its worst case{_beyond(tolerance)}, "
                "and the gate is per case."
            )
        if is_small:
            rows[name]["rule"], rows[name]["detectable_drop"] = "small_sample", tolerance
        rows[name]["verdict"] = "regression" if name in reasons else "pass"
    return rows, reasons


def drift(scores: Mapping[str, Pairs], tolerance: float = 0, share: float = 1) -> Decided:
    """Hold each score against the anchor's pooled trials. However few the cases, only the test decides."""
    scores = {name: pairs for name, pairs in scores.items() if pairs.usable}
    rows, reasons = _tested(scores, (), tolerance, DRIFT_ALPHA, share), {}
    for name, pairs in scores.items():
        adjusted_p = rows[name]["adjusted_p_value"]
        if adjusted_p is not None and adjusted_p < DRIFT_ALPHA and exceeds(pairs.drop, tolerance):
            moved = f"{name} {_verb(pairs)} {_extent(pairs, tolerance)}, in a slow drift from the anchor."
            reasons[name] = f"{moved} {_certainty(pairs, adjusted_p)}"
        rows[name]["verdict"] = "regression" if name in reasons else "pass"
    return rows, reasons


def _tested(
    scores: Mapping[str, Pairs], unlike: Collection[str], tolerance: float, alpha: float, share: float
) -> dict[str, ScoreDecision]:
    """Measure every score, and adjust the p-values of those that can be compared, for each other and the share."""
    rows = {name: measure(pairs) for name, pairs in scores.items()}
    family = {
        name: p for name, row in rows.items() if (p := row["p_value"]) is not None and name not in unlike
    }
    for name, adjusted_p in holm(family).items():
        rows[name]["adjusted_p_value"], rows[name]["rule"] = min(1.0, adjusted_p / share), "significance"
        if scores[name].count > 1:
            own_alpha = alpha * share / len(family)
            rows[name]["detectable_drop"] = _detectable_drop(scores[name], tolerance, own_alpha)
    return rows


def measure(pairs: Pairs) -> ScoreDecision:
    """Return the change and its unadjusted test, with nothing yet decided."""
    row: ScoreDecision = {
        "baseline": None,
        "candidate": None,
        "delta": None,
        "stderr": None,
        "ci95": None,
        "p_value": None,
        "adjusted_p_value": None,
        "pairs": pairs.count,
        "improved": pairs.improved,
        "regressed": pairs.regressed,
        "baseline_only": pairs.baseline_only,
        "candidate_only": pairs.candidate_only,
        "test": None,
        "rule": None,
        "detectable_drop": None,
        "verdict": "error",
        **pairs.scale.document(),
    }
    if not pairs.usable:
        return row
    # Running means pick up rounding, which would show an unchanged score as having moved by 1e-17.
    row["baseline"], row["candidate"] = round(pairs.baseline, 12), round(pairs.candidate, 12)
    row["delta"] = round(pairs.delta, 12) or 0.0
    row["stderr"], row["ci95"] = pairs.stderr, _interval(pairs)
    if pairs.stderr and not pairs.binary:
        row["test"], row["p_value"] = "paired_t", t_test(pairs.delta / pairs.stderr, pairs.count - 1)
    else:
        # Without variance t is undefined, and the signs are all the evidence there is.
        row["test"] = "mcnemar" if pairs.binary else "sign"
        row["p_value"] = sign_test(pairs.improved, pairs.regressed)
    return row


def _interval(pairs: Pairs) -> list[float] | None:
    delta, width = pairs.delta, pairs.scale.width if pairs.in_range else math.inf
    if pairs.stderr:
        half = t_critical(ALPHA, pairs.count - 1) * pairs.stderr
        return [max(-width, delta - half), min(width, delta + half)]
    if math.isinf(width):
        return None
    # Every case agreed. This share of all possible cases could still differ, by as much as the scale allows.
    unseen = 1 - (ALPHA / 2) ** (1 / pairs.count)
    return [delta - unseen * (width + delta), delta + unseen * (width - delta)]


def _detectable_drop(pairs: Pairs, tolerance: float, alpha: float) -> float:
    """Return the true drop in this score alone that the gate would catch four times in five.

    A drop d moves cases that now agree, and so adds about d * step / n to the variance. The answer solves
    d = z * sqrt(stderr² + d * step / n), which stays above 0 when the two runs are identical.
    """
    variance, growth = (pairs.stderr or 0.0) ** 2, pairs.step / pairs.count
    z = t_critical(alpha, pairs.count - 1) + _POWER_Z
    half = z * z * growth / 2
    significant = half + math.hypot(half, z * math.sqrt(variance))
    return max(significant, tolerance + _POWER_Z * math.sqrt(variance + tolerance * growth))


def _verb(pairs: Pairs) -> str:
    return "fell" if pairs.scale.better == "higher" else "rose"


def _extent(pairs: Pairs, tolerance: float) -> str:
    return f"by {pairs.drop:.3g}, from {pairs.baseline:.3f} to {pairs.candidate:.3f}{_beyond(tolerance)}"


def _beyond(tolerance: float) -> str:
    return f", more than the tolerance of {tolerance:g}" if tolerance else ""


def _certainty(pairs: Pairs, adjusted_p: float) -> str:
    p = "below 1e-300" if adjusted_p < 1e-300 else f"{adjusted_p:.2g}"
    return f"Over {pairs.count:,} paired cases, the adjusted p-value is {p}."


def why_unusable(pairs: Pairs) -> str:
    if pairs.count:
        return "its values are too large to add up"
    if pairs.baseline_only and pairs.candidate_only:
        return "no case has a value in both experiments"
    if pairs.baseline_only:
        return "the candidate has no value for it"
    if pairs.candidate_only:
        return "the baseline has no value for it"
    return "neither experiment has a value for it"

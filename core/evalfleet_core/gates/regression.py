"""Whether a candidate is worse than its baseline, as a pure function of their paired cases."""

import math
from collections.abc import Mapping

from evalfleet_core.base.figures import count
from evalfleet_core.gates.significance import holm, sign_test, t_critical, t_test
from evalfleet_core.model.comparison import Decision, ScoreDecision

ALPHA = 0.05
MIN_PAIRS = 30
"""With fewer paired cases a test can show little, and the mean alone decides."""

_POWER_Z = 0.8416212335729144
"""The normal quantile of 80% power."""
_NOISE = 1e-12


def exceeds(amount: float, limit: float) -> bool:
    """Say whether `amount` is larger by more than rounding: as floats, 0.8 - 0.7 exceeds 0.1."""
    return amount - limit > _NOISE * max(1.0, abs(limit))


class Pairs:
    """One score's cases, each with its mean over trials on either side, in flat memory."""

    def __init__(self) -> None:
        self.count = self.improved = self.regressed = self.baseline_only = self.candidate_only = 0
        self.baseline = self.candidate = self.delta = 0.0  # running means
        self.worst_drop = 0.0
        self.binary = self.in_range = True
        self._squares = self._movement = 0.0

    def add(self, baseline: float | None, candidate: float | None, binary: bool = False) -> float | None:
        """Add a case, and return its change: 0 if it is only rounding, and None if a side has no value.

        `binary` says that each side had one counted trial. Whether the values are 0 or 1 is checked here.
        """
        if baseline is None or candidate is None:
            self.baseline_only += baseline is not None
            self.candidate_only += candidate is not None
            return None
        if self.binary:
            self.binary = binary and baseline in (0, 1) and candidate in (0, 1)
        if not (0 <= baseline <= 1 and 0 <= candidate <= 1):
            self.in_range = False
        change = candidate - baseline
        if change and exceeds(candidate, baseline):
            self.improved += 1
        elif change and exceeds(baseline, candidate):
            self.regressed += 1
            self.worst_drop = max(self.worst_drop, -change)
        else:
            change = 0.0
        self.count += 1
        self.baseline += (baseline - self.baseline) / self.count
        self.candidate += (candidate - self.candidate) / self.count
        deviation = change - self.delta
        self.delta += deviation / self.count
        self._squares += deviation * (change - self.delta)
        self._movement += abs(change)
        return change

    def state(self) -> dict[str, float | str]:
        """Return every field for JSON. An outside harness's scores can add up to infinity, which is text."""
        return {name: value if math.isfinite(value) else str(value) for name, value in vars(self).items()}

    @classmethod
    def restored(cls, state: Mapping[str, float | str]) -> "Pairs":
        pairs = cls()
        vars(pairs).update({name: float(v) if isinstance(v, str) else v for name, v in state.items()})
        return pairs

    @property
    def stderr(self) -> float | None:
        """The standard error of `delta`. It is exactly 0 when every case changed by the same amount."""
        if self.count < 2:
            return None
        deviation = math.sqrt(abs(self._squares) / (self.count - 1))
        return 0.0 if deviation <= _NOISE else deviation / math.sqrt(self.count)

    @property
    def step(self) -> float:
        """How far a case moves when it does: 1 for pass-or-fail, which is also assumed if none moved."""
        if not self._movement:
            return 1.0
        return (self._squares + self.count * self.delta * self.delta) / self._movement


def decide(
    scores: Mapping[str, Pairs],
    *,
    tolerance: float = 0.0,
    per_case: bool = False,
    missing_cases: int = 0,
    errors: int = 0,
    allowed_errors: int = 0,
) -> Decision:
    """Decide the gate over every score that the baseline has, whether or not the candidate does.

    `missing_cases` are the baseline's that the candidate did not run, and `errors` the candidate's failed
    trials. `error` outranks `regression`, since an outage or a partial run may be what lowered a score.
    """
    family = sum(1 for pairs in scores.values() if pairs.count)
    rows = {name: _measure(pairs, tolerance, family) for name, pairs in scores.items()}
    adjusted = holm({name: row["p_value"] for name, row in rows.items() if row["p_value"] is not None})
    faults, regressions, warnings = [], [], []
    if missing_cases:
        faults.append(f"The candidate lacks {count(missing_cases, 'case')} of the baseline.")
    if errors > allowed_errors:
        faults.append(
            f"The candidate has {count(errors, 'trial')} with an error, and the limit is {allowed_errors:,}."
        )
    if not scores:
        faults.append("The baseline has no scores, so there is nothing to compare.")
    for name, pairs in scores.items():
        row = rows[name]
        if name not in adjusted:
            faults.append(f"{name} cannot be compared: {_why_not(pairs)}.")
            continue
        row["adjusted_p_value"] = adjusted[name]
        reason = _regression(pairs, adjusted[name], tolerance, per_case)
        row["verdict"] = "regression" if reason else "pass"
        if reason:
            regressions.append(f"{name} {reason}.")
        if pairs.baseline_only > missing_cases:
            warnings.append(
                f"{name} leaves out {count(pairs.baseline_only, 'case')} with a value only in the baseline."
            )
    return {
        "verdict": "error" if faults else "regression" if regressions else "pass",
        "scores": rows,
        "reasons": faults + regressions,
        "warnings": warnings,
    }


def _measure(pairs: Pairs, tolerance: float, family: int) -> ScoreDecision:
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
    }
    if not pairs.count or not math.isfinite(pairs.baseline + pairs.candidate + pairs.delta + pairs.step):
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
    if pairs.count < MIN_PAIRS:
        row["rule"], row["detectable_drop"] = "small_sample", tolerance
    else:
        row["rule"], row["detectable_drop"] = "significance", _detectable_drop(pairs, tolerance, family)
    return row


def _interval(pairs: Pairs) -> list[float] | None:
    delta = pairs.delta
    if pairs.stderr:
        half = t_critical(ALPHA, pairs.count - 1) * pairs.stderr
        bound = 1.0 if pairs.in_range else math.inf
        return [max(-bound, delta - half), min(bound, delta + half)]
    if not pairs.in_range:
        return None
    # Every case agreed. This share of all possible cases could still differ, by as much as the scale allows.
    unseen = 1 - (ALPHA / 2) ** (1 / pairs.count)
    return [delta - unseen * (1 + delta), delta + unseen * (1 - delta)]


def _detectable_drop(pairs: Pairs, tolerance: float, family: int) -> float:
    """Return the true drop in this score alone that the gate would catch four times in five.

    A drop d moves cases that now agree, and so adds about d * step / n to the variance. The answer solves
    d = z * sqrt(stderr² + d * step / n), which stays above 0 when the two runs are identical.
    """
    variance, growth = (pairs.stderr or 0.0) ** 2, pairs.step / pairs.count
    z = t_critical(ALPHA / family, pairs.count - 1) + _POWER_Z
    half = z * z * growth / 2
    significant = half + math.hypot(half, z * math.sqrt(variance))
    return max(significant, tolerance + _POWER_Z * math.sqrt(variance + tolerance * growth))


def _regression(pairs: Pairs, adjusted_p: float, tolerance: float, per_case: bool) -> str | None:
    """Say how the score regressed, as the rest of a sentence that starts with its name."""
    beyond = f", more than the tolerance of {tolerance:g}" if tolerance else ""
    if exceeds(-pairs.delta, tolerance):
        fell = f"fell by {-pairs.delta:.3g}, from {pairs.baseline:.3f} to {pairs.candidate:.3f}{beyond}"
        if pairs.count < MIN_PAIRS:
            return f"{fell}. With fewer than {MIN_PAIRS} paired cases, any such drop is a regression"
        if adjusted_p < ALPHA:
            p = "below 1e-300" if adjusted_p < 1e-300 else f"{adjusted_p:.2g}"
            return f"{fell}. Over {pairs.count:,} paired cases, the adjusted p-value is {p}"
    if per_case and exceeds(pairs.worst_drop, tolerance):
        return f"fell by {pairs.worst_drop:.3g} in its worst case{beyond}, and the gate is per case"
    return None


def _why_not(pairs: Pairs) -> str:
    if pairs.count:
        return "its values are too large to add up"
    if pairs.baseline_only and pairs.candidate_only:
        return "no case has a value in both experiments"
    if pairs.baseline_only:
        return "the candidate has no value for it"
    if pairs.candidate_only:
        return "the baseline has no value for it"
    return "neither experiment has a value for it"

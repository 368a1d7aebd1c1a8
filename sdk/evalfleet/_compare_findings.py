"""What two experiments' cases show, whatever the tolerance. It is gathered in one pass and flat memory."""

import heapq
import json
import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from evalfleet._causes import cause
from evalfleet._gate import Pairs, exceeds
from evalfleet._stats import counted

if TYPE_CHECKING:
    from evalfleet._wire import Marks

CASES_LISTED = 100
_SLICES_LISTED = 10
_MAX_SLICE_KEYS = 50
_MAX_SLICE_VALUES = 100
_MAX_CAUSES = 200
_CAUSES_LISTED = 20
_EXAMPLES = 3

Moves = dict[str, tuple[float, float]]
"""A case's mean on each side, by score."""


def case_mean(trials: Sequence["Marks"], name: str, owners: Mapping[str, str]) -> tuple[float | None, int]:
    """With how many trials it is of. A score that the experiment lacks has none, even in a failed trial."""
    if name not in owners:
        return None, 0
    values = [value for marks in trials if (value := counted(marks, name, owners[name])) is not None]
    return (sum(values) / len(values) if values else None), len(values)


class Findings:
    """Each side's `owners` gives the scorer of every score that it has."""

    def __init__(self, baseline_owners: Mapping[str, str], candidate_owners: Mapping[str, str]) -> None:
        self._owners = baseline_owners, candidate_owners
        self.scores = {name: Pairs() for name in baseline_owners}
        self._cases = {name: _Cases() for name in ("regressed", "improved", "missing", "added", "changed")}
        self._paired = 0
        self._slices = _Slices()
        self._causes: dict[str, dict[str, Any]] = {}

    def add(
        self,
        case_id: str,
        baseline: Sequence["Marks"],
        baseline_body: str | None,
        candidate: Sequence["Marks"],
        candidate_body: str | None,
    ) -> None:
        """A side that lacks the case has no trials. The bodies are the case as JSON text."""
        moves: Moves = {}
        changes = {}
        for name, pairs in self.scores.items():
            before, before_count = case_mean(baseline, name, self._owners[0])
            after, after_count = case_mean(candidate, name, self._owners[1])
            change = pairs.add(before, after, before_count == after_count == 1)
            if before is not None and after is not None:
                moves[name] = before, after
                if change:
                    changes[name] = change
        self._count_errors(case_id, "baseline", baseline)
        self._count_errors(case_id, "candidate", candidate)
        if not (baseline and candidate):
            self._cases["missing" if baseline else "added"].add(case_id)
            return
        self._paired += 1
        if changes:
            if (worst := min(changes.values())) < 0:
                self._cases["regressed"].add(case_id, -worst, {name: moves[name] for name in changes})
            if (best := max(changes.values())) > 0:
                self._cases["improved"].add(case_id, best, {name: moves[name] for name in changes})
        if baseline_body and candidate_body:
            body = json.loads(candidate_body)
            if baseline_body != candidate_body and json.loads(baseline_body) != body:
                self._cases["changed"].add(case_id)
            self._slices.add(body, moves)

    def document(self) -> dict[str, Any]:
        causes = sorted(self._causes.values(), key=lambda found: (-found["candidate"], -found["baseline"]))
        return {
            "cases": {"paired": self._paired} | {name: own.document() for name, own in self._cases.items()},
            "slices": self._slices.moved_most(self.scores),
            "errors": causes[:_CAUSES_LISTED],
        }

    def _count_errors(self, case_id: str, side: str, trials: Sequence["Marks"]) -> None:
        for marks in trials:
            if marks["outcome"] != "ok":
                self._count_cause(case_id, side, cause(marks)[:300])
            for scorer, error in marks["scorer_errors"].items():
                said = cause({**marks, "error": error}).partition(": ")[2]
                self._count_cause(case_id, side, f"scorer {scorer}: {said}"[:300])

    def _count_cause(self, case_id: str, side: str, text: str) -> None:
        if text not in self._causes and len(self._causes) >= _MAX_CAUSES:
            text = "(other causes)"
        found = self._causes.setdefault(text, {"cause": text, "baseline": 0, "candidate": 0, "cases": []})
        found[side] += 1
        example = {"case_id": case_id}
        if side == "candidate" and len(found["cases"]) < _EXAMPLES and example not in found["cases"]:
            found["cases"].append(example)


class _Cases:
    """Counts cases, and keeps the heaviest, or among equals the first."""

    def __init__(self) -> None:
        self._count = 0
        self._heap: list[tuple[float, int, str, Moves | None]] = []

    def add(self, case_id: str, weight: float = 0, moves: Moves | None = None) -> None:
        self._count += 1
        keep = heapq.heappush if len(self._heap) < CASES_LISTED else heapq.heappushpop
        keep(self._heap, (round(weight, 9), -self._count, case_id, moves))

    def document(self) -> dict[str, Any]:
        items = []
        for _, _, case_id, moves in sorted(self._heap, reverse=True):
            item: dict[str, Any] = {"case_id": case_id}
            if moves:
                item["scores"] = {name: {"baseline": b, "candidate": c} for name, (b, c) in moves.items()}
            items.append(item)
        return {"count": self._count, "items": items}


class _Slices:
    def __init__(self) -> None:
        self._keys: dict[str, dict[str, dict[str, list[float]]] | None] = {}
        """By key, value and score: the cases, and each side's total. None once a key has too many values."""

    def add(self, body: Mapping[str, Any], moves: Moves) -> None:
        for key, value in _slices_of(body):
            if key not in self._keys and len(self._keys) < _MAX_SLICE_KEYS:
                self._keys[key] = {}
            if (values := self._keys.get(key)) is None:
                continue
            if value not in values and len(values) >= _MAX_SLICE_VALUES:
                # Every tag means something, but such metadata names cases and does not group them.
                if key != "tag":
                    self._keys[key] = None
                continue
            totals = values.setdefault(value, {})
            for name, (before, after) in moves.items():
                count, before_total, after_total = totals.get(name, (0, 0, 0))
                totals[name] = [count + 1, before_total + before, after_total + after]

    def moved_most(self, scores: Mapping[str, Pairs]) -> list[dict[str, Any]]:
        """Ranked by change times the root of size, so that a few noisy cases do not lead."""
        rows: list[dict[str, Any]] = [
            {
                "key": key,
                "value": value,
                "score": name,
                "pairs": count,
                "baseline": before / count,
                "candidate": after / count,
                "delta": (after - before) / count,
            }
            for key, values in self._keys.items()
            for value, totals in (values or {}).items()
            for name, (count, before, after) in totals.items()
            if 1 < count < scores[name].count
            and math.isfinite(after - before)
            and exceeds(abs(after - before) / count, 0)
        ]
        rows.sort(key=lambda row: (-abs(row["delta"]) * math.sqrt(row["pairs"]), row["delta"]))
        return rows[:_SLICES_LISTED]


def _slices_of(body: Mapping[str, Any]) -> list[tuple[str, str]]:
    found = [("tag", tag) for tag in dict.fromkeys(body["tags"])]
    for key, value in body["metadata"].items():
        if isinstance(value, str | int) and len(str(value)) <= 100:
            found.append((f"metadata.{key}", str(value)))
    return found
